"""The operations of csrc/kernels/recurrent.h on a GPU, each in one launch."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from offload.devices.interface import Gpu
from offload.devices.launches import Kernel, Launch
from offload.devices.self_test import FastPath
from offload.kernels.cuda.building import WARP, Long, kernel_of, launch_of, shape_struct
from offload.kernels.recurrent_calls import Kind, RecurrentCall

_MOST_ROWS = 512  # of a head's state, which must fit the registers
_MOST_SEQUENCES = 65535
_THREADS = 128
_MOST_THREADS = 1024
_MOST_INPUTS = 7
_CONVOLVED_TOKENS = 16  # by one thread; it is more than the taps
_NORMED_BY_A_THREAD = 8

_Made = tuple[Kernel, tuple[int, ...]]  # with its grid


def recur(
    gpu: Gpu,
    kind: int,
    inputs: Sequence[Tensor | None],
    state: Tensor | int | None,
    state_dtype: torch.dtype | None,
    out: Tensor,
    settings: Sequence[float],
) -> list[Launch]:
    """The inputs and the output may have any strides, but must not overlap. An int `state` is the
    address in VRAM of one int64, which holds the state's address at each launch."""
    given = [*inputs, *[None] * (_MOST_INPUTS - len(inputs))]
    types = {f"In{n}": torch.float32 if e is None else e.dtype for n, e in enumerate(given)}
    types |= {"Out": out.dtype, "State": state_dtype or torch.float32}
    shaped: Any = inputs
    kernel, grid = _MAKERS[Kind(kind)](Kind(kind), shaped, out, types)
    fields: list[Any] = []
    for each in (*given, out):
        strides = () if each is None else each.stride()
        fields += [each, *map(Long, (*strides, 0, 0, 0, 0)[:4])]
    fields += [None, Long(state)] if isinstance(state, int) else [state, None]
    heads_for_a_key = out.shape[2] // shaped[1].shape[2] if out.ndim == 4 else 1
    numbers = *(*out.shape, 1)[:4], heads_for_a_key, *map(float, (*settings, 0, 0)[:3])
    return [launch_of(kernel, grid, *fields, *numbers)]


def can_run(call: RecurrentCall) -> bool:
    """Whether its sizes are within the kernels' limits."""
    first, second = cast(tuple[Tensor, Tensor], call.inputs[:2])
    if first.ndim == 4 and second.shape[3] > _MOST_ROWS:
        return False
    return call.kind is Kind.GATED_NORM or len(first) <= _MOST_SEQUENCES


