import torch
from support.traces import read_trace

import offload


def test_the_link_and_the_gpu_have_tracks(llama, reference, force, tmp_path):
    force(resident=0.3, streamed=0.5)
    model, ids = offload.load(llama, dtype="float32", gpu="1GB"), torch.tensor([[5, 9, 2]])
    before = offload.stats(model)
    with offload.trace(tmp_path / "t.json") as path:
        tokens = model.generate(ids.to(model.device), max_new_tokens=4, do_sample=False)
    tracks, after = read_trace(path), offload.stats(model)
    assert torch.equal(tokens.cpu(), reference.generate(ids, max_new_tokens=4, do_sample=False))
    sent = sum(each["args"]["bytes"] for each in tracks["PCIe to GPU"])
    assert sent == after.link_bytes - before.link_bytes > 0
    assert {"product", "fused steps"} <= {each["name"] for each in tracks["GPU"]}
    assert {"product", "waiting for the GPU"} <= {each["name"] for each in tracks["CPU"]}
