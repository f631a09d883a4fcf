"""The gradients of the operations of csrc/kernels/recurrent.h on a GPU."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from offload.devices.interface import Gpu
from offload.devices.launches import Kernel, Launch
from offload.devices.self_test import FastPath
from offload.kernels.cuda import recurrent
from offload.kernels.cuda.building import WARP, kernel_of, launch_of, shape_struct
from offload.kernels.cuda.recurrent import THREADS
from offload.kernels.recurrent_calls import Kind, RecurrentCall

_MOST_GRADIENTS = 5
_MOST_GROUPS = 65535
_CONVOLVED_TOKENS = 16  # by one thread at a time
_MOST_CONVOLUTION_PARTS = 32
_MOST_NORM_LANES = 512  # More would have too few registers each.
_MOST_NORM_SUMS = 1 << 20  # the floats of all its parts


class Work(NamedTuple):
    """The kernels for one call with their grids, and the shape of the floats that they work in."""

    kernels: list[tuple[Kernel, tuple[int, ...]]]
    room: tuple[int, ...]


def reverse(
    gpu: Gpu,
    call: RecurrentCall,
    out_gradient: Tensor,
    gradients: Sequence[Tensor | None],
    state_gradient: Tensor | None,
) -> None:
    """Fills the inputs' gradients, as `reverse_recurrent` in csrc/kernels/recurrent.h does."""
    work, is_scan = work_for(call, out_gradient), out_gradient.ndim == 4
    weights = gradients[1:3] if call.kind is Kind.CONVOLUTION else gradients[2:]
    needs_room = is_scan or any(each is not None for each in weights)
    room = out_gradient.new_empty(work.room, dtype=torch.float32) if needs_room else None
    gpu.launch(_launches(work, call, out_gradient, gradients, state_gradient, room))
    if room is None or is_scan:
        return
    total = room.sum(0)
    sums = (total[:, :-1], total[:, -1]) if call.kind is Kind.CONVOLUTION else (total,)
    for gradient, each in zip(weights, sums, strict=True):
        if gradient is not None:
            gradient.copy_(each)


def can_run(call: RecurrentCall) -> bool:
    """Whether a call that the forward kernels take is within the limits of these too."""
    first, _, third = cast(tuple[Tensor, ...], call.inputs[:3])
    if call.kind is Kind.GATED_NORM:
        return first.shape[1] <= _MOST_GROUPS
    return first.ndim != 4 or max(first.shape[3], third.shape[3]) <= recurrent.MOST_ROWS


def work_for(call: RecurrentCall, out: Tensor) -> Work:
    make = {Kind.CONVOLUTION: _convolution, Kind.GATED_NORM: _gated_norm}.get(call.kind, _scan)
    return make(call, cast(tuple[Tensor, ...], call.inputs), out)


def _launches(
    work: Work,
    call: RecurrentCall,
    out: Tensor,
    gradients: Sequence[Tensor | None],
    *addresses: Tensor | None,
) -> list[Launch]:
    fields = recurrent.fields_of(call.inputs, call.state, out, call.settings)
    fields += [*recurrent.operand_fields(gradients, _MOST_GRADIENTS), *addresses]
    return [launch_of(kernel, grid, *fields) for kernel, grid in work.kernels]


def _kernel(name: str, call: RecurrentCall, out: Tensor, **sizes: int) -> Kernel:
    header = "recurrent_scan_backward.cuh" if out.ndim == 4 else "recurrent_backward.cuh"
    sizes = {"Threads": THREADS} | sizes
    shape = shape_struct(**recurrent.types_of(call.inputs, out), **sizes)
    prelude = f"#include <{header}>\n{shape}"
    return kernel_of(f"{name}_kernel", prelude, "Reversal", f"{name}<Shape>(a);", sizes["Threads"])


def _convolution(call: RecurrentCall, inputs: Sequence[Tensor], out: Tensor) -> Work:
    (batch, tokens, channels), taps = out.shape, inputs[1].shape[1]
    sizes = {"Taps": taps, "Tokens": _CONVOLVED_TOKENS, "IsPacked": len(inputs) > 3}
    parts = min(_MOST_CONVOLUTION_PARTS, batch * -(-tokens // _CONVOLVED_TOKENS))
    kernel = _kernel("reverse_convolution", call, out, **sizes)
    return Work([(kernel, (-(-channels // THREADS), parts))], (parts, channels, taps + 1))


def _gated_norm(call: RecurrentCall, _: Sequence[Tensor], out: Tensor) -> Work:
    rows, groups, size = out.shape
    lanes = min(recurrent.lanes_for_norm(size), _MOST_NORM_LANES)
    threads = max(lanes, THREADS)
    parts = min(rows, max(1, _MOST_NORM_SUMS // (groups * size)))
    blocks = -(-parts * lanes // threads)
    kernel = _kernel("reverse_gated_norm", call, out, Threads=threads, Lanes=lanes, Size=size)
    return Work([(kernel, (blocks, groups))], (blocks * threads // lanes, groups, size))


def _scan(call: RecurrentCall, inputs: Sequence[Tensor], out: Tensor) -> Work:
    (batch, tokens, heads, columns), (key_heads, rows) = out.shape, inputs[1].shape[2:]
    is_delta = call.kind is Kind.DELTA_RULE
    form = {"Rows": rows, "Columns": columns, "DecaysByRow": inputs[3].shape[3] > 1}
    form |= {"IsDelta": is_delta, "Normalizes": is_delta and bool(call.settings[0])}

    def along_lines(
        name: str, lines: int, length: int, ways: int
    ) -> tuple[Kernel, tuple[int, ...]]:
        lanes = recurrent.lanes_for_line(length)
        kernel = _kernel(name, call, out, **form, Lanes=lanes, Tokens=128 // lanes)
        return kernel, (ways * -(-lines * lanes // THREADS), heads, batch)

    finishing = _kernel("finish_tokens", call, out, **form)
    kernels = [
        along_lines("reverse_columns", columns, rows, 2),
        along_lines("reverse_rows", rows, columns, 1),
        (finishing, (-(-tokens * WARP // THREADS), key_heads, batch)),
    ]
    return Work(kernels, (batch, heads, tokens, 2 * columns + 3 * rows))


@torch.inference_mode(False)
@torch.enable_grad()
def _check(gpu: Gpu) -> None:
    """Compares each gradient with autograd's. The results serve as their own gradients."""
    for call, out, state in recurrent.examples(is_trained=True):
        results, wanted = [out], [*call.inputs]
        if call.state is not None:
            results, wanted = [out, state], [*wanted, call.state]
        given = [each.detach() for each in results]
        expected = torch.autograd.grad(results, cast(list[Tensor], wanted), given)
        of_out, *of_state = (each.to(gpu.device, copy=True) for each in given)
        moved = recurrent.moved_to(gpu, call)
        gradients = [torch.zeros_like(cast(Tensor, each)) for each in moved.inputs]
        reverse(gpu, moved, of_out, gradients, of_state[0] if of_state else None)
        recurrent.require_close(call, [*gradients, *of_state], expected)


PATH = FastPath(
    "the gradients of offload's recurrent kernels",
    _check,
    "Recurrent layers are trained in torch, which is slower and takes more memory.",
)
