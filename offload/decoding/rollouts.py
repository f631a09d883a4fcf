"""Samples a trainer's rollouts as packed batches, in the place of `generate`'s own loop.

A prompt is read once for all of its rollouts, no pass sees padding, and a rollout that has ended
leaves the batch. transformers still processes the logits and says when to stop, and the tokens are
drawn as it draws them, so a seed gives the text that `generate` gives.
"""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from transformers.generation import GenerationMode

from offload.activations.budget import EFFICIENT_CHUNK, ActivationBudget
from offload.activations.footprint import Call, with_heap_holes
from offload.base.errors import BudgetError, one_line
from offload.decoding.batching.request import Answerer, Request
from offload.decoding.batching.stepping import Part, Stepper
from offload.engine.packed_batch import UnpackableError
from offload.engine.runtime import runtime_of
from offload.integrations.patching import Forward
from offload.integrations.trainers import adapts_by_position
from offload.kv_cache import caches

_KEYWORDS = {"input_ids", "attention_mask", "generation_config"}
_PACKED_TOKENS = 2 * EFFICIENT_CHUNK  # Shorter prompts share a pass of up to so many tokens.


def around_rollouts(model: Any, generate: Forward, args: Any, kwargs: Any) -> Any:
    """Stands around `generate`, whose own loop takes whatever cannot be packed. That includes
    caches that outgrow the budget, which it moves to a lower tier."""
    # An adapter's matmuls page in much of training's code, even before the first step.
    runtime_of(model).runner.training_claims.expect_remains()
    if not (args or kwargs.keys() - _KEYWORDS or adapts_by_position(model)):
        try:
            with _rewinding(model.device):
                return generate(**kwargs, custom_generate=_sample)
        except (BudgetError, UnpackableError) as error:
            logging.getLogger("offload").info(f"The rollouts are not packed: {one_line(error)}")
    return generate(*args, **kwargs)


@contextmanager
def _rewinding(device: torch.device) -> Iterator[None]:
    """After an error, puts back the random generator that tokens on this device are drawn with."""
    owner, at = (torch, ()) if device.type == "cpu" else (torch.get_device_module(device), [device])
    state = owner.get_rng_state(*at)
    try:
        yield
    except Exception:
        owner.set_rng_state(state, *at)
        raise


def _sample(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **given: Any,
) -> torch.Tensor:
    """The loop that `generate` calls once it has prepared its processors and criteria."""
    runtime, config = runtime_of(model), generation_config
    stepper = Stepper(model, runtime, None)
    _require_packable(model, stepper, config)
    mask = given.get("attention_mask")
    rows = input_ids if mask is None else map(torch.masked_select, input_ids, mask.bool())
    batch = _Rollouts(stepper, runtime.parts.activation_budget, [each.tolist() for each in rows])
    is_running = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
    try:
        logits = batch.read_prompts().to(input_ids.device)
        while True:
            scores = logits_processor(input_ids, logits.clone())
            if config.do_sample:
                tokens = torch.multinomial(scores.softmax(-1), num_samples=1)[:, 0]
            else:
                tokens = scores.argmax(-1)
            tokens = tokens.where(is_running, config.pad_token_id)
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
            is_running &= ~stopping_criteria(input_ids, None)
            if not (running := is_running.nonzero()[:, 0].tolist()):
                return input_ids
            logits[running] = batch.step(running, tokens.tolist()).to(logits)
    finally:
        batch.close()


def _require_packable(model: Any, stepper: Stepper, config: Any) -> None:
    if not stepper.can_pack or model.config.is_encoder_decoder:
        raise UnpackableError("this model cannot share a pass")
    if config.max_length > stepper.rope_switch:
        raise UnpackableError("its positions are scaled by the length of the batch")
    is_usual = config.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
    has_own_cache = config.cache_implementation or not config.use_cache
    if config.return_dict_in_generate or config.pad_token_id is None or has_own_cache:
        is_usual = False
    if not is_usual:
        raise UnpackableError("the generation config asks for more than sampled tokens")


class _Rollouts:
    """The sequences of one call of `generate`, each with a cache of its own."""

    def __init__(
        self, stepper: Stepper, budget: ActivationBudget, prompts: list[list[int]]
    ) -> None:
        self._stepper, self._budget = stepper, budget
        # The tokens are chosen for all sequences together, so none has an answerer.
        self._requests = [Request(each, None, cast(Answerer, None)) for each in prompts]

    def read_prompts(self) -> torch.Tensor:
        """Returns the logits that follow each prompt, in float32."""
        budget, requests = self._budget, self._requests
        self._list_caches()
        nbytes = with_heap_holes(budget.footprint.outputs(Call(len(requests), 1), 1, itemsize=4))
        if nbytes > budget.ledger.room_for(self):  # The last pass's claim is in the way.
            budget.hold_only(0, "The KV cache")
        budget.ledger.claim(self, nbytes, "Sampling the rollouts")
        firsts = {tuple(each.ids): each for each in reversed(requests)}
        logits: dict[Request, torch.Tensor] = {}
        for parts in self._packs([*firsts.values()]):
            for part in parts:
                part.request.cache = self._stepper.new_cache(False)
            logits |= zip((each.request for each in parts), self._run(parts), strict=True)
        for request in requests:
            if (first := firsts[tuple(request.ids)]) is not request:
                needed = budget.held_bytes(None) + caches.held_bytes(first.cache)
                budget.hold_only(needed, "The rollouts' KV caches")
                request.cache, request.read = copy.deepcopy(first.cache), first.read
                self._list_caches()
        return torch.stack([logits[firsts[tuple(each.ids)]] for each in requests]).float()

    def step(self, running: list[int], tokens: list[int]) -> torch.Tensor:
        """Gives these sequences their tokens, ends the others, and returns their next logits."""
        for index, request in enumerate(self._requests):
            if index in running:
                request.ids.append(tokens[index])
            else:
                request.drop_cache()
        parts = [Part(self._requests[index], 1) for index in running]
        if len(parts) > 1 and not all(map(self._stepper.may_be_packed, parts)):
            raise UnpackableError("a sequence is too long to share a pass")
        return self._run(parts)

    def close(self) -> None:
        self._requests.clear()
        self._list_caches()
        self._budget.ledger.disclaim(self)

    def _packs(self, requests: list[Request]) -> list[list[Part]]:
        packs: list[list[Part]] = []
        room = 0
        for request in requests:
            part = Part(request, request.unread)
            may_share = self._stepper.may_be_packed(part)
            if not may_share or part.tokens > room:
                packs.append([])
                room = _PACKED_TOKENS if may_share else 0
            packs[-1].append(part)
            room -= part.tokens
        return packs

    def _run(self, parts: list[Part]) -> torch.Tensor:
        self._list_caches()
        done = self._stepper.run(parts)
        for part in parts:
            self._stepper.settle(part, 0)
        return torch.cat([*done.logits])

    def _list_caches(self) -> None:
        self._budget.track_caches([e.cache for e in self._requests if e.cache is not None])
