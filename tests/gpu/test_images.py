"""A batch's images, with the activations and the caches in VRAM."""

import pytest
from support.image_batches import Bench
from support.vision import picture, write_pair

from offload.engine.runtime import runtime_of


@pytest.mark.parametrize("name", ["qwen3_vl", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_a_prompt_with_an_image_is_chunked(tmp_path, name, force, caplog):
    force(holds_activations=True)
    bench = Bench(tmp_path, write_pair(tmp_path, name), chunk=64)
    bench.answer(("Look", picture(1), "What is it?"), ("Only text",))
    assert runtime_of(bench.model).parts.footprint.is_on_gpu
    assert "failed" not in caplog.text
