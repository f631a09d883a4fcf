"""What speculation costs on a model with random weights. Its acceptance is simulated.

The text is made up, as llama-bench makes it, and the drafter knows it. Each draft token is right
with a set chance. The passes, the rollback and the sizing are real. So is the cost of drafting with
a head, which runs as usual and has one logit raised. Without one, a draft token takes no time.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch

import offload
from benchmarks.common.targets import show_spread
from offload.benchmarking.worker import generate
from offload.decoding.speculation import proposing
from offload.decoding.speculation.drafter import TreeRequest
from offload.decoding.speculation.tree import Node
from offload.hybrid.planning.speculation import FUSED_CHAIN_TOKENS
from offload.kv_cache.caches import new_cache
from offload.kv_cache.rollback import Rollback

PROMPT_TOKENS, NEW_TOKENS = 32, 128
TIMED_PASSES = 15
_ORDINARY_TOKENS = range(1000, 30000)


class Script:
    """A drafter, and the logits processor that makes the answer follow its text."""

    name = "scripted"

    def __init__(self, acceptance: float, claimed: float) -> None:
        """`claimed` is the chance that the drafter gives each of its tokens. With 0, a head's own
        logits are left as they are."""
        self._acceptance, self._claimed, self._rng = acceptance, claimed, random.Random(0)
        self.text: list[int] = []
        self._length = 0

    def rewrite(self) -> None:
        length = PROMPT_TOKENS + NEW_TOKENS + FUSED_CHAIN_TOKENS
        self.text = self._rng.choices(_ORDINARY_TOKENS, k=length)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[0, self.text[ids.shape[1]]] = torch.inf
        self._length = ids.shape[1] + 1
        return scores

    def begin(self, prompt: list[int]) -> None:
        pass

    def append(self, token: int) -> None:
        pass

    def grow(self, root: Node, request: TreeRequest) -> None:
        node = root
        while node.depth < min(request.most_depth, FUSED_CHAIN_TOKENS - 1):
            node = request.odds.add_child(node, self._token_after(node), None, self._claimed)

    def add_children(
        self,
        nodes: Sequence[Node],
        logits: torch.Tensor,
        request: TreeRequest,
        token_of: Callable[[int], int] = int,
    ) -> None:
        """Comes between a head's logits and its draft tokens."""
        if self._claimed:
            logits, heat = logits.clone(), proposing.GREEDY_TEMPERATURE
            odds = math.log(self._claimed / (1 - self._claimed))
            for node, row in zip(nodes, logits, strict=True):
                row[self._token_after(node)] = heat * ((row / heat).logsumexp(0) + odds)
        proposing.add_children(nodes, logits, request, token_of)

    def _token_after(self, node: Node) -> int:
        is_wrong = self._rng.random() >= self._acceptance
        return self.text[self._length + node.depth] + is_wrong

    def note_pass(self, nodes: Sequence[Node]) -> None:
        pass

    def forget(self) -> None:
        pass


def measure_decoding(path: str, head: str | None, script: Script, repeats: int) -> float:
    """Returns the speed of decoding with the draft against plain. The two go first in turn."""
    with mock.patch("offload.decoding.speculation.speculator.NgramDrafter", return_value=script):
        drafted = offload.load(path, gpu=0, draft=head or "ngram")
    models, ratios = {"plain": offload.load(path, gpu=0, draft="none"), "drafted": drafted}, []
    with mock.patch("offload.decoding.speculation.head.add_children", script.add_children):
        for turn in range(repeats):
            script.rewrite()
            prompt, rates = script.text[:PROMPT_TOKENS], {}
            for name in [*models][:: (-1) ** turn]:
                clock = generate(models[name], prompt, NEW_TOKENS, logits_processor=[script])
                rates[name] = clock.tokens_per_second or 0
            ratios.append(rates["drafted"] / rates["plain"])
            shown = ", ".join(f"{name} {rates[name]:.3g}" for name in models)
            print(f"{shown} tokens/s ({ratios[-1]:.2f}x)", flush=True)
    print(f"    {offload.stats(drafted).speculation}")
    return show_spread(ratios)


def measure_passes(path: str) -> float:
    """Returns the time of a pass of 3 tokens against that of one."""
    sizes = 1, 2, 3, 4, FUSED_CHAIN_TOKENS
    seconds = _pass_seconds(offload.load(path, gpu=0, draft="none"), sizes)
    for size, own in zip(sizes, seconds, strict=True):
        print(f"A pass of {size}: {own * 1e3:.1f} ms ({own / seconds[0]:.2f}x)")
    return seconds[2] / seconds[0]


@torch.no_grad()
def _pass_seconds(model: Any, sizes: Sequence[int]) -> list[float]:
    """Returns each size's median. A chain's time includes its rollback, to all but one token."""
    cache = new_cache(model.config)
    rollback = Rollback(cache, None)

    def run(count: int) -> None:
        ids = torch.randint(_ORDINARY_TOKENS.start, _ORDINARY_TOKENS.stop, (1, count))
        positions = torch.arange(count)[None] + rollback.length
        model(ids, position_ids=positions, logits_to_keep=count, cache=cache)

    def timed(count: int) -> float:
        start = time.perf_counter()
        if count == 1:
            run(count)
        else:
            with rollback.tentative(count, may_fuse=True):
                run(count)
            for place in range(count - 1):
                rollback.accept(place)
            rollback.settle()
        return time.perf_counter() - start

    run(PROMPT_TOKENS)
    turns = [[*map(timed, sizes)] for _ in range(TIMED_PASSES)]
    return [*map(statistics.median, zip(*turns, strict=True))]
