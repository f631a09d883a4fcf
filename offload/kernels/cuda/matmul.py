"""Products of many tokens and a weight as it is stored. matmul.cuh says how they are tiled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from offload.devices.interface import Gpu
from offload.devices.launches import Kernel, Launch
from offload.formats.encodings import QuantType, row_bytes
from offload.kernels.cuda.building import C_TYPES, FLOATS, Long, kernel_of, launch_of
from offload.kernels.cuda.decoders import Decoder, decoder_of, has_decoder, is_aligned, prelude_of
from offload.kernels.matmul import Matrix

TILE_OUTPUTS = 128
FRAGMENT_TOKENS = 8  # Tensor cores take no fewer at a time.
THREADS = 128
RESIDENT_BLOCKS = 2  # A third would leave a thread too few registers.

_LEAST_TILE_TOKENS = 16  # With fewer, decoding a weight takes longer than multiplying by it.
_VECTOR_BYTES = 16


class Strides(NamedTuple):
    """Where a matrix's weights lie, in bytes. Packed weights have no stride between inputs."""

    offset: int
    to_next_output: int
    to_next_input: int

    @classmethod
    def of(cls, matrix: Matrix, offset: int = 0) -> "Strides":
        row = row_bytes(matrix.encoding, matrix.row_length)
        if matrix.transposed:
            return cls(offset, row_bytes(matrix.encoding, 1), row)
        return cls(offset, row, 0)


def can_multiply(gpu: Gpu, dtype: torch.dtype, matrix: Matrix) -> bool:
    if dtype not in FLOATS or (dtype is torch.bfloat16 and gpu.capability < (8, 0)):
        return False
    is_packed = isinstance(matrix.encoding, QuantType)
    return has_decoder(matrix.encoding) and not (is_packed and matrix.transposed)


def multiply(gpu: Gpu, x: Tensor, stored: Tensor, matrix: Matrix, out: Tensor) -> list[Launch]:
    """Sets out = x @ weight. Both have one dtype, to which the weights are rounded, and contiguous
    rows. `stored` is contiguous."""
    return _in_tiles("matmul", gpu, x, stored, matrix, decoder_for(matrix, stored.data_ptr()), out)


def add_transposed(
    gpu: Gpu, x: Tensor, stored: Tensor, matrix: Matrix, out: Tensor
) -> list[Launch]:
    """Adds x @ weight to float32 `out`, for a transposed matrix, whose stored rows are the inputs.
    It takes any weight that `multiply` takes untransposed."""
    untransposed = Matrix(matrix.encoding, matrix.outputs, matrix.inputs, transposed=False)
    decoder = decoder_for(untransposed, stored.data_ptr())
    return _in_tiles("transposed_matmul", gpu, x, stored, matrix, decoder, out)


def _in_tiles(
    name: str, gpu: Gpu, x: Tensor, stored: Tensor, matrix: Matrix, decoder: Decoder, out: Tensor
) -> list[Launch]:
    tokens, output_tiles = len(x), -(-matrix.outputs // TILE_OUTPUTS)
    if not tokens:
        return []
    each = tile_tokens(x.dtype)
    while each > _LEAST_TILE_TOKENS and -(-tokens // each) * output_tiles < gpu.multiprocessors:
        each //= 2
    kernel = tiled_kernel(name, name, "Matmul", x, [decoder])
    strides = map(Long, (x.stride(0), out.stride(0), *Strides.of(matrix)))
    sizes = tokens, matrix.inputs, matrix.outputs, each, output_tiles
    return [launch_of(kernel, -(-tokens // each) * output_tiles, x, stored, out, *strides, *sizes)]


def tile_tokens(dtype: torch.dtype) -> int:
    """Returns the most tokens that a block takes."""
    return 16 if dtype is torch.float32 else 64


def cut_into_tiles(counts: NDArray[numpy.int64], dtype: torch.dtype) -> list[NDArray[numpy.int64]]:
    """Cuts each of several runs of tokens into tiles of about one size. Returns each tile's run,
    its first token among all, and its count."""
    tile_counts = -(-counts // tile_tokens(dtype))
    owners = numpy.arange(counts.size).repeat(tile_counts)
    steps = -(-counts[owners] // (tile_counts[owners] * FRAGMENT_TOKENS)) * FRAGMENT_TOKENS
    starts = (numpy.arange(owners.size) - (tile_counts.cumsum() - tile_counts)[owners]) * steps
    firsts = (counts.cumsum() - counts)[owners] + starts
    return [owners, firsts, numpy.minimum(steps, counts[owners] - starts)]


def has_whole_vectors(x: Tensor) -> bool:
    """Whether each of its rows starts and ends at a multiple of 16 bytes."""
    offsets = x.data_ptr(), x.stride(0) * x.itemsize, x.shape[1] * x.itemsize
    return all(each % _VECTOR_BYTES == 0 for each in offsets)


def decoder_for(matrix: Matrix, address: int = 0) -> Decoder:
    encoding = matrix.encoding
    if matrix.transposed:
        assert isinstance(encoding, torch.dtype)
        return Decoder(f"Transposed<{C_TYPES[encoding]}>", "")
    nbytes = matrix.outputs * row_bytes(encoding, matrix.inputs)
    return decoder_of(encoding, is_aligned(encoding, matrix.inputs, address, nbytes))


def tiled_kernel(
    header: str, function: str, arguments: str, x: Tensor, decoders: Sequence[Decoder]
) -> Kernel:
    """Returns a kernel that calls a function template for these tokens and decoders."""
    is_whole = has_whole_vectors(x)
    types = ", ".join([C_TYPES[x.dtype], str(is_whole).lower(), *(e.name for e in decoders)])
    prelude = f"#include <{header}.cuh>\n{prelude_of(*decoders)}"
    body = f"{function}<{types}>(a);"
    return kernel_of(f"tiled_{function}", prelude, arguments, body, THREADS, RESIDENT_BLOCKS)
