"""The operations of csrc/kernels/recurrent.h on a GPU, each in one launch."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from offload.devices.interface import Gpu
from offload.devices.launches import Kernel, Launch
from offload.devices.self_test import FastPath
from offload.kernels.cuda.building import WARP, Long, kernel_of, launch_of, shape_struct
from offload.kernels.recurrent_calls import Kind, RecurrentCall

MOST_ROWS = 512  # of a head's state, which must fit the registers
_MOST_SEQUENCES = 65535
THREADS = 128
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
    types = types_of(inputs, out) | {"State": state_dtype or torch.float32}
    kernel, grid = _MAKERS[Kind(kind)](Kind(kind), cast(Sequence[Tensor], inputs), out, types)
    return [launch_of(kernel, grid, *fields_of(inputs, state, out, settings))]


def types_of(inputs: Sequence[Tensor | None], out: Tensor) -> dict[str, Any]:
    given = enumerate(_padded(inputs, _MOST_INPUTS))
    return {f"In{n}": torch.float32 if e is None else e.dtype for n, e in given} | {
        "Out": out.dtype
    }


def fields_of(
    inputs: Sequence[Any], state: Tensor | int | None, out: Tensor, settings: Sequence[float]
) -> list[Any]:
    """Returns the fields of recurrent.cuh's `Recurrence`."""
    fields = operand_fields(inputs, _MOST_INPUTS) + operand_fields([out], 1)
    fields += [None, Long(state)] if isinstance(state, int) else [state, None]
    heads_for_a_key = out.shape[2] // inputs[1].shape[2] if out.ndim == 4 else 1
    return [*fields, *(*out.shape, 1)[:4], heads_for_a_key, *map(float, (*settings, 0, 0, 0)[:3])]


def operand_fields(tensors: Sequence[Tensor | None], count: int) -> list[Any]:
    """Returns the fields of so many `Operand`s, of which the last may have no data."""
    fields: list[Any] = []
    for each in _padded(tensors, count):
        strides = () if each is None else each.stride()
        fields += [each, *map(Long, (*strides, 0, 0, 0, 0)[:4])]
    return fields


def lanes_for_line(length: int) -> int:
    """Returns how many threads share a column or a row of a state."""
    return next(each for each in (8, 16, 32) if length <= 16 * each)


def lanes_for_norm(size: int) -> int:
    choices = (WARP, THREADS, 256, 512)
    return next((e for e in choices if size <= e * _NORMED_BY_A_THREAD), _MOST_THREADS)


def can_run(call: RecurrentCall) -> bool:
    """Whether its sizes are within the kernels' limits."""
    first, second = cast(tuple[Tensor, Tensor], call.inputs[:2])
    if first.ndim == 4 and second.shape[3] > MOST_ROWS:
        return False
    return call.kind is Kind.GATED_NORM or len(first) <= _MOST_SEQUENCES


def _padded(tensors: Sequence[Tensor | None], count: int) -> list[Tensor | None]:
    return [*tensors, *[None] * (count - len(tensors))]


