"""Run by test_triton.py, in a process of its own: Triton chooses its interpreter at import."""

import re
import sys

import torch
import triton
from support.blocks import random_rows
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from offload.devices.interface import CPU
from offload.formats.encodings import QUANT_TYPES
from offload.formats.layouts import LAYOUTS
from offload.kernels import on_device, triton_kernels, triton_neurons
from offload.kernels.isa import choose_isa
from offload.kernels.unpacking import unpack


def interpret():
    triton_neurons.check(CPU)
    for quant_type in LAYOUTS:
        on_device.check(triton_kernels, quant_type, CPU, torch.float32)
        length = 3 * quant_type.block - 5 * quant_type.name.startswith(("INT", "FP8"))
        rows, found = random_rows(quant_type, 3, length, extreme=True), torch.empty(3, length)
        triton_kernels.expand(quant_type, rows, found)
        assert torch.equal(found, unpack(choose_isa(), rows, quant_type, length)), quant_type


def compile_kernel(capability, kernel, types, settings, options=None):
    constants = {each: settings[each] for each in kernel.arg_names if each.isupper()}
    types = types | dict.fromkeys(constants, "constexpr")
    signature = {each: types.get(each, "i32") for each in kernel.arg_names}
    target = GPUTarget("cuda", capability, 32)
    source = ASTSource(kernel, signature, constants)
    code = triton.compile(source, target=target, options=options).asm
    assert code["cubin"]
    return code["ptx"]


def compile_for(capability, names):
    types = {"rows": "*bf16", "x": "*bf16", "mask": "*u8", "out": "*fp32", "factors": "*fp32"}
    for kernel in (triton_neurons.dots_kernel, triton_neurons.sum_kernel):
        compile_kernel(capability, kernel, types, {"HIDDEN": 2880, "NEURONS": 8, "COLUMNS": 256})
    types = {"stored": "*u8", "x": "*bf16", "out": "*bf16", "fields": "*i32", "levels": "*fp32"}
    for name in names:
        shared = triton_kernels.arguments(QUANT_TYPES[name], CPU) | {"LENGTH": 2880}
        expand, matmul = (
            compile_kernel(capability, kernel, types, shared, triton_kernels.OPTIONS)
            for kernel in (triton_kernels.expand_kernel, triton_kernels.matmul_kernel)
        )
        # Weights round as on the CPU. The assembler may fuse operations that name no rounding.
        assert not re.search(r"\bfma\.|\b(mul|add|sub)\.f32", expand), name
        assert "fma.rn.f32" in matmul, name


if __name__ == "__main__":
    if sys.argv[1:] == ["interpret"]:
        interpret()
    else:
        for capability in map(int, sys.argv[1].split(",")):
            compile_for(capability, sys.argv[2:] or [each.name for each in LAYOUTS])
