"""The prompt cache, with the KV cache on a GPU."""

import pytest
import torch
from support.batches import tokens
from support.decoding import write_decoder
from support.prompt_caches import cached, open_batch
from support.versions import skip_unless_recent


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5_text"])
def test_a_prefix_moves_between_the_gpu_and_the_cpu(tmp_path, force, name, caplog):
    skip_unless_recent("a state cannot be continued by several tokens")
    reference = write_decoder(tmp_path, name).from_pretrained(tmp_path, dtype=torch.float32)
    text, reused = tokens(90, 0), []
    for length, holds_activations in ((40, True), (80, False), (90, True)):
        force(holds_activations=holds_activations)
        batcher = open_batch(tmp_path, tmp_path / "cache")
        reused.append(cached(batcher, text[:length], reference, steps=1))
    assert reused == [0, 40, 80]
    assert not [each for each in caplog.records if each.name == "offload"]
