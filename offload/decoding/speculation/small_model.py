"""Draft tokens from a small model, which always continues the likeliest line not yet tried."""

import copy
import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache

from offload.activations.context import context_limit, position_limit
from offload.activations.footprint import Call
from offload.base.errors import OffloadError
from offload.base.notices import say_once
from offload.decoding.speculation.drafter import TreeRequest
from offload.decoding.speculation.proposing import PROMPT_CHUNK, Acceptance, add_children
from offload.decoding.speculation.tree import Node, as_mask, key_range_of, ranked
from offload.devices.registry import is_out_of_memory
from offload.engine.runtime import runtime_of
from offload.hybrid.planning.speculation import DRAFT_PASS_TOKENS, PassTimes
from offload.kv_cache import caches
from offload.kv_cache.prefix import shared_length
from offload.loading.drafting import DraftModel

_MOST_STEPS = 2  # fused ones catch up on so few tokens sooner than one pass does


class ModelDrafter:
    """Its cache holds the text, and then every node that it has continued. A mask hides the other
    lines, so one node at a time is an ordinary fused step."""

    def __init__(self, draft: DraftModel, vocabulary: int) -> None:
        """`vocabulary` is the target's, whose table may be padded to another size."""
        self.name, self._draft, self._model = draft.share.name, draft, draft.model
        self._runner = runtime_of(draft.model).runner
        self._widest = DRAFT_PASS_TOKENS
        self._own_vocabulary = self._model.get_input_embeddings().weight.shape[0]
        self._vocabulary = min(vocabulary, self._own_vocabulary)
        self._positions = position_limit(self._model) or context_limit(self._model.config) or 2**62
        self._times = PassTimes(draft.pass_seconds, DRAFT_PASS_TOKENS)
        self._acceptance = Acceptance()
        self.forget()

    def fork(self) -> "ModelDrafter":
        other = copy.copy(self)
        other._set_up_fork(self._draft.fork(other))
        other.forget()
        return other

    def _set_up_fork(self, draft: DraftModel) -> None:
        self._draft, self._acceptance = draft, copy.copy(self._acceptance)

    def listen(self, rows: slice | None) -> None:
        pass

    def forget(self) -> None:
        # Without a config no layer slides, and so any token can be taken back.
        self._cache = DynamicCache()
        self._text: list[int] = []
        self._read = 0  # how many tokens of the text are in the cache
        self._places: dict[Node, int] = {}  # where the cache has the nodes that follow
        self._draft.release()

    def begin(self, prompt: list[int]) -> None:
        self._settle()
        self._read, self._text = shared_length(self._text[: self._read], prompt), list(prompt)
        caches.keep_tokens(self._cache, self._read, ())

    def append(self, token: int) -> None:
        self._text.append(token)

    def note_pass(self, nodes: Sequence[Node]) -> None:
        pass

    def grow(self, root: Node, request: TreeRequest) -> None:
        self._settle()
        self._acceptance.recover()
        most_depth = min(request.most_depth, self._positions - len(self._text))
        if len(self._text) > self._positions:
            say_once(f"Decoding goes on without the draft, past its {self._positions} positions.")
        if most_depth < 1 or not self._choose([root], most_depth, request):
            return
        chosen: list[Node] = []
        try:
            with self._runner.exclusive_use():
                add_children([root], self._catch_up(), request)
                self._begin_tree(root)
                while chosen := self._choose(ranked(root, request.is_chain), most_depth, request):
                    add_children(chosen, self._continue(chosen), request)
        except BaseException as error:
            self._start_over()
            is_its_own = isinstance(error, Exception) and not isinstance(error, OffloadError)
            if len(chosen) < 2 or not is_its_own or is_out_of_memory(error):
                raise
            self._widest = 1  # it takes no tree's mask

    def _choose(self, nodes: list[Node], most_depth: int, request: TreeRequest) -> list[Node]:
        """Returns the nodes to continue in the next pass, or none if that would not pay."""
        sizer, times = request.sizer, self._times
        untried = [e for e in nodes[: sizer.most] if e.depth < most_depth and not e.children]
        options = [
            (untried[:size], seconds)
            for size, seconds in zip(times.sizes, times.seconds, strict=True)
            if size <= min(len(untried), self._widest)
        ]
        options.sort(key=lambda option: -sum(each.chance for each in option[0]) / option[1])
        for chosen, seconds in options[:1]:
            if self._acceptance.pays(nodes, chosen, seconds, request):
                return chosen
        return []

    def _settle(self) -> None:
        """Drops the last tree from the cache, except for the line that the text took."""
        node, kept = next(iter(self._places), None), []
        for token in self._text[self._read :]:
            if node is None or not node.children:
                break
            self._acceptance.note(node, token)
            if (node := node.children.get(token)) and node in self._places:
                kept.append(self._places[node])
        if self._places:
            try:
                self._read, self._places = self._read + self._keep(kept), {}
            except BaseException:
                self._start_over()
                raise

    def _begin_tree(self, root: Node) -> None:
        """Follows the reading of the root."""
        self._places = {root: self._read - 1}

    def _keep(self, places: list[int]) -> int:
        """Drops the tree but for the nodes at these places. Returns how many of them are left."""
        caches.keep_tokens(self._cache, self._read, places)
        return len(places)

    def _start_over(self) -> None:
        """Drops a cache whose layers may differ in length."""
        text = self._text
        self.forget()
        self._text = text

    def _catch_up(self) -> torch.Tensor:
        """Reads the rest of the text, and returns the logits after it."""
        if self._read == len(self._text):
            self._read -= 1
            caches.keep_tokens(self._cache, self._read, ())
        size = 1 if len(self._text) - self._read <= _MOST_STEPS else PROMPT_CHUNK
        while True:
            tokens = self._text[self._read : self._read + size]
            end = self._read + len(tokens)
            sees = torch.ones((1, end), dtype=torch.bool, device="cpu")
            logits = self._run(tokens, list(range(self._read, end)), sees)
            self._read = end
            if end == len(self._text):
                return logits

    def _continue(self, nodes: list[Node]) -> torch.Tensor:
        first = self._read - 1
        for node in nodes:
            self._places[node] = first + len(self._places)
        sees = key_range_of(nodes, self._places, first + len(self._places))
        return self._run([e.token for e in nodes], [first + e.depth for e in nodes], sees)

    def _run(self, tokens: list[int], positions: list[int], sees: torch.Tensor) -> torch.Tensor:
        """Returns logits for each row of the mask `sees`. One row stands for a whole text."""
        model, device, start = self._model, self._model.device, time.perf_counter()
        rows, past = len(sees), sees.shape[1] - len(tokens)
        self._draft.cover(Call(1, len(tokens), past, rows))
        known = [token if token < self._own_vocabulary else 0 for token in tokens]
        given: dict[str, Any] = {
            "input_ids": torch.tensor([known], device=device),
            "attention_mask": sees.to(device) if rows == 1 else as_mask(sees, model.dtype, device),
            "position_ids": torch.tensor([positions], device=device),
            "logits_to_keep": rows,
            "use_cache": True,
            "return_dict": True,
            self._runner.cache_name: self._cache,
        }
        logits = model(**self._runner.accepted(given)).logits[0, -rows:, : self._vocabulary].cpu()
        if rows == len(tokens):
            self._times.observe(rows, time.perf_counter() - start)
        return logits
