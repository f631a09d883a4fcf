"""Prompts and replies, with the KV cache kept from one turn to the next."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from offload.activations.context import chunkable_length
from offload.base.errors import BudgetError, UsageError
from offload.chat.image_marks import image_part
from offload.chat.messages import Delta, Message
from offload.chat.reply_stream import ReplyStream
from offload.chat.sampling import GenerationSettings, Sampling
from offload.chat.template import ChatTemplate, Prompt
from offload.chat.tokenizing import TooLongError
from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.request import Ending, Request, Token
from offload.decoding.replies.choosing import Sampler
from offload.decoding.timing import TokenClock, without_gradients
from offload.integrations.keywords import CACHE_NAMES
from offload.integrations.model_facts import default_cache_layers
from offload.kv_cache.prefix import shared_length

_log = logging.getLogger("offload")


@dataclass(frozen=True)
class Reply:
    """One turn's answer, with its counts and speeds."""

    text: str
    reasoning: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length", "context", "budget" or "cancelled"
    prompt_tokens: int
    cached_tokens: int
    first_token_seconds: float
    prefill_tokens_per_second: float
    tokens_per_second: float | None


class Conversation:
    """A chat whose turns are asked one after another."""

    batcher: Batcher | None = None  # If set, it answers in place of `generate`, and keeps prefixes.

    def __init__(self, template: ChatTemplate, system: str | None, is_raw: bool) -> None:
        self._template = template
        self._make_prompt = template.raw_prompt if is_raw else template.chat_prompt
        self.system = system
        self._streamer: _Streamer | None = None  # of the answer that is under way
        if not is_raw:
            template.dialect()  # A template that is missing or broken is refused before the load.
        self.reset()

    def reset(self) -> None:
        self.turns: list[Message] = []  # every message after the system prompt
        self.attached: list[str] = []  # the data URLs of the next question's images
        self._forgotten = 0  # how many of the oldest turns no longer fit in the context
        self._cache: dict[str, Any] = {}  # the KV cache, under its keyword of `generate`
        self._cached_ids: list[int] = []

    @property
    def turn_ends(self) -> frozenset[int]:
        """The tokens that end a message."""
        return frozenset(self._template.usual_end_tokens)

    @property
    def messages(self) -> list[Message]:
        return self._with_system(self.turns)

    def restore(self, system: str | None, turns: list[Message]) -> None:
        """Replaces the chat, and keeps the cache for what the two share. If no question could
        follow the new one, it raises UsageError and changes nothing."""
        before = self.system, self.turns, self._forgotten
        self.system, self.turns, self._forgotten = system, turns, 0
        try:
            self.prompt_for("?")
        except BaseException:
            self.system, self.turns, self._forgotten = before
            raise

    def last_question(self) -> int | None:
        """Returns the index in `turns` of the user's last message."""
        return max(_questions(self.turns), default=None)

    def prompt_for(self, text: str) -> Prompt:
        """Returns the whole input that this question would have."""
        return self._prompt([*self.turns, _question(text, self.attached)])

    def ask(
        self, model: Any, text: str, sampling: Sampling, show: Callable[[Delta], object]
    ) -> Reply:
        """Adds a question and its answer. After Ctrl-C, the question stays with what was shown."""
        question, self.attached = _question(text, self.attached), []
        return self._answer(model, [*self.turns, question], sampling, show)

    def attach(self, urls: list[str]) -> None:
        """Adds images, as data URLs, to the next question. If they cannot be used, it raises
        UsageError and changes nothing."""
        self._make_prompt([_question("?", [*self.attached, *urls])])
        self.attached += urls

    def retry(self, model: Any, sampling: Sampling, show: Callable[[Delta], object]) -> Reply:
        """Answers the last question again, in the place of whatever followed it."""
        if (last := self.last_question()) is None:
            raise UsageError("There is no question to answer again.")
        return self._answer(model, self.turns[: last + 1], sampling, show)

    def stop(self) -> float | None:
        """Ends the answer at its next token, which keeps the cache, as an exception would not.

        Returns the seconds that a token takes, or 0 if that is not known yet. Returns None and does
        nothing if no token has come, or if the answer is already stopping.
        """
        streamer = self._streamer
        if not streamer or not streamer.token_ids or streamer.is_cancelled:
            return None
        streamer.is_cancelled = True
        return streamer.decode_seconds / max(len(streamer.token_ids) - 1, 1)

    def _with_system(self, turns: list[Message]) -> list[Message]:
        return [{"role": "system", "content": self.system}, *turns] if self.system else list(turns)

    def _prompt(self, turns: list[Message]) -> Prompt:
        """Returns the input for the turns. The oldest make way if the context is full."""
        context = self._template.context

        def prompt_from(start: int) -> Prompt:
            prompt = self._make_prompt(self._with_system(turns[start:]))
            if not prompt.ids:
                raise UsageError("The prompt is empty.")
            if context and len(prompt.ids) >= context:
                raise TooLongError.of(len(prompt.ids), context)
            return prompt

        def fits(start: int) -> bool:
            with suppress(TooLongError):
                return bool(prompt_from(start))
            return False

        self._forgotten = min(self._forgotten, len(turns) - 1)
        try:
            return prompt_from(self._forgotten)
        except TooLongError:
            if not (starts := [each for each in _questions(turns) if each > self._forgotten]):
                raise
        start = starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
        prompt = prompt_from(start)
        _log.warning("The context is full, so the oldest turns are forgotten.")
        self._forgotten = start
        return prompt

    def _answer(
        self, model: Any, turns: list[Message], sampling: Sampling, show: Callable[[Delta], object]
    ) -> Reply:
        prompt, tokenizer = self._prompt(turns), self._template.tokenizer
        context = self._template.context
        settings = GenerationSettings(model, tokenizer, sampling, prompt.end_tokens, context)
        settings.check()
        streamer = self._streamer = _Streamer(ReplyStream(tokenizer, prompt), show)
        try:
            if self.batcher:
                ending = _ask_batch(self.batcher, prompt, settings, streamer)
            else:
                ending = self._generate(model, prompt, settings, streamer)
        except KeyboardInterrupt:
            self.turns = turns + streamer.messages(is_stopped=True)
            raise
        finally:
            self._streamer = None
        if ending.reason == "budget":
            _log.warning(f"\nThe answer was cut short. {ending.error}")
        reason = "cancelled" if streamer.is_cancelled else ending.reason
        whole = streamer.finish(reason == "stop")
        self.turns = turns + streamer.messages(streamer.is_cancelled)
        computed = len(prompt.ids) - ending.cached_tokens
        return Reply(
            text=whole.content,
            reasoning=whole.reasoning,
            token_ids=streamer.token_ids,
            finish_reason="stop" if streamer.stream.has_stopped else reason,
            prompt_tokens=len(prompt.ids),
            cached_tokens=ending.cached_tokens,
            first_token_seconds=streamer.first_token_seconds,
            prefill_tokens_per_second=computed / streamer.first_token_seconds,
            tokens_per_second=streamer.tokens_per_second,
        )

    def _generate(
        self, model: Any, prompt: Prompt, settings: GenerationSettings, streamer: "_Streamer"
    ) -> Ending:
        if prompt.images:
            raise UsageError("Images are read only by a batch, and this conversation has none.")
        ids = prompt.ids
        cached, cache = self._take_cache(model, ids)
        if settings.sampling.seed is not None:
            torch.manual_seed(settings.sampling.seed)
        keywords = settings.keywords(len(ids)) | {"return_dict_in_generate": True}
        keywords["stopping_criteria"] = [streamer.has_stopped]
        # With a stopping criterion, `generate` samples wherever its input lies.
        input_ids = torch.tensor([ids]).to(model.device)
        try:
            with without_gradients(model):
                output = model.generate(
                    input_ids=input_ids,
                    attention_mask=torch.ones_like(input_ids),
                    streamer=streamer,
                    **keywords,
                    **cache,
                )
        except BudgetError as error:
            if not streamer.token_ids:
                raise
            return Ending("budget", len(streamer.token_ids), cached, error)
        self._cache = {name: output[name] for name in output if name in CACHE_NAMES}
        self._cached_ids = ids + streamer.token_ids[:-1]
        reason = _finish_reason(settings, ids, streamer.token_ids)
        return Ending(reason, len(streamer.token_ids), cached)

    def _take_cache(self, model: Any, ids: list[int]) -> tuple[int, dict[str, Any]]:
        """Removes and returns the cache with its length, cut back to what it shares with `ids`."""
        cache, self._cache = self._cache, {}
        shared = shared_length(self._cached_ids, ids[:-1])
        if not cache or not shared or len(ids) > chunkable_length(model):
            return 0, {}
        if surplus := len(self._cached_ids) - shared:
            try:
                next(iter(cache.values())).crop(-surplus)
            except (RuntimeError, ValueError):  # a sliding window has moved past that point
                return 0, {}
        return shared, cache


