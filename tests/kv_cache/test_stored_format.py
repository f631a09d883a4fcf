"""The prompt cache's files, against a sample of version 1 that is never made again."""

import shutil
import threading
from pathlib import Path

import torch
from support.batches import start
from transformers.cache_utils import LinearAttentionLayer

from offload.engine.runtime import runtime_of
from offload.kv_cache import blocks
from offload.kv_cache.prefix import Match, Prefix
from offload.kv_cache.stored.folder import PromptFolder
from offload.kv_cache.stored.store import PromptCache, PromptStore

SAMPLE = Path(__file__).with_name("prompt-cache-v1")
IDS, SCOPE = [*range(-3, 297)], (b"caller", "salt")
KEYS = torch.arange(600.0).view(300, 1, 1, 2)
VALUES = -KEYS[..., :1].to(torch.bfloat16)
STATE = torch.arange(24.0).view(1, 2, 3, 4)


def open_store(folder):
    place = PromptCache(PromptFolder(folder), "the sample")
    return PromptStore(place, [LinearAttentionLayer], torch.device("cpu"), threading.Event())


def test_version_1_opens(llama, tmp_path):
    model, _ = start(llama)
    pager = runtime_of(model).runner.kv_tiers.pager
    store = open_store(shutil.copytree(SAMPLE, tmp_path / "cache"))
    match, prefix = store.extend([*IDS[:290], 0], SCOPE, Match(), Prefix(), lambda: pager)
    assert match == Match(shared=290, usable=280)
    read = torch.empty_like(KEYS[:280]), torch.empty_like(VALUES[:280])
    blocks.copy_out(prefix.runs[1], 0, read)
    torch.testing.assert_close(read, (KEYS[:280], VALUES[:280]), rtol=0, atol=0)
    layer = prefix.marks[280][0].restored(())
    assert torch.equal(layer.recurrent_states[0], STATE)
    assert layer.has_previous_state == {0: True}
