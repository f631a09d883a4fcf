"""Answers the steps of an ordinary `generate` from a tree that was checked ahead of them.

The loop itself is untouched. It gets the target's own logits for the text that it chose, so its
sampling, processors, stops and streamers cannot tell (SpecExec).
"""

import functools
import logging
import math
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from offload.base.errors import BudgetError
from offload.base.notices import say_once
from offload.decoding.speculation.checking import Checker, Run, Step, TreeRefusedError
from offload.decoding.speculation.copying import CopyingDrafter
from offload.decoding.speculation.drafter import Drafter, NetworkDrafter, TreeRequest
from offload.decoding.speculation.head import HeadDrafter
from offload.decoding.speculation.limits import Limits, call_obstacle, step_obstacle
from offload.decoding.speculation.ngrams import NgramDrafter
from offload.decoding.speculation.small_hybrid import HybridDrafter
from offload.decoding.speculation.small_model import ModelDrafter
from offload.decoding.speculation.tree import Node, Odds, is_chain, ranked
from offload.decoding.speculation.unasked import DraftFailedError, UnaskedDrafter
from offload.engine.parts import Parts
from offload.engine.stats import SpeculationStats
from offload.hybrid.planning.pass_seconds import PassSeconds
from offload.hybrid.planning.rounds import PassRecord, RoundSizer
from offload.hybrid.planning.speculation import SIZES
from offload.kv_cache.rollback import can_roll_back
from offload.loading.drafting import DraftModel
from offload.loading.heads.model import DraftHead

_PROOFS = 2  # rounding may spoil one, by changing a router's choice
_DOES_NOT_PAY = "guesses would cost more time than they save"