def _question(text: str, urls: list[str]) -> Message:
    if not text.strip():
        raise UsageError("The prompt is empty.")
    parts = [*map(image_part, urls), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if urls else text}


def _questions(turns: list[Message]) -> list[int]:
    return [index for index, each in enumerate(turns) if each["role"] == "user"]


def _finish_reason(settings: GenerationSettings, prompt: list[int], answer: list[int]) -> str:
    whole = torch.tensor([prompt + answer])
    if answer[-1] in settings.end_tokens or settings.ends_with_stop_string(whole):
        return "stop"
    if len(answer) < settings.room(len(prompt)):
        return "stop" if settings.config.max_time is None else "length"
    return "length" if len(answer) == settings.max_tokens(len(prompt)) else "context"


class _Streamer(TokenClock):
    """Times an answer's tokens, shows what they say, and collects it."""

    def __init__(self, stream: ReplyStream, show: Callable[[Delta], object]) -> None:
        super().__init__()
        self.stream, self._show, self._whole = stream, show, Delta()
        self.is_cancelled = False

    def put(self, tokens: torch.Tensor) -> None:
        known = len(self.token_ids)
        super().put(tokens)
        for token in self.token_ids[known:]:
            self._take(self.stream.add(token))

    def finish(self, is_whole: bool) -> Delta:
        self._take(self.stream.finish(is_whole))
        return self._whole

    def messages(self, is_stopped: bool) -> list[Message]:
        """Returns the answer as a message, or none if it was stopped before its first word."""
        if is_stopped and not self._whole.content.strip():
            return []
        answer = {"role": "assistant", "content": self._whole.content}
        if self._whole.reasoning:  # Some templates keep the reasoning of earlier turns.
            answer["reasoning_content"] = self._whole.reasoning
        return [answer]

    def has_stopped(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        """A stopping criterion for `generate`."""
        return torch.full((1,), self.stream.has_stopped or self.is_cancelled, device=ids.device)

    def _take(self, delta: Delta) -> None:
        self._whole.add(delta)
        self._show(delta)


class _BatchAnswerer:
    """Answers a request of a batch, and passes its tokens to the streamer as `generate` would."""

    ending: Ending

    def __init__(self, settings: GenerationSettings, streamer: _Streamer) -> None:
        self._sampler = Sampler(settings, settings.sampling.seed)
        self._streamer, self._stream = streamer, streamer.stream
        self.temperature = settings.temperature

    def choose(self, ids: list[int], logits: torch.Tensor) -> Token:
        return self._sampler.choose(ids, logits, None)

    def accept(self, token: Token) -> bool:
        self._streamer.put(torch.tensor([token.id]))
        has_stopped = self._stream.has_stopped or self._streamer.is_cancelled
        return not (token.id in self._stream.end_tokens or has_stopped)

    def count_allowed(self, draft: list[int]) -> int:
        return len(draft)

    def end(self, ending: Ending) -> None:
        self.ending = ending


def _ask_batch(
    batcher: Batcher, prompt: Prompt, settings: GenerationSettings, streamer: _Streamer
) -> Ending:
    ids, answerer = prompt.ids, _BatchAnswerer(settings, streamer)
    streamer.put(torch.tensor([ids]))
    request = Request(list(ids), settings.max_tokens(len(ids)), answerer, images=prompt.images)
    batcher.submit(request)
    try:
        with batcher.running():
            while batcher.is_busy:
                batcher.step()
    finally:
        request.is_cancelled = True  # after Ctrl-C, it leaves in the next turn's first step
    if answerer.ending.reason == "error" and answerer.ending.error:
        raise answerer.ending.error
    return answerer.ending


def forgets_its_past(config: Any) -> bool:
    """Whether the cache has a window or a recurrent state, which cannot be cut back."""
    is_plain = all(type(each) is DynamicLayer for each in default_cache_layers(config))
    return not (is_plain or config.is_encoder_decoder)
