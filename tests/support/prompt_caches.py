"""Batches that keep their prefixes in a folder."""

from support.batches import error_of, finish, request, start

from offload.decoding.batching.reuse import ReuseSettings
from offload.kv_cache.stored.folder import SUBFOLDER, PromptFolder
from offload.kv_cache.stored.store import PromptCache

TURN_END = 2


def reusing_in(folder, identity="a model", limit=None):
    place = PromptCache(PromptFolder(folder, limit), identity)
    return ReuseSettings(turn_ends=frozenset({TURN_END}), prompt_cache=place)


def open_batch(model, folder, identity="a model", limit=None, chunk=128, **options):
    """Returns a new batcher, as after a restart."""
    return start(model, chunk=chunk, reusing=reusing_in(folder, identity, limit), **options)[1]


def cached(batcher, prompt, reference, scope=None, steps=3):
    """Checks the answer's logits against transformers, and returns how many tokens were reused."""
    asked = request(prompt, steps)
    asked.scope = scope
    finish(batcher, asked)
    assert error_of(asked, reference) < 1e-4
    return asked.answerer.ending.cached_tokens


def files_in(folder, kind="*"):
    return sorted((folder / SUBFOLDER).glob(f"*-*.{kind}"))
