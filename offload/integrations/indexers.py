"""Hooks the functions that transformers' models with sparse attention have in common.

A model's file holds them as globals, so they cannot be replaced on one model alone. The hooks pass
every call on as it is, unless an offloaded model's pass is running in their thread.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from transformers import Cache

from offload.integrations.attention_names import names_in
from offload.integrations.hooks import is_users_code
from offload.integrations.patching import replace_while_alive

# Each name, with the method that takes its calls. Older versions of transformers have none.
_OF_THE_CACHE = {"get_compression_tail": "tail", "update_compressed_states": "store"}
_OF_THE_FILE = {
    "create_compression_mask": "count",
    "prepare_compression_groups": "group",
    "prepare_indexer_keys": "compact",
    "select_compression_indices": "select",
    "select_indexer_tokens": "select",
    "build_attention_mask_from_topk": "mask",
}


def find_indexers(model: Any) -> list[Any]:
    """Returns the modules that select keys by one of these functions."""
    names = {name for name, method in _OF_THE_FILE.items() if method == "select"}
    one_of_each = {type(each): each for each in model.modules()}
    kinds = {kind for kind, each in one_of_each.items() if names.intersection(names_in(each))}
    return [each for each in model.modules() if type(each) in kinds]


def hook_indexers(holder: object, attentions: Iterable[Any], current: Callable[[], Any]) -> None:
    """Sends the calls to the object that `current` returns, for as long as `holder` lives.

    Its methods take the function that they replace, and then that function's arguments.
    """
    for file in {sys.modules[type(each).__module__] for each in attentions}:
        if not hasattr(file, "create_compression_mask"):
            continue
        for owner, methods in ((Cache, _OF_THE_CACHE), (file, _OF_THE_FILE)):
            for name, method in methods.items():
                if (own := getattr(owner, name, None)) and not is_users_code(own):
                    replace_while_alive(holder, owner, name, partial(_call, current, method))


def _call(current: Callable[[], Any], method: str, theirs: Any, /, *args: Any, **kw: Any) -> Any:
    taker = current()
    return getattr(taker, method)(theirs, *args, **kw) if taker else theirs(*args, **kw)