def _convolution(_: Kind, inputs: Sequence[Tensor], out: Tensor, types: dict[str, Any]) -> _Made:
    batch, tokens, channels = out.shape
    each = 1 if tokens == 1 else _CONVOLVED_TOKENS
    taps, is_packed = inputs[1].shape[1], len(inputs) > 3
    shape = shape_struct(**types, Threads=_THREADS, Taps=taps, Tokens=each, IsPacked=is_packed)
    prelude = f"#include <recurrent.cuh>\n{shape}"
    kernel = kernel_of("convolution", prelude, "Recurrence", "convolve<Shape>(a);", _THREADS)
    return kernel, (-(-channels // _THREADS) * -(-tokens // each), batch)


def _scan(kind: Kind, inputs: Sequence[Tensor], out: Tensor, types: dict[str, Any]) -> _Made:
    batch, _, heads, columns = out.shape
    rows, is_mamba = inputs[1].shape[3], kind is Kind.STATE_SPACE
    query, value = (inputs[2], inputs[0]) if is_mamba else (inputs[0], inputs[2])
    decays_by_row = not is_mamba and inputs[3].shape[3] > 1
    by_row = [query, inputs[1], *[inputs[3]] * decays_by_row]
    lanes = next(each for each in (8, 16, 32) if rows <= 16 * each)
    shape = shape_struct(
        **types,
        Query=query.dtype,
        Value=value.dtype,
        Threads=_THREADS,
        IsDelta=kind is Kind.DELTA_RULE,
        IsMamba=is_mamba,
        DecaysByRow=decays_by_row,
        IsDense=all(each.stride(3) == 1 for each in by_row),
        Rows=rows,
        Columns=columns,
        Lanes=lanes,
        Tokens=8 if lanes == 8 else 4,
    )
    prelude, body = f"#include <recurrent_scan.cuh>\n{shape}", "Scan<Shape>(a).run();"
    least_blocks = 4 if lanes == 8 else 3
    kernel = kernel_of(kind.name.lower(), prelude, "Recurrence", body, _THREADS, least_blocks)
    return kernel, (-(-columns * lanes // (2 * _THREADS)), heads, batch)


def _gated_norm(_: Kind, inputs: Sequence[Tensor], out: Tensor, types: dict[str, Any]) -> _Made:
    rows, groups, size = out.shape
    choices = (WARP, _THREADS, 256, 512)
    lanes = next((e for e in choices if size <= e * _NORMED_BY_A_THREAD), _MOST_THREADS)
    threads = max(lanes, _THREADS)
    shape = shape_struct(**types, Threads=threads, Lanes=lanes, Size=size)
    prelude = f"#include <recurrent.cuh>\n{shape}"
    kernel = kernel_of("gated_norm", prelude, "Recurrence", "norm_gated<Shape>(a);", threads)
    return kernel, (-(-rows * groups * lanes // threads),)


_MAKERS = {
    Kind.CONVOLUTION: _convolution,
    Kind.DELTA_RULE: _scan,
    Kind.LINEAR_ATTENTION: _scan,
    Kind.STATE_SPACE: _scan,
    Kind.GATED_NORM: _gated_norm,
}


def _check(gpu: Gpu) -> None:
    """Compares each kind with its definition, over more tokens than a block takes in one turn."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def compare(kind: Kind, inputs: Any, state: Any, settings: Any, *expected: Tensor) -> None:
        given = (*inputs, torch.zeros_like(expected[0]), state)
        *moved, out, own_state = (each.to(gpu.device, copy=True) for each in given)
        gpu.launch(recur(gpu, kind, moved, own_state, torch.float32, out, settings))
        for found, wanted in zip((out, own_state), expected, strict=False):
            if not (found.cpu() - wanted).norm() <= 1e-4 * wanted.norm():
                raise RuntimeError(f"its {kind.name.lower().replace('_', ' ')} gives wrong values")

    tokens, heads, rows, columns = 19, 2, 64, 40
    x, weight, past = noise(1, tokens, 150), noise(150, 4), noise(1, 150, 4)
    windows = torch.cat([past, x.mT], -1).unfold(-1, 4, 1)[:, :, 1:]
    convolved = silu((windows * weight[:, None]).sum(-1).mT)
    compare(Kind.CONVOLUTION, (x, weight), past, (1,), convolved, windows[:, :, -1])

    x, gate, weight = noise(3, 1, 300), noise(3, 1, 300), noise(1, 300)
    normed = rms_norm(x, (300,), eps=0.1) * weight * silu(gate)
    compare(Kind.GATED_NORM, (x, gate, weight), x, (0.1, 0, 0), normed)

    query, key = noise(2, 1, tokens, 1, rows) * rows**-0.5
    x, steps = noise(1, tokens, heads, columns), noise(1, tokens, heads)
    start, zeros = noise(1, heads, rows, columns), 0 * noise(heads)
    strengths = softplus(steps)
    for is_delta in (True, False):
        state, outs = start, []
        for token in range(tokens):
            own_key, strength = key[:, token, :, None], strengths[:, token, :, None, None]
            state = state * (-strength).exp()
            written = strength * (x[:, token, :, None] - is_delta * own_key @ state)
            state = state + own_key.mT @ written
            outs.append((query[:, token, :, None] @ state).transpose(1, 2))
        if is_delta:
            inputs = query * rows**0.5, key, x, -strengths[..., None], strengths
            compare(Kind.DELTA_RULE, inputs, start, (0,), torch.cat(outs, 1), state)
        else:
            operands, stored = (x, key, query, steps, zeros, zeros, zeros), start.mT.contiguous()
            compare(Kind.STATE_SPACE, operands, stored, (0, 99), torch.cat(outs, 1), state.mT)


PATH = FastPath(
    "offload's recurrent kernels",
    _check,
    "Recurrent layers run in torch and are not fused, which is much slower.",
)
