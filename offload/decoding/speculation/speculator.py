"""Answers the steps of an ordinary `generate` from a tree that was checked ahead of them.

The loop itself is untouched. It gets the target's own logits for the text that it chose, so its
sampling, processors, stops and streamers cannot tell (SpecExec).
"""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from offload.base.errors import BudgetError
from offload.base.notices import say_once
from offload.decoding.speculation import checking
from offload.decoding.speculation.drafter import Drafter, TreeRequest
from offload.decoding.speculation.limits import Limits, call_obstacle, step_obstacle
from offload.decoding.speculation.ngrams import NgramDrafter
from offload.decoding.speculation.small_model import ModelDrafter
from offload.decoding.speculation.tree import Node, Odds, is_chain, ranked
from offload.engine.parts import Parts
from offload.engine.stats import SpeculationStats
from offload.hybrid.planning.speculation import SIZES, PassTimes, Sizer
from offload.loading.drafting import DraftModel

_PROOFS = 2  # rounding may spoil one, by changing a router's choice
_DOES_NOT_PAY = "guesses would cost more time than they save"


class Speculator:
    """Decodes with draft tokens. It holds neither the model nor, between answers, its cache."""

    def __init__(
        self, model: Any, drafter: Drafter, pass_seconds: Callable[[int], float], rounds: bool
    ) -> None:
        """`rounds` says that activations may be rounded to 8 bits."""
        self._drafter, self._rounds = drafter, rounds
        self._limits, self._odds = Limits.of(model), Odds()
        self._sizer = Sizer(PassTimes(pass_seconds))
        self._proofs_left: int | None = _PROOFS  # None once trees are known to work
        self._cache: Callable[[], Any] = lambda: None
        self._is_on = self._is_answering = False
        self._node: Node | None = None  # the latest token's node
        self._checked: checking.CheckedTree | None = None
        self._round: tuple[int, float] | None = None  # the tree's accepted tokens, and its seconds
        self._length = self._left = 0  # of the cache after the latest step, and of the answer
        self._temperature = 0.0
        self._most = SIZES[-1]
        self._counts = dict.fromkeys(("passes", "tokens", "guesses"), 0)
        self._shape = "none"
        self._reason: str | None = "no token has been decoded yet"

    @property
    def steady_length(self) -> int:
        return SIZES[-1] + 1 if self._is_on else 0

    def stats(self) -> SpeculationStats:
        return SpeculationStats(self._drafter.name, self._shape, self._reason, **self._counts)

    @contextmanager
    def answering(self, model: Any, inputs: Any, setting: Callable[[str], Any]) -> Iterator[None]:
        """Speculates during one call of `generate`, whose options `setting` looks up."""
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
                self._cache, self._length, self._most = lambda: None, -1, SIZES[-1]
                most = (setting("max_length") or 2**62) - len(prompt)
                self._left = setting("max_new_tokens") or most
                self._temperature = (setting("temperature") or 1) if setting("do_sample") else 0
                self._is_on = True
            yield
        finally:
            self._is_answering = False
            self._stop()

    def take(self, model: Any, given: dict[str, Any], cache: Any, run: checking.Run) -> Any:
        """Returns the result of a forward call, or None to leave it to the caller."""
        if not self._is_on or cache is None:
            return None
        if self._length < 0:  # the prompt; the draft's own cache lasts as long as this one
            self._cache = weakref.ref(cache, _forgetting(self._drafter))
            self._length = 0
            return None
        if cache is not self._cache():  # as for guidance by a second prompt
            return None
        if not self._length and getattr(given.get("input_ids"), "shape", (1,))[-1] > 1:
            return None  # more of the prompt
        past = cache.get_seq_length()
        obstacle = step_obstacle(given, cache)
        if obstacle or (self._length and self._length != past):
            self._give_up(obstacle or "something else has changed the cache")
            return None
        token = int(given["input_ids"])
        self._length, self._left = past + 1, self._left - 1
        self._drafter.append(token)
        self._counts["tokens"] += 1
        if self._node:
            self._odds.learn(self._node, token)
            self._node = self._node.children.get(token)
        if self._checked and self._round and self._node and self._node in self._checked:
            self._round = self._round[0] + 1, self._round[1]
            return self._checked.step_to(self._node)
        if self._round:
            self._sizer.note_round(*self._round)
        self._checked = self._round = None
        self._counts["passes"] += 1
        try:
            return self._run_round(Node(token), checking.Step(run, given, cache, model.dtype))
        except BudgetError:
            self._give_up("the budget has no room for it at this length")
            self._drafter.forget()
            return None

    def _run_round(self, root: Node, step: checking.Step) -> Any:
        start, sizer, past = time.perf_counter(), self._sizer, self._length - 1
        most, why_chain = self._limits.room(past, step.given)
        if self._proofs_left == 0:
            why_chain = "the model does not go by a tree's mask and positions"
        sizer.most, self._node = max(1, min(most, self._most)), root
        depth = min(sizer.most, self._left) - 1
        request = TreeRequest(self._odds, sizer, depth, bool(why_chain), self._temperature)
        self._drafter.grow(root, request)
        nodes = ranked(root, request.is_chain)
        nodes = nodes[: sizer.choose([node.chance for node in nodes])]
        drafted = time.perf_counter()
        self._checked = self._check(nodes, step) if len(nodes) > 1 else None
        if self._checked:
            output = self._checked.step_to(root)
            self._counts["guesses"] += len(nodes) - 1
            self._shape, self._reason = ("chain", why_chain) if why_chain else ("tree", None)
            if why_chain:
                say_once(f"Speculation checks one line of guesses, not a tree: {why_chain}.")
        else:
            drafted, nodes = time.perf_counter(), [root]
            output = step.run(step.given)
            if not self._counts["guesses"]:
                self._shape, self._reason = "none", _DOES_NOT_PAY
        if not output.logits.is_cpu:
            output.logits[0, 0, 0].item()  # sampling would wait for the GPU anyway
        end = time.perf_counter()
        sizer.times.observe(len(nodes), end - drafted)
        # The first round also has the draft read the prompt.
        is_slow_start = drafted - start > 2 * (end - drafted)
        self._round = 1, end - (drafted if is_slow_start else start)
        return output

    def _check(self, nodes: list[Node], step: checking.Step) -> checking.CheckedTree | None:
        try:
            if not self._proofs_left or is_chain(nodes):
                return checking.check(nodes, step)
            is_exact = step.dtype.itemsize >= 4 and not self._rounds
            checked = checking.check_with_proof(nodes, step, is_exact)
            self._proofs_left = None
            return checked
        except checking.TreeRefusedError:
            self._proofs_left = (self._proofs_left or 1) - 1
        except BudgetError:
            self._most = len(nodes) // 2
        return None

    def _give_up(self, reason: str) -> None:
        say_once(f"Decoding goes on without the draft: {reason}.")
        self._shape, self._reason = "none", reason
        self._stop()

    def _stop(self) -> None:
        self._is_on = False
        self._node = self._checked = self._round = None


def make_speculator(
    model: Any, parts: Parts, pass_seconds: Callable[[int], float], draft: DraftModel | None
) -> Speculator:
    """Without a draft model, the draft tokens come from n-grams of the text."""
    drafter: Drafter = NgramDrafter()
    if draft:
        drafter = ModelDrafter(draft, model.get_input_embeddings().weight.shape[0])
    rounds = parts.context.isa.rounds and bool(parts.needs.quant_types)
    return Speculator(model, drafter, pass_seconds, rounds)


def _forgetting(drafter: Drafter) -> Callable[[Any], None]:
    return lambda _: drafter.forget()
