"""The tokens at which a model's answer ends."""

from typing import Any


def declared_end_tokens(generation_config: Any, config: Any, tokenizer: Any) -> list[int]:
    """Returns the end tokens of the generation config, the model's config and the tokenizer.

    A GGUF's generation config holds all that llama.cpp would stop at. A chat also ends at the
    tokens with which its template ends a turn, which `ChatTemplate` adds.
    """
    found = [tokenizer.eos_token_id, *_listed(generation_config)]
    # A generation config that names end tokens corrects the model's config, which may be stale.
    if not _listed(generation_config) and config is not None:
        found += [*_listed(config), *_listed(config.get_text_config(decoder=True))]
    return [each for each in dict.fromkeys(found) if each is not None]


def _listed(config: Any) -> list[int]:
    ends = getattr(config, "eos_token_id", None)
    if ends is None:
        return []
    return list(ends) if isinstance(ends, list | tuple) else [ends]
