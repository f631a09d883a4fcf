"""Asks the model one question, and shows its answer as it comes and its figures afterwards."""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

from offload.base.sizes import format_size
from offload.cli.output import dimmed, emit, emit_json, note, peak_memory, printable, spelled_out

if TYPE_CHECKING:
    from offload.chat.messages import Delta
    from offload.chat.sampling import Sampling
    from offload.decoding.conversation import Conversation, Reply
    from offload.engine.stats import Stats
    from offload.hybrid.planning.plan import Plan

_ENDINGS = {"length": " (the most allowed; see --max-tokens)", "context": " (the context is full)"}


@dataclass
class Responder:
    """A loaded model, with the conversation that it answers in."""

    model: Any
    conversation: "Conversation"
    sampling: "Sampling"
    plan: "Plan"
    as_json: bool
    verbose: bool
    is_watched: bool  # Whether a person reads the answers, even through a pipe such as `tee`.

    def answer(self, text: str) -> "Reply":
        return self._showing(partial(self.conversation.ask, self.model, text, self.sampling))

    def retry(self, sampling: "Sampling") -> "Reply":
        return self._showing(partial(self.conversation.retry, self.model, sampling))

    def _showing(self, answer: Callable[[Callable[["Delta"], None]], "Reply"]) -> "Reply":
        from offload import api
        from offload.machine.system import peak_process_bytes

        before = api.stats(self.model)
        reply = answer((lambda _: None) if self.as_json else _Display(self.is_watched))
        after, peak = api.stats(self.model), peak_process_bytes()
        if self.as_json:
            figures = {"peak_rss_bytes": peak, "stats": asdict(after), "plan": asdict(self.plan)}
            emit_json(asdict(reply) | figures)
            return reply
        emit("")
        lines = [_summary(reply, after.bytes_read - before.bytes_read, peak, after)]
        if after.experts and before.experts:
            lines.append(f"Experts: {after.experts - before.experts}.")
        if after.speculation and before.speculation:
            lines.append(f"Draft: {after.speculation - before.speculation}.")
        if after.neurons:
            lines.append(f"Neurons: {after.neurons}.")
        if self.verbose and after.fusion:
            lines.append(str(after.fusion))
        note(dimmed("\n".join(lines)) if self.is_watched else "\n".join(lines))
        return reply


class _Display:
    """Reasoning goes to stderr, dimmed in a terminal, so that a pipe gets the answer alone."""

    def __init__(self, is_watched: bool) -> None:
        self._is_watched, self._is_reasoning = is_watched, False

    def __call__(self, text: "Delta") -> None:
        if text.reasoning:
            note(dimmed(self._printable(text.reasoning, sys.stderr)), end="")
            self._is_reasoning = True
        if text.content:
            if self._is_reasoning:
                note("\n")
            self._is_reasoning = False
            emit(self._printable(text.content, sys.stdout), end="")

    def _printable(self, text: str, stream: TextIO) -> str:
        return spelled_out(text) if self._is_watched else printable(text, stream)


def _summary(reply: "Reply", bytes_read: int, peak: int, stats: "Stats") -> str:
    rate, count = reply.tokens_per_second, len(reply.token_ids)
    seconds = reply.first_token_seconds + ((count - 1) / rate if rate else 0)
    cached = f" ({reply.cached_tokens} cached)" if reply.cached_tokens else ""
    parts = [
        f"Prompt: {reply.prompt_tokens} tokens{cached} in {reply.first_token_seconds:.2f} s.",
        f"Answer: {count} tokens"
        + (f" at {rate:.3g} tokens/s" if rate else "")
        + f"{_ENDINGS.get(reply.finish_reason, '')}.",
        f"Drive: {format_size(bytes_read / seconds)}/s." if bytes_read else "",
        peak_memory(peak, stats),
        f"VRAM: up to {format_size(stats.gpu_peak_bytes)}." if stats.gpu_peak_bytes else "",
    ]
    return " ".join(filter(None, parts))
