"""Random chains of torch's operators, recorded and played in the native core."""

import math
import random

import pytest
import torch
from support.chains import Chain, poisoned, record, require_close
from torch.nn import functional

import offload
from offload.engine.runtime import runtime_of
from offload.graph.arguments import split
from offload.graph.dry_run import running_dry
from offload.graph.layout import lay_out
from offload.graph.on_cpu import CpuExecutor
from offload.graph.recorder import Recorder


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
        given = poisoned("cpu"), parts.governor, parts.context.isa, parts.context.matmul, None
        (found,) = CpuExecutor(record(chain, a, b), *given).run(later)
        require_close(found, chain(*later))


@torch.no_grad()
def test_a_long_copy_is_shared_among_the_threads(parts):
    class Join(torch.nn.Module):
        def forward(self, a, b):
            return (torch.cat([a, b]),)

    a, b, *later = torch.randn(4, 150_001)
    given = poisoned("cpu"), parts.governor, parts.context.isa, parts.context.matmul, None
    ((found,),) = CpuExecutor(record(Join(), a, b), *given).run(later)
    assert torch.equal(found, torch.cat(later))


def test_only_what_is_read_is_computed():
    class Last(torch.nn.Module):
        def forward(self, a):
            return functional.silu(a * 2)[..., -1] + 1

    description = split(({"a": torch.randn(3, 50, 9)}, {}), "", leaves := [])
    with running_dry():
        recording = Recorder(Last(), leaves[0].device, 1).record(
            Last().forward, description, leaves
        )
    lay_out(recording)
    assert {math.prod(step.outs[0].shape) for step in recording.steps} == {150}
