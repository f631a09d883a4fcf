"""Checks an installed wheel: its core loads, shares torch's OpenMP runtime, and multiplies."""

from importlib.metadata import files

import torch

from offload.base import native
from offload.kernels.isa import available_isas, choose_isa
from offload.kernels.matmul import Matrix, start_matmul

assert not native.MISSING, native.MISSING
vendored = [file for file in files("offload") if file.name.startswith(("libgomp", "libomp"))]
assert not vendored, vendored
assert {"index.html", "style.css", "main.js"} <= {file.name for file in files("offload")}

x, weight = torch.randn(20, 512), torch.randn(700, 512)
for name in available_isas():
    matmul = start_matmul(choose_isa(name), x, Matrix(torch.float32, 512, 700, False), None)
    matmul.multiply([(weight.data_ptr(), 0, len(weight))])
    torch.testing.assert_close(matmul.result(), x @ weight.t(), rtol=1e-4, atol=1e-3)
print("The wheel works at these levels:", *available_isas())
