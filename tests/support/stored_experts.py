"""Random experts in slots of VRAM, of every layout, with what they compute in float64."""

import torch
from support.stored_weights import random_weight

from offload.formats.encodings import QUANT_TYPES
from offload.kernels.gate import Gate
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import ExpertShape

Q4_K, Q6_K, Q8_0, MXFP4 = (QUANT_TYPES[name] for name in ("Q4_K", "Q6_K", "Q8_0", "MXFP4"))
BF16 = torch.bfloat16
SWIGLU = Gate(True)
CLAMPED = Gate(True, True, linear=1.702, limit=0.5, up_limit=0.5, up_offset=1)
GELU = Gate(True, linear=1.6, cubic=0.07, cap=0.4)


def shape_of(up, down, hidden, width, gate=SWIGLU, bias=None, transposed=False, **rest):
    first = Matrix(up, hidden, width * (1 + gate.has_up), transposed)
    return ExpertShape(first, Matrix(down, width, hidden, transposed), bias, gate, **rest)


SHAPES = {
    "short rows": shape_of(Q4_K, Q6_K, 256, 768),
    "interleaved, with biases": shape_of(MXFP4, MXFP4, 96, 160, CLAMPED, BF16),
    "a gate apart": shape_of(Q4_K, Q8_0, 256, 41, GELU, torch.float32, gate_encoding=Q6_K),
    "no up": shape_of(BF16, BF16, 70, 45, Gate(False, relu_power=2), torch.float16),
    "transposed": shape_of(BF16, BF16, 160, 64, transposed=True),
    "transposed and interleaved": shape_of(BF16, BF16, 160, 48, CLAMPED, BF16, True),
    "transposed and ragged": shape_of(BF16, BF16, 50, 33, GELU, BF16, True),
    "transposed, no up": shape_of(BF16, BF16, 64, 32, Gate(False, relu_power=1), None, True),
}


def make_expert(shape, seed, dtype=torch.float32):
    """Returns the bytes of its parts, and the function that it computes with weights in `dtype`."""
    parts, (up, up_bias, down, down_bias) = make_weights(shape, seed, dtype)
    return parts, lambda x: shape.gate.apply(x @ up + up_bias) @ down + down_bias


def make_weights(shape, seed, dtype=torch.float32):
    """Returns the bytes of an expert's parts, and each matmul's [inputs, outputs] and bias."""

    def part(matrix, seed):
        rows = matrix.inputs if matrix.transposed else matrix.outputs
        stored, values = random_weight(matrix.encoding, rows, matrix.row_length, seed)
        return stored, (values if matrix.transposed else values.t()).to(dtype).double()

    firsts = [part(each, 9 * seed + n) for n, each in enumerate(shape.first_matmul.values())]
    stored_down, down = part(shape.down, 9 * seed + 2)
    up = torch.cat([values for _, values in firsts], 1)
    biases = [torch.randn(each.outputs) for each in (shape.up, shape.down)]
    biases = [each.to(shape.bias_dtype) for each in biases] if shape.bias_dtype else []
    up_bias, down_bias = biases or (0, 0)
    parts = [firsts[-1][0], stored_down, *biases, *(stored for stored, _ in firsts[:-1])]
    return [each.view(torch.uint8).flatten() for each in parts], (up, up_bias, down, down_bias)


def in_slot(gpu, parts):
    """Returns a slot that ends where the last part does, and the parts' offsets."""
    padded = [torch.cat([each, each.new_full((-len(each) % 256,), 255)]) for each in parts]
    offsets = [sum(map(len, padded[:place])) for place in range(len(parts))]
    return torch.cat([*padded[:-1], parts[-1]]).to(gpu.device), offsets
