"""Brings a plain torch module under a budget. It needs no network."""

import torch

import offload

module = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(16)))  # 269 MB
x = torch.randn(4, 2048)
expected = module(x).detach()

offload.wrap(module, ram="120MB")
print("same answer:", torch.allclose(module(x), expected, atol=1e-5))
print(offload.stats(module))
