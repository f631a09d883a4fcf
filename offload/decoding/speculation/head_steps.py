"""Runs a head over a few tokens, of which only the last one's output is wanted."""

from typing import Any

import torch

from offload.engine.runtime import runtime_of
from offload.hybrid.planning.speculation import DRAFT_PASS_TOKENS, FUSED_CHAIN_TOKENS
from offload.kv_cache.deferral import deferring
from offload.loading.heads.model import DraftHead


class HeadSteps:
    """A head is so small that the Python of an ordinary pass would be a third of its time. So on a
    CPU its fused step is repeated directly, and the earlier tokens get only their keys and values.
    The caller must hold the head's `exclusive_use`, and have claimed the memory."""

    def __init__(self, head: DraftHead) -> None:
        self._head, self._fusers = head, runtime_of(head).runner.fusers

    def run(self, inputs: torch.Tensor, positions: torch.Tensor, cache: Any) -> tuple[Any, bool]:
        """Takes a row and a position for each token. Returns the head's output, and whether the
        time that it took is a guide to the next."""
        count, done = len(inputs), 0
        fuser = self._fusers and self._fusers.of(self._head)
        while fuser and count <= DRAFT_PASS_TOKENS and cache.get_seq_length():
            given = _arguments(inputs[done : done + 1], positions[done : done + 1], cache)
            if not (result := fuser.repeat_step(given, only_caches=done < count - 1)):
                break
            if (done := done + 1) == count:
                return result[0], count == 1
        return self._run_pass(inputs[done:], positions[done:], cache)

    def _run_pass(
        self, inputs: torch.Tensor, positions: torch.Tensor, cache: Any
    ) -> tuple[Any, bool]:
        with deferring(cache, lambda: None) as deferred:
            output = self._head(**_arguments(inputs, positions, cache))
        if deferred.advance:
            deferred.advance(len(inputs))
        if not output.logits.is_cpu:
            output.logits[0, 0, 0].item()  # The choice of tokens would wait for the GPU anyway.
        return output, not deferred.was_set_up


def _arguments(inputs: torch.Tensor, positions: torch.Tensor, cache: Any) -> dict[str, Any]:
    """A few tokens run as one fused chain, which gives the logits of all of them."""
    return {
        "inputs_embeds": inputs[None],
        "position_ids": positions[None],
        "cache": cache,
        "logits_to_keep": len(inputs) if len(inputs) <= FUSED_CHAIN_TOKENS else 1,
    }
