"""Random chains of torch's operators, recorded and played in the native core."""

import random

import pytest
import torch
from torch.nn import functional

import offload
from offload.engine.runtime import runtime_of
from offload.graph.arguments import split
from offload.graph.dry_run import running_dry
from offload.graph.layout import lay_out
from offload.graph.on_cpu import CpuExecutor
from offload.graph.recorder import Recorder
from offload.graph.steps import TorchOp


def rotate(a, b):
    turned = torch.view_as_complex(a[..., None].repeat_interleave(2, -1).float())
    return torch.view_as_real(turned * torch.polar(b.float().abs(), a.float()))[..., 1].to(a.dtype)


def keep_the_best(a, b):
    best, places = a.topk(min(3, a.shape[-1]))
    return torch.zeros_like(a).scatter(-1, places, best + b.gather(-1, places))


OPERATORS = [
    lambda a, b: a + b,
    lambda a, b: torch.sub(a, b[..., :1], alpha=0.5),
    lambda a, b: a * b[:1],
    lambda a, b: a / (2 + b.abs()),
    lambda a, b: 1 - a.clone().mul_(0.5).add_(b),
    lambda a, b: (a.pow(2) + 1).rsqrt() + (b.abs() + 1).sqrt().log(),
    lambda a, b: a.clamp(-1, 1).pow(3) + (b.abs() + 1).pow(0.3),
    lambda a, b: a.cos() - b.sin() + a.tanh() * b.sigmoid(),
    lambda a, b: functional.silu(a) + functional.gelu(b) + functional.gelu(a, approximate="tanh"),
    lambda a, b: (-a.relu()).exp() + torch.maximum(a, b) - torch.minimum(a, b),
    lambda a, b: torch.where((a > b) & ~(a >= 1), a, b),
    lambda a, b: torch.cat([-a[..., 3:], b[..., :3]], -1),
    lambda a, b: torch.stack([a, b], -1)[..., 1] + a.mT.contiguous().mT,
    lambda a, b: a.softmax(-1) + b.softmax(1),
    lambda a, b: a - a.mean(-1, keepdim=True) + b.sum(0) / 4 - b.amax(1, keepdim=True),
    lambda a, b: functional.layer_norm(a, a.shape[-1:], b[0, 0], b[-1, -1], eps=0.1),
    lambda a, b: functional.rms_norm(a, a.shape[-1:], b[0, 0], eps=0.1),
    rotate,
    keep_the_best,
]


class Chain(torch.nn.Module):
    def __init__(self, rng, length):
        super().__init__()
        self.links = [(rng.choice(OPERATORS), rng.randrange(n + 2)) for n in range(length)]

    def forward(self, a, b):
        values = [a, b]
        for operator, other in self.links:
            values.append(operator(values[-1], values[other]))
        return values[-1], values[len(values) // 2]


@pytest.fixture(scope="module")
def parts(llama):
    model = offload.load(llama, gpu=0)
    yield runtime_of(model).parts
    offload.close(model)


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_a_chain_gives_what_torch_gives(parts, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(25):
        dtype = rng.choice([torch.float32, torch.bfloat16])
        # Rounding would soon tip a comparison, so in 16 bits a chain is one link.
        chain = Chain(rng, rng.randint(1, 8) if dtype is torch.float32 else 1)
        shape = rng.choice([1, 3]), rng.choice([1, 2, 5]), rng.choice([4, 16, 37, 1500])
        a, b, *later = torch.randn(4, *shape).to(dtype)
        description = split(({"a": a, "b": b}, {}), "", leaves := [])
        with running_dry():
            recording = Recorder(chain, a.device, 1).record(chain.forward, description, leaves)
        lay_out(recording)
        assert not any(type(step) is TorchOp for step in recording.steps)
        arena = torch.full([recording.arena_bytes], 255, dtype=torch.uint8)
        isa, matmul = parts.context.isa, parts.context.matmul
        (found,) = CpuExecutor(recording, arena, parts.governor, isa, matmul, None).run(later)
        for ours, theirs in zip(found, chain(*later), strict=True):
            allowed = 1e-4 if dtype is torch.float32 else 1e-2
            assert (ours - theirs).float().norm() <= allowed * theirs.float().norm() + 1e-6