def _convolution(_: Kind, inputs: Sequence[Tensor], out: Tensor, types: dict[str, Any]) -> _Made:
    batch, tokens, channels = out.shape
    each = 1 if tokens == 1 else _CONVOLVED_TOKENS
    taps, is_packed = inputs[1].shape[1], len(inputs) > 3
    shape = shape_struct(**types, Threads=THREADS, Taps=taps, Tokens=each, IsPacked=is_packed)
    prelude = f"#include <recurrent.cuh>\n{shape}"
    kernel = kernel_of("convolution", prelude, "Recurrence", "convolve<Shape>(a);", THREADS)
    return kernel, (-(-channels // THREADS) * -(-tokens // each), batch)


def _scan(kind: Kind, inputs: Sequence[Tensor], out: Tensor, types: dict[str, Any]) -> _Made:
    batch, _, heads, columns = out.shape
    rows, is_mamba = inputs[1].shape[3], kind is Kind.STATE_SPACE
    query, value = (inputs[2], inputs[0]) if is_mamba else (inputs[0], inputs[2])
    decays_by_row = not is_mamba and inputs[3].shape[3] > 1
    by_row = [query, inputs[1], *[inputs[3]] * decays_by_row]
    lanes = lanes_for_line(rows)
    shape = shape_struct(
        **types,
        Query=query.dtype,
        Value=value.dtype,
        Threads=THREADS,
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
    kernel = kernel_of(kind.name.lower(), prelude, "Recurrence", body, THREADS, least_blocks)
    return kernel, (-(-columns * lanes // (2 * THREADS)), heads, batch)


def _gated_norm(_: Kind, inputs: Sequence[Tensor], out: Tensor, types: dict[str, Any]) -> _Made:
    rows, groups, size = out.shape
    lanes = lanes_for_norm(size)
    threads = max(lanes, THREADS)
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


def examples(is_trained: bool) -> Iterator[tuple[RecurrentCall, Tensor, Tensor]]:
    """Yields calls in RAM for a self-test, each with its output and its state by definition. They
    have more tokens than a block takes in one turn. Trained ones are under autograd."""
    generator = torch.Generator().manual_seed(0)

    def leaf(values: Tensor) -> Tensor:
        return values.detach().requires_grad_(is_trained)

    def noise(*shape: int) -> Tensor:
        return leaf(torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu"))

    def call(kind: Kind, inputs: Any, state: Tensor | None, *settings: float) -> RecurrentCall:
        return RecurrentCall(kind, inputs, state, settings, torch.float32)

    tokens, heads, rows, columns = 19, 2, 64, 40
    x, weight, bias, past = noise(1, tokens, 150), noise(150, 4), noise(150), noise(1, 150, 4)
    windows = torch.cat([0 * past if is_trained else past, x.mT], -1).unfold(-1, 4, 1)[:, :, 1:]
    convolved = silu((windows * weight[:, None]).sum(-1).mT + bias)
    convolution = call(Kind.CONVOLUTION, (x, weight, bias), None if is_trained else past, 1)
    yield convolution, convolved, windows[:, :, -1]

    x, gate, weight = noise(3, 1, 300), noise(3, 1, 300), noise(1, 300)
    normed = rms_norm(x, (300,), eps=0.1) * weight * silu(gate)
    yield call(Kind.GATED_NORM, (x, gate, weight), None, 0.1, 0, 0), normed, x

    query, key = map(leaf, noise(2, 1, tokens, 1, rows) * rows**-0.5)
    x, steps = noise(1, tokens, heads, columns), noise(1, tokens, heads)
    start, zeros = noise(1, heads, rows, columns), 0 * noise(heads)
    strengths, decays = leaf(softplus(steps)), leaf(-softplus(steps)[..., None])
    for kind in (Kind.DELTA_RULE, Kind.LINEAR_ATTENTION if is_trained else Kind.STATE_SPACE):
        state, outs, is_delta = start, [], kind is Kind.DELTA_RULE
        for token in range(tokens):
            own_key, strength = key[:, token, :, None], strengths[:, token, :, None, None]
            state = state * decays[:, token, :, None].exp()
            written = strength * (x[:, token, :, None] - is_delta * own_key @ state)
            state = state + own_key.mT @ written
            outs.append((query[:, token, :, None] @ state).transpose(1, 2))
        out = torch.cat(outs, 1) * (rows**-0.5 if is_delta else 1)
        if kind is Kind.STATE_SPACE:
            operands = x, key, query, steps, zeros, zeros, zeros
            yield call(kind, operands, start.mT.contiguous(), 0, 99), out, state.mT
        else:
            yield call(kind, (query, key, x, decays, strengths), start, 0), out, state


def moved_to(gpu: Gpu, call: RecurrentCall) -> RecurrentCall:
    given = (*call.inputs, call.state)
    *inputs, state = (e if e is None else e.detach().to(gpu.device, copy=True) for e in given)
    return call._replace(inputs=tuple(inputs), state=state)


def require_close(
    call: RecurrentCall, found: Sequence[Tensor | None], expected: Sequence[Tensor]
) -> None:
    for own, wanted in zip(found, expected, strict=True):
        if own is not None and not (own.cpu() - wanted).norm() <= 1e-4 * wanted.norm():
            raise RuntimeError(f"its {call.kind.name.lower().replace('_', ' ')} gives wrong values")


def _check(gpu: Gpu) -> None:
    for call, *expected in examples(is_trained=False):
        own = moved_to(gpu, call)
        out = own.new_output().zero_()
        gpu.launch(recur(gpu, own.kind, own.inputs, own.state, torch.float32, out, own.settings))
        require_close(call, (out, own.state), expected)


PATH = FastPath(
    "offload's recurrent kernels",
    _check,
    "Recurrent layers run in torch and are not fused, which is much slower.",
)
