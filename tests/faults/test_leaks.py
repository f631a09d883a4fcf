"""Models come and go, and leave nothing behind."""

import gc
import sys
import time
import weakref

import psutil
import pytest
import torch
from support.workloads import DECODING, Trainee, decoding

import offload
from offload.machine.system import process_bytes, trim_heap
from offload.memory.governor import WATCH_SECONDS


def holdings():
    gc.collect()
    time.sleep(2 * WATCH_SECONDS)  # for the last model's watch to end
    trim_heap()
    process, hooks = psutil.Process(), vars(torch.nn.modules.module)
    return {
        "megabytes": process_bytes() / 1e6,
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "mappings": len(process.memory_maps(grouped=False)),
        "objects": len(gc.get_objects()),
        "finalizers": len(weakref.finalize._registry),
        "hooks": sum(len(hooks[name]) for name in hooks if name.endswith("_hooks")),
        "importers": len(sys.meta_path),
    }


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("kind", [*DECODING, "quantized", "training"])
def test_200_loads_and_closes(kind, request, llama):
    """Every other model is only dropped."""
    workload = decoding(kind, request.getfixturevalue)

    def come_and_go(count):
        for index in range(count):
            if kind == "training":
                (trainee := Trainee(llama)).finish()
                model = trainee.model
            else:
                workload.run(
                    model := workload.load(quantize="q8_0" * (kind == "quantized") or None)
                )
            if index % 2:
                offload.close(model)

    come_and_go(20)
    before = holdings()
    come_and_go(200)
    growth = {name: count - before[name] for name, count in holdings().items()}
    print(growth)
    allowed = {"megabytes": 4, "mappings": 20, "objects": 100}
    assert not {name: count for name, count in growth.items() if count > allowed.get(name, 0)}
