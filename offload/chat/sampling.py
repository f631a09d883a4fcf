"""The settings that an answer is generated with, which are the same for every command.

transformers merges the user's settings over the model's generation config, and builds the logits
processors from the result. A batch therefore follows whatever `generate` follows.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from transformers import StopStringCriteria
from transformers.generation import GenerationMode

from offload.base.errors import UsageError, one_line
from offload.integrations.generation_setup import logits_processors, merged_generation_config
from offload.integrations.sampling import quicken

_LOWEST_TEMPERATURE = 1e-4  # a lower one would overflow the scores, and is as good as greedy
_UNLIMITED = 2**31
_SAMPLING_SWITCHES = ("temperature", "top_p", "top_k", "min_p")  # any of them turns sampling on
# These need several sequences for one answer, or change the prompt or the cache, which a batch
# cannot do. Each has the value that turns it off.
_UNSUPPORTED = {
    "num_beams": 1,
    "guidance_scale": 1,
    "token_healing": False,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
}
# transformers' own speculation changes only the speed and the use of random numbers. The commands
# have --draft in its place.
_SPECULATION = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")
# OpenAI's penalties, which a batch applies, and those of a GGUF's that they replace.
_COUNT_PENALTIES = {"presence_penalty": "penalty_present", "frequency_penalty": "penalty_freq"}


@dataclass(frozen=True)
class Sampling:
    """The sampling settings that the user asked for. None leaves one to the generation config."""

    max_tokens: int | None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    # These entries replace those of the model's generation config. The fields above come first.
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    # This limit applies if neither `max_tokens` nor the generation config sets one.
    default_max_tokens: int | None = None


class GenerationSettings:
    """A user's `Sampling` merged over a model's generation config."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        sampling: Sampling,
        end_tokens: Collection[int],
        context: int | None,
    ) -> None:
        self.sampling, self.end_tokens = sampling, end_tokens
        self._model, self._tokenizer, self._context = model, tokenizer, context
        with _refusing_bad_settings():
            self._overrides = _overrides(model.generation_config, sampling, end_tokens)
            self.config = merged_generation_config(model, self._overrides)
        if unknown := [name for name in self._overrides if not hasattr(self.config, name)]:
            raise UsageError(f"{unknown[0]!r} is not a setting of a generation config.")
        _refuse_unsupported(self.config)

    @property
    def temperature(self) -> float:
        """The sampling temperature, which is 0 if decoding is greedy."""
        return float(self.config.temperature or 1) if self.config.do_sample else 0.0

    def check(self) -> None:
        """Tries the settings on one token, since transformers finds some bad values only then."""
        vocabulary = self._model.config.get_text_config(decoder=True).vocab_size
        prompt = torch.zeros(1, 1, dtype=torch.long)
        with _refusing_bad_settings():
            self.processors(prompt)(prompt, torch.zeros(1, vocabulary))
            self.ends_with_stop_string(prompt)
            self.is_out_of_time(0)

    def max_tokens(self, prompt_length: int) -> int | None:
        """Returns the most tokens that the settings allow an answer, ignoring the context."""
        if limit := self.config.max_new_tokens:
            return int(limit)
        counted = 1 if self._model.config.is_encoder_decoder else prompt_length
        # A max_length that the prompt alone fills would leave no answer, so it sets no limit.
        left = (self.config.max_length or 0) - counted
        return left if left > 0 else self.sampling.default_max_tokens

    def room(self, prompt_length: int) -> int:
        """Returns the most tokens that an answer can have within the settings and the context."""
        in_context = self._context - prompt_length if self._context else _UNLIMITED
        return min(self.max_tokens(prompt_length) or _UNLIMITED, in_context)

    def keywords(self, prompt_length: int) -> dict[str, Any]:
        """Returns the keywords that make `generate` use these settings."""
        limits = {"max_new_tokens": self.room(prompt_length), "max_length": None}
        tokenizer = {"tokenizer": self._tokenizer} if self.config.stop_strings else {}
        return self._overrides | limits | tokenizer

    def processors(self, prompt: torch.Tensor) -> Any:
        """Returns new logits processors for one answer to this prompt, as `generate` would."""
        room = self.room(prompt.shape[1])
        return quicken(logits_processors(self._model, self.config, prompt, room))

    def ends_with_stop_string(self, ids: torch.Tensor) -> bool:
        """Whether the last token completes one of the generation config's `stop_strings`."""
        if not (stops := self.config.stop_strings):
            return False
        stops = (stops,) if isinstance(stops, str) else tuple(stops)
        return bool(_stop_criteria(self._tokenizer, stops)(ids, None))

    def is_out_of_time(self, seconds: float) -> bool:
        return self.config.max_time is not None and seconds > self.config.max_time


def _overrides(config: Any, sampling: Sampling, end_tokens: Collection[int]) -> dict[str, Any]:
    """Returns the settings that replace those of the model's generation config."""
    asked = {name: getattr(sampling, name) for name in (*_SAMPLING_SWITCHES, "repetition_penalty")}
    asked["max_new_tokens"] = sampling.max_tokens
    asked = {name: value for name, value in asked.items() if value is not None}
    if asked.keys() & _SAMPLING_SWITCHES:
        asked["do_sample"] = True
    overrides = {**sampling.generation_config, **asked}

    def setting(name: str) -> Any:
        return overrides.get(name, getattr(config, name, None))

    for name in ("temperature", "repetition_penalty"):
        if isinstance(setting(name), int):  # transformers takes only floats
            overrides[name] = float(setting(name))
    if setting("temperature") is not None and 0 <= setting("temperature") < _LOWEST_TEMPERATURE:
        overrides |= {"do_sample": False, "temperature": 1.0}
    for name in ("min_p", "suppress_tokens", "bad_words_ids", "stop_strings"):
        if not setting(name):  # transformers would work on 0 or an empty list, or reject it
            overrides[name] = None
    overrides |= {name: None for name in _SPECULATION if setting(name)}
    for name, own in _COUNT_PENALTIES.items():
        if getattr(sampling, name) is not None and setting(own):
            overrides[own] = 0.0
    return overrides | {
        "max_length": setting("max_length"),  # which keeps transformers' default of 20 out
        "eos_token_id": sorted(end_tokens) or None,
        "num_return_sequences": 1,  # the command says how many answers there are
    }


def _refuse_unsupported(config: Any) -> None:
    remedies = {
        name: off
        for name, off in _UNSUPPORTED.items()
        if getattr(config, name, None) not in (None, off)
    }
    mode = config.get_generation_mode()
    if mode == GenerationMode.CONTRASTIVE_SEARCH:
        remedies["penalty_alpha"] = 0
    if config.cache_implementation == "quantized":
        remedies["cache_implementation"] = None
    if remedies:
        named = " and ".join(f"{name}={getattr(config, name)}" for name in remedies)
        raise UsageError(
            f"The generation config has {named}, which only `generate` in Python can follow. To "
            f"answer without that, add --generation-config '{json.dumps(remedies)}'."
        )
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        raise UsageError(
            f"The generation config asks for {mode.value}, which only `generate` in Python can "
            "follow. Turn its setting off with --generation-config."
        )


@contextmanager
def _refusing_bad_settings() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise UsageError(
            f"The generation config cannot be followed: {one_line(error)}. "
            "--generation-config replaces a setting."
        ) from error


@lru_cache(maxsize=2)
def _stop_criteria(tokenizer: Any, stops: tuple[str, ...]) -> Any:
    """Returns the criteria from a cache, because making them reads the whole vocabulary."""
    return StopStringCriteria(tokenizer, list(stops))
