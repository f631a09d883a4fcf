"""A feed-forward block that skips neurons, for one token and matrices that lie whole in VRAM."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from offload.base.sizes import round_up
from offload.devices.interface import Gpu
from offload.devices.launches import Kernel, Launch
from offload.formats.encodings import Encoding, row_bytes
from offload.kernels.cuda import matvec
from offload.kernels.cuda.building import FLOATS, WARP, Long, kernel_of, launch_of
from offload.kernels.cuda.decoders import PIECE, Decoder, decoder_for, prelude_of
from offload.kernels.cuda.tiles import THREADS, lanes_for, resident_blocks, rows_of_team
from offload.kernels.gate import Gate
from offload.kernels.neurons import COLUMN_QUANT_TYPE, Limits, NeuronCounts, Neurons, Part

_MOST_SHARES = 64  # of the neurons; each is added up by other blocks
_NO_UP_ROWS = None, None, None, Long(0), 0, 0, 0


class CountsWithGpu(NeuronCounts):
    """The kernels keep a second table in VRAM, so that no token waits for it."""

    def __init__(self) -> None:
        super().__init__()
        self._in_vram: Tensor | None = None

    def table_on(self, device: torch.device) -> Tensor:
        if self._in_vram is None:
            with torch.inference_mode(False):
                self._in_vram = torch.zeros(len(self.table), dtype=torch.int64, device=device)
        return self._in_vram

    def read_gpu(self) -> list[int]:
        """Waits for the GPU, and returns what it has counted."""
        return [0] * len(self.table) if self._in_vram is None else self._in_vram.tolist()


def adds_rows(encoding: Encoding) -> bool:
    """Whether a last matrix of this encoding can skip neurons, given a row for each."""
    return encoding in FLOATS or encoding is COLUMN_QUANT_TYPE


def scratch_floats(hidden: int, width: int) -> int:
    return 3 * width + _shares_of(width)[0] * hidden


def run(
    gpu: Gpu,
    neurons: Neurons,
    stored: Mapping[Part, Tensor],
    x: Tensor,
    out: Tensor,
    scratch: Tensor,
) -> list[Launch]:
    """Sets `out` to the block's result. It and `x` are contiguous [1, hidden], and
    `scratch` has at least `scratch_floats` of float32. The counts are a `CountsWithGpu`."""
    assert isinstance(neurons.counts, CountsWithGpu)
    matrices, counts = neurons.matrices, neurons.counts.table_on(x.device)
    down = matrices[Part.DOWN]
    count = 3 * down.inputs
    gates, ups, inner = scratch[:count].view(3, 1, -1)
    skipping = {Part.DOWN} if down.transposed and adds_rows(down.encoding) else set()
    if Part.UP in matrices and not matrices[Part.UP].transposed:
        skipping.add(Part.UP)
    operands = {Part.GATE: (x, gates), Part.UP: (x, ups), Part.DOWN: (inner, out)}
    whole = {
        part: matvec.Product(given, stored[part], matrices[part], neurons.biases[part], result)
        for part, (given, result) in operands.items()
        if part in matrices and part not in skipping
    }
    nbytes = [sum(stored[part].nbytes for part in parts) for parts in (matrices, whole)]
    launches = matvec.multiply(gpu, [each for part, each in whole.items() if part is not Part.DOWN])
    if Part.UP in skipping:
        launches.append(_wanted_up(gpu, neurons, stored[Part.UP], x, gates, inner, counts, nbytes))
    else:
        values = [gates, ups] if Part.UP in matrices else [gates]
        launches.append(activate(neurons.gate, values, neurons.limits, inner, counts, nbytes))
    if Part.DOWN in skipping:
        return launches + _add_rows(neurons, stored[Part.DOWN], inner, scratch[count:], out, counts)
    return launches + matvec.multiply(gpu, [whole[Part.DOWN]])


def activate(
    gate: Gate,
    values: Sequence[Tensor],
    limits: Limits,
    inner: Tensor,
    counts: Tensor,
    nbytes: Sequence[int],
) -> Launch:
    """Writes to `inner` what `activate` of offload/kernels/neurons.py returns, in the
    dtype of the `values`. Each is one contiguous row. `nbytes` are counted as dense and as used."""
    kernel = _kernel_of("activate_neurons", "Activation", "activate(a);")
    fields = _activation(gate, values, limits, inner, counts, nbytes, _NO_UP_ROWS)
    return launch_of(kernel, -(-inner.numel() // THREADS), *fields)


def _activation(
    gate: Gate,
    values: Sequence[Tensor],
    limits: Limits,
    inner: Tensor,
    counts: Tensor,
    nbytes: Sequence[int],
    up_rows: Sequence[Any],
) -> tuple[Any, ...]:
    """Returns the fields of `Activation` in neurons.cuh."""
    return (
        *(values[0], values[1] if len(values) > 1 else None, inner, *limits, counts),
        *map(Long, nbytes),
        *(*up_rows, inner.numel(), FLOATS.index(inner.dtype)),
        *map(int, gate[:3]),
        *map(float, gate[3:]),
    )


def _wanted_up(
    gpu: Gpu,
    neurons: Neurons,
    stored: Tensor,
    x: Tensor,
    gates: Tensor,
    inner: Tensor,
    counts: Tensor,
    nbytes: Sequence[int],
) -> Launch:
    encoding, hidden, width, _ = neurons.matrices[Part.UP]
    decoder, rows = decoder_for(stored, encoding, hidden), rows_of_team(encoding)
    lanes = lanes_for(gpu, 1, -(-hidden // PIECE), width // rows)
    body = (
        "__shared__ Tile<1> tile;\n__shared__ Wanted wanted;\n"
        f"wanted_up<{decoder.name}, {rows}>(a, tile, wanted);"
    )
    kernel = _kernel_of("wanted_up_rows", "Activation", body, decoder)
    stride = Long(row_bytes(encoding, hidden))
    up_rows = x, stored, neurons.biases[Part.UP], stride, FLOATS.index(x.dtype), hidden, lanes
    fields = _activation(neurons.gate, [gates], neurons.limits, inner, counts, nbytes, up_rows)
    return launch_of(kernel, (-(-width // THREADS), lanes // rows), *fields)


def _add_rows(
    neurons: Neurons, stored: Tensor, inner: Tensor, sums: Tensor, out: Tensor, counts: Tensor
) -> list[Launch]:
    encoding, width, hidden, _ = neurons.matrices[Part.DOWN]
    decoder = decoder_for(stored, encoding, hidden)
    shares, share_rows = _shares_of(width)
    fields = (
        *(inner, stored, sums, neurons.biases[Part.DOWN], out, counts),
        Long(row_bytes(encoding, hidden)),
        *(hidden, width, shares, share_rows, FLOATS.index(out.dtype)),
    )
    body = f"__shared__ WarpSums by_warp;\nadd_active<{decoder.name}>(a, by_warp);"
    by_share = _kernel_of("add_active_rows", "Outputs", body, decoder)
    together = _kernel_of("add_neuron_shares", "Outputs", "add_shares(a);")
    return [
        launch_of(by_share, (-(-hidden // (WARP * PIECE)), shares), *fields),
        launch_of(together, -(-hidden // THREADS), *fields),
    ]


def _shares_of(width: int) -> tuple[int, int]:
    """Returns the number of shares and the neurons of each. They fix the order of the sum, so they
    do not depend on the card."""
    rows = round_up(-(-width // _MOST_SHARES), THREADS)
    return -(-width // rows), rows


def _kernel_of(name: str, arguments: str, body: str, *decoders: Decoder) -> Kernel:
    prelude = f"#include <neurons.cuh>\n{prelude_of(*decoders)}"
    return kernel_of(name, prelude, arguments, body, THREADS, resident_blocks(1, *decoders))