class Speculator:
    """Decodes with draft tokens. It holds neither the model nor, between answers, its cache."""

    def __init__(
        self,
        model: Any,
        parts: Parts,
        network: NetworkDrafter | None,
        sizer: RoundSizer,
        is_asked_for: bool,
    ) -> None:
        """Without a `network`, the draft tokens come from n-grams of the text."""
        self.network, self._sizer, self._is_asked_for = network, sizer, is_asked_for
        self._drafter = self._own_drafter = self._wrap(network) if network else NgramDrafter()
        self._log_level = logging.WARNING if is_asked_for else logging.INFO
        self._ledger = parts.activation_budget.ledger
        self._experts = parts.mixture.ram if parts.mixture else None
        # Whether activations may be rounded to 8 bits.
        self._rounds = parts.context.isa.rounds and bool(parts.needs.quant_types)
        self._limits, self._odds = Limits.of(model), Odds()
        self._proofs_left: int | None = _PROOFS  # None once trees are known to work
        self._cache: Callable[[], Any] | None = None  # None until the prompt has come
        self._checker: Checker | None = None  # None until the first step
        self._is_on = self._is_answering = False
        self._node: Node | None = None  # the latest token's node
        self._round: tuple[int, float] | None = None  # the tree's accepted tokens, and its seconds
        self._length = self._left = 0  # of the text that the steps have had, and of the answer
        self._cache_length = 0  # as the latest step left it
        self._temperature = 0.0
        self._most = SIZES[-1]
        self._context: int | None = None
        self._vocabulary = math.inf  # It may have been cut since the draft was loaded.
        self._counts = dict.fromkeys(("passes", "tokens", "guesses"), 0)
        self._shape = "none"
        self._reason: str | None = "no token has been decoded yet"

    @property
    def steady_length(self) -> int:
        return SIZES[-1] + 1 if self._is_on else 0

    def stats(self) -> SpeculationStats:
        return SpeculationStats(self._drafter.name, self._shape, self._reason, **self._counts)

    @contextmanager
    def drafting_with(self, fork: NetworkDrafter | None) -> Iterator[None]:
        """Surrounds `answering`, for a text that has its own fork of the network's drafter."""
        try:
            if fork and fork is not self.network:
                self._drafter = self._wrap(fork)
            yield
        finally:
            self._drafter = self._own_drafter

    def _wrap(self, network: NetworkDrafter) -> Drafter:
        return network if self._is_asked_for else UnaskedDrafter(CopyingDrafter(network))

    @contextmanager
    def answering(
        self, model: Any, inputs: Any, setting: Callable[[str], Any], context: int | None = None
    ) -> Iterator[None]:
        """Speculates during one call of `generate`, whose options `setting` looks up. Given a
        `context`, no pass takes the cache beyond so many tokens. After an error or Ctrl-C, the
        cache may lack the last few tokens."""
        if self._is_answering:  # from a callback
            yield
            return
        try:
            self._is_answering = True
            if obstacle := self._limits.obstacle or call_obstacle(model, inputs, setting):
                self._give_up(obstacle)
            else:
                prompt = inputs[0].tolist() if torch.is_tensor(inputs) else []
                self._drafter.begin(prompt)
                self._sizer.begin_answer()
                self._cache, self._most, self._context = None, SIZES[-1], context
                text = model.config.get_text_config(decoder=True)
                self._vocabulary = getattr(text, "vocab_size", None) or math.inf
                most = (setting("max_length") or 2**62) - len(prompt)
                self._left = setting("max_new_tokens") or most
                self._temperature = (setting("temperature") or 1) if setting("do_sample") else 0
                self._is_on = True
            yield
            self._stop(functools.partial(_run_outside_generate, model))
        finally:
            self._is_answering = False
            self._stop()

    def take(self, model: Any, given: dict[str, Any], cache: Any, run: Run) -> Any:
        """Returns the result of a forward call, or None to leave it to the caller."""
        if not self._is_on:
            return None
        if self._cache is None and cache is not None:
            # This is the prompt. The draft's own cache lasts as long as the target's.
            self._cache = weakref.ref(cache, _forgetting(self._drafter))
            return None
        if not self._cache or cache is None or cache is not self._cache():
            if self._checker:  # This is a callback's pass, as for guidance by a second prompt.
                self._checker.make_way()
            return None
        if not self._checker and getattr(given.get("input_ids"), "shape", (1,))[-1] > 1:
            return None  # more of the prompt
        if obstacle := self._obstacle(model, given, cache):
            self._give_up(obstacle, run)
            return None
        checker = self._checker
        assert checker
        try:
            output = self._step(checker, Step(run, given, self._length, model.dtype))
        except BudgetError:
            self._drafter.forget()
            self._give_up("the budget has no room for it at this length", run)
            return None
        except DraftFailedError as error:
            self._drafter.forget()
            self._give_up(str(error), run, logging.WARNING)
            return None
        self._length, self._cache_length = self._length + 1, checker.rollback.length
        return output

    def _obstacle(self, model: Any, given: dict[str, Any], cache: Any) -> str | None:
        """Returns why this step cannot use draft tokens. The first step gets a checker."""
        if not self._checker:
            if not can_roll_back(cache):
                return f"a {type(cache).__name__} cannot give tokens back"
            self._checker = Checker(model, cache, self._ledger)
            self._length = self._checker.rollback.length
        elif self._checker.rollback.length != self._cache_length:
            self._checker = None
            return "something else has changed the cache"
        return step_obstacle(given, self._length)

    def _step(self, checker: Checker, step: Step) -> Any:
        token = int(step.given["input_ids"])
        self._left -= 1
        self._drafter.append(token)
        self._counts["tokens"] += 1
        if self._node:
            self._odds.learn(self._node, token)
            self._node = self._node.children.get(token)
        if self._round and self._node and self._node in checker:
            self._round = self._round[0] + 1, self._round[1]
            return checker.step_to(self._node, step.given)
        if self._round:
            self._sizer.note_round(*self._round)
        self._round = None
        self._counts["passes"] += 1
        return self._run_round(Node(token), checker, step)

    def _run_round(self, root: Node, checker: Checker, step: Step) -> Any:
        start = time.perf_counter()
        checker.settle()
        nodes, why_chain = self._draft(root, checker, step)
        drafted, waited = time.perf_counter(), self._waited()
        if is_checked := len(nodes) > 1 and self._check(nodes, checker, step):
            output = checker.step_to(root, step.given)
            self._counts["guesses"] += len(nodes) - 1
            self._shape, self._reason = ("chain", why_chain) if why_chain else ("tree", None)
        else:
            drafted, nodes = time.perf_counter(), [root]
            output = checker.run_plain(step, root)
            if not self._counts["guesses"]:
                self._shape, self._reason = "none", _DOES_NOT_PAY
        self._drafter.note_pass(checker.nodes or nodes)
        if not output.logits.is_cpu:
            output.logits[0, 0, 0].item()  # sampling would wait for the GPU anyway
        end = time.perf_counter()
        rollback = checker.rollback
        how = (is_chain(nodes), rollback.was_fused, rollback.was_set_up) if is_checked else ()
        record = PassRecord(len(nodes), end - drafted, self._waited() - waited, *how)
        self._sizer.note_pass(record, drafted - start)
        # The first round also has the draft read the prompt.
        is_slow_start = drafted - start > 2 * (end - drafted)
        self._round = 1, end - (drafted if is_slow_start else start)
        return output

    def _draft(self, root: Node, checker: Checker, step: Step) -> tuple[list[Node], str | None]:
        """Returns the nodes for the next pass, and why a tree would be a chain."""
        sizer, unread = self._sizer, len(checker.unread)
        most, why_chain = self._limits.room(step.past, step.given)
        if self._context:  # A tree's proof takes one token more.
            most = min(most, self._context - step.past - 1)
        if self._proofs_left == 0:
            why_chain = "the model does not go by a tree's mask and positions"
        sizer.begin_round(max(1, min(most, self._most - unread)), unread, checker.has_states)
        wants_chain = bool(why_chain) or sizer.prefers_chains
        depth, self._node = min(sizer.most, self._left) - 1, root
        request = TreeRequest(self._odds, sizer, depth, wants_chain, self._temperature)
        self._drafter.grow(root, request)
        if not root.children:
            return [root], None
        chain = ranked(root, True, self._vocabulary)
        tree = [] if why_chain else ranked(root, False, self._vocabulary)
        along, across = ([node.chance for node in each] for each in (chain, tree))
        count, is_line = sizer.choose_shape(along, across, self._left)
        if why_chain and count > 1:
            message = f"Speculation checks one line of guesses, not a tree: {why_chain}."
            say_once(message, self._log_level)
        return (chain if is_line else tree)[:count], why_chain

    def _check(self, nodes: list[Node], checker: Checker, step: Step) -> bool:
        """Returns whether the model took the nodes."""
        try:
            if not self._proofs_left or is_chain(nodes):
                checker.check(nodes, step)
            else:
                checker.check_with_proof(nodes, step, step.dtype.itemsize >= 4 and not self._rounds)
                self._proofs_left = None
        except TreeRefusedError:
            self._proofs_left = (self._proofs_left or 1) - 1
            return False
        except BudgetError:
            self._most = (len(checker.unread) + len(nodes)) // 2
            return False
        return True

    def _waited(self) -> float:
        """Returns the seconds for which all passes so far have waited for experts."""
        return self._experts.stall_seconds if self._experts else 0

    def _give_up(self, reason: str, run: Run | None = None, level: int | None = None) -> None:
        say_once(f"Decoding goes on without the draft: {reason}.", level or self._log_level)
        self._shape, self._reason = "none", reason
        self._stop(run)

    def _stop(self, run: Run | None = None) -> None:
        """With `run`, a cache that someone still holds reads the tokens that it lacks."""
        self._is_on, self._node, self._round = False, None, None
        if not (checker := self._checker):
            return
        checker.close()
        self._checker = None
        if run and checker.unread and self._cache and (cache := self._cache()) is not None:
            checker.catch_up(run, cache)


def _run_outside_generate(model: Any, given: dict[str, Any]) -> Any:
    with torch.inference_mode(given["input_ids"].is_inference()), torch.no_grad():
        return model(**given)


def make_speculator(
    model: Any, parts: Parts, pass_seconds: PassSeconds, draft: DraftModel | None
) -> Speculator:
    """Without a draft model, the draft tokens come from n-grams of the text."""
    drafter: NetworkDrafter | None = None
    if draft and isinstance(draft.model, DraftHead):
        drafter = HeadDrafter(draft, model, parts)
    elif draft:
        kind = ModelDrafter if draft.takes_trees else HybridDrafter
        drafter = kind(draft, model.get_input_embeddings().weight.shape[0])
    is_asked_for = not draft or draft.is_asked_for
    return Speculator(model, parts, drafter, pass_seconds.round_sizer(), is_asked_for)


def _forgetting(drafter: Drafter) -> Callable[[Any], None]:
    return lambda _: drafter.forget()
