"""A generation config from a GGUF file's end tokens and `general.sampling.*` keys."""

import math
from typing import Any

from transformers import GenerationConfig

from offload.loading.gguf.metadata import Metadata
from offload.loading.gguf.vocabulary import Vocabulary

_PREFIX = "general.sampling."
_PENALTY_WINDOW = 64  # llama.cpp's default, in tokens

# llama.cpp's samplers in its default order, and the setting of a generation config for each.
_SETTINGS = {
    "penalties": "repetition_penalty",
    "topk": "top_k",
    "topp": "top_p",
    "minp": "min_p",
    "temperature": "temperature",
}
_SYNONYMS = {"nucleus": "topp", "temp": "temperature"}
# These do nothing unless they are given a strength, and a key that gives one is refused.
_IDLE_SAMPLERS = ("dry", "topnsigma", "typp", "typ", "xtc", "adaptivep")
_KEYS = {
    "penalty_repeat": "repetition_penalty",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "temp": "temperature",
}
_COUNT_PENALTIES = ("penalty_present", "penalty_freq")  # A generation config has the same names.
_MUST_BE_OFF = ("mirostat",)
_OTHER_KEYS = ("sequence", "penalty_last_n", "xtc_probability", "xtc_threshold")
_MIROSTAT_KEYS = ("mirostat_tau", "mirostat_eta")
_OLLAMA_KEYS = {"stop": "stop_strings", "num_predict": "max_new_tokens"}  # from its manifest


def generation_config_of(metadata: Metadata, config: Any) -> Any:
    vocabulary = Vocabulary(metadata)
    ends = vocabulary.end_ids()
    return GenerationConfig(
        bos_token_id=config.bos_token_id,
        eos_token_id=ends or None,
        pad_token_id=next(iter(ends), None) if config.pad_token_id is None else config.pad_token_id,
        suppress_tokens=vocabulary.suppressed_ids() or None,
        **_sampling(metadata),
    )


def _sampling(metadata: Metadata) -> dict[str, Any]:
    """Returns the settings, with those of offload's own that `follow_llama_cpp` applies."""
    stated = metadata.under(_PREFIX)
    limits = {name: stated.pop(key) for key, name in _OLLAMA_KEYS.items() if key in stated}
    _refuse_unsupported(metadata, stated)
    order = _order(metadata, stated.get("sequence"))
    settings = {name: stated[key] for key, name in _KEYS.items() if key in stated and name in order}
    window = int(stated.get("penalty_last_n", _PENALTY_WINDOW))
    penalties = {key: float(stated[key]) for key in _COUNT_PENALTIES if stated.get(key)}
    if (penalty := float(settings.pop("repetition_penalty", 1))) != 1:
        penalties["repetition_penalty"] = penalty
    settings = _randomness(settings, order)
    if penalties and window and "repetition_penalty" in order:
        settings |= penalties
        if window > 0:  # a negative one stands for the whole context
            settings["repetition_penalty_window"] = window
    return {**limits, **settings, "sampler_order": order} if settings else limits


def _randomness(stated: dict[str, Any], order: list[str]) -> dict[str, Any]:
    """Translates llama.cpp's ways of turning a sampler off into transformers' ways."""
    if not stated or stated.get("temperature", 1) <= 0:
        return {}
    settings: dict[str, Any] = {"do_sample": True}
    if "top_k" in stated or "top_k" not in order:
        settings["top_k"] = max(0, int(stated.get("top_k", 0)))
    if "top_p" in stated:
        settings["top_p"] = min(max(float(stated["top_p"]), 0.0), 1.0)
    if stated.get("min_p", 0) > 0:
        settings["min_p"] = min(float(stated["min_p"]), 1.0)
    if "temperature" in stated:
        settings["temperature"] = float(stated["temperature"])
    return settings


def _order(metadata: Metadata, sequence: str | None) -> list[str]:
    """Returns the settings whose samplers run, in the order in which they run."""
    if not sequence:
        return list(_SETTINGS.values())
    spelled = sequence.lower().replace("_", "").replace("-", "").split(";")
    names = [_SYNONYMS.get(name, name) for name in spelled if name and name not in _IDLE_SAMPLERS]
    if len(set(names) & _SETTINGS.keys()) < len(names):  # one is unknown, or runs twice
        raise metadata.refusal(_PREFIX + "sequence")
    return [_SETTINGS[name] for name in names]


def _refuse_unsupported(metadata: Metadata, stated: dict[str, Any]) -> None:
    for key, value in stated.items():
        is_number = isinstance(value, int | float) and math.isfinite(value)
        is_known = key in (*_KEYS, *_COUNT_PENALTIES, *_MUST_BE_OFF, *_OTHER_KEYS, *_MIROSTAT_KEYS)
        is_valid = isinstance(value, str) if key == "sequence" else is_number
        if not (is_known and is_valid) or (key in _MUST_BE_OFF and value):
            raise metadata.refusal(_PREFIX + key)
    if stated.get("penalty_repeat", 1) <= 0:
        raise metadata.refusal(_PREFIX + "penalty_repeat")
    # No two tokens can pass a threshold above one half, so XTC then removes none.
    if stated.get("xtc_probability", 0) > 0 and stated.get("xtc_threshold", 0) <= 0.5:
        raise metadata.refusal(_PREFIX + "xtc_probability")
