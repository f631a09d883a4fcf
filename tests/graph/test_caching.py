"""Steps that only put their token in the cache."""

import pytest
import torch
from support.decoding import FAMILIES, HYBRIDS, write_decoder
from support.tiny import relative_error, token_ids
from support.versions import CACHE

import offload
from offload.engine.runtime import runtime_of
from offload.graph.caching import only_caching
from offload.graph.steps import Attend
from offload.kv_cache.caches import new_cache

QUICK = ("gemma2", "qwen3_next")
NAMES = [each for each in (*FAMILIES, *HYBRIDS) if each not in ("jamba", "falcon_h1")]


@pytest.mark.parametrize(
    "name", [pytest.param(e, marks=[pytest.mark.slow] * (e not in QUICK)) for e in NAMES]
)
@torch.no_grad()
def test_later_tokens_get_the_same_logits(tmp_path, name):
    reference = write_decoder(tmp_path, name).from_pretrained(tmp_path, dtype=torch.float32)
    model, text = offload.load(tmp_path, dtype=torch.float32, gpu=0), token_ids(1, 14) % 190 + 4
    cache, fuser = new_cache(model.config), runtime_of(model).runner.fusers.of(model)

    def given(start, end):
        places = torch.arange(start, end)[None]
        return {"input_ids": text[:, start:end], "position_ids": places, CACHE: cache}

    model(**given(0, 9))
    assert fuser.repeat_step(given(9, 10), only_caches=True) is None  # Nothing is recorded yet.
    model(**given(9, 10))
    for place in range(10, 13):
        assert fuser.repeat_step(given(place, place + 1), only_caches=True) == (None,)
    (output,) = fuser.repeat_step(given(13, 14), only_caches=False)
    assert relative_error(output.logits, reference(text).logits[:, -1:]) < 1e-4

    whole = fuser._root.latest
    part = only_caching(whole)
    assert len(part.weight_calls) < len(whole.weight_calls) - 1
    if not whole.states:
        attends = [sum(type(e) is Attend for e in each.steps) for each in (part, whole)]
        assert attends[0] == attends[1] - 1
