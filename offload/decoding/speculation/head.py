"""Draft tokens from a head, which goes on from the target's own hidden states."""

import bisect
import copy
import time
from collections.abc import Sequence
from typing import Any

import torch

from offload.activations.footprint import Call
from offload.decoding.speculation.drafter import TreeRequest
from offload.decoding.speculation.head_steps import HeadSteps
from offload.decoding.speculation.proposing import PROMPT_CHUNK, Acceptance, add_children
from offload.decoding.speculation.shortlist import Shortlist
from offload.decoding.speculation.tapped import TappedStates
from offload.decoding.speculation.tree import Node, ranked
from offload.engine.parts import Parts
from offload.engine.runtime import runtime_of
from offload.hybrid.planning.speculation import DRAFT_PASS_TOKENS, PassTimes
from offload.kv_cache import caches
from offload.kv_cache.layers import SlidingLayer
from offload.kv_cache.prefix import shared_length
from offload.kv_cache.saved_index import has_tails
from offload.loading.drafting import DraftModel
from offload.loading.heads.model import DraftHead, Outcome

_FORKED_STATES = 512  # A fork reads only so many of a prompt's last tokens.


class HeadDrafter:
    """Continues the likeliest line, and adds the runners-up as leaves.

    Between rounds its cache holds only tokens of the text, each read with the target's state of the
    token before it. A token without that state is left out, and the rest keep their positions.
    """

    def __init__(self, draft: DraftModel, target: Any, parts: Parts) -> None:
        self.name, self._draft = draft.share.name, draft
        head: DraftHead = draft.model
        self._head = head
        self._runner, stream = runtime_of(head).runner, parts.stream
        self._steps = HeadSteps(head)
        self._embeddings = head.embeddings or target.get_input_embeddings()
        self._states = TappedStates(head.kept_states, head.link.find_taps(target))
        output = target.get_output_embeddings()
        self._shortlist = Shortlist(head, output, lambda: not stream.drive_share)
        self._times = PassTimes(draft.pass_seconds, DRAFT_PASS_TOKENS)
        self._acceptance = Acceptance()
        self._text: list[int] = []
        self.forget()

    def fork(self) -> "HeadDrafter":
        other, like = copy.copy(self), self._head.kept_states[:_FORKED_STATES]
        other._draft = self._draft.fork(other, like.nbytes)
        other._states = self._states.fork(torch.empty_like(like))
        other._acceptance, other._text = copy.copy(self._acceptance), []
        other.forget()
        return other

    def listen(self, rows: slice | None) -> None:
        self._states.rows = rows

    def forget(self) -> None:
        self._cache = caches.new_cache(self._head.config, keeps_windows=True)
        self._positions: list[int] = []  # in the text, of each token in the cache
        self._node: Node | None = None  # the latest token's, while the text follows the tree
        self._states.forget()
        self._draft.release()

    def begin(self, prompt: list[int]) -> None:
        if self._states.is_in_prompt and prompt == self._text:  # A batch reads it in chunks.
            return
        kept = bisect.bisect_left(self._positions, shared_length(self._text, prompt))
        if kept < len(self._positions):
            (layer,) = self._cache.layers
            if not kept or has_tails(layer) or isinstance(layer, SlidingLayer):
                self.forget()
            else:
                caches.keep_tokens(self._cache, kept, ())
                del self._positions[kept:]
        self._text, self._node = list(prompt), None
        self._states.begin()

    def append(self, token: int) -> None:
        if self._node and self._node.children:
            self._acceptance.note(self._node, token)
        self._node = self._node and self._node.children.get(token)
        self._text.append(token)
        self._states.append(token)
        self._shortlist.note(token)

    def note_pass(self, nodes: Sequence[Node]) -> None:
        self._states.note_pass(nodes)

    def grow(self, root: Node, request: TreeRequest) -> None:
        self._acceptance.recover()
        self._node = root
        if not self._pays(root, root, request):
            return
        try:
            with self._runner.exclusive_use():
                if output := self._catch_up():
                    self._continue(root, output, request)
        except BaseException:
            self.forget()  # A step may have been cut short.
            raise

    def _pays(self, root: Node, node: Node, request: TreeRequest) -> bool:
        """Whether a step after this node is likely to gain more than it costs."""
        if node.depth >= request.most_depth:
            return False
        nodes = ranked(root, request.is_chain)
        return self._acceptance.pays(nodes, [node], self._times.seconds[0], request)

    def _catch_up(self) -> Outcome | None:
        """Reads the rest of the text, and returns the last output, or None without any state."""
        first = self._positions[-1] + 1 if self._positions else 1
        runs, output = self._states.take(max(0, len(self._text) - first)), None
        position = len(self._text) - sum(map(len, runs))
        self._shortlist.add(self._text[position:])
        for states in (chunk for run in runs for chunk in run.split(PROMPT_CHUNK)):
            end = position + len(states)
            output = self._run(self._text[position:end], states, position)
            self._positions += range(position, end)
            position = end
            self._drop_past()
        return output

    def _drop_past(self) -> None:
        """A window holds on to older tokens only so that draft tokens can be taken back."""
        (layer,) = self._cache.layers
        if isinstance(layer, SlidingLayer) and layer.held and len(self._positions) >= layer.window:
            layer.drop_past()

    def _continue(self, root: Node, output: Outcome, request: TreeRequest) -> None:
        """Grows the tree from the head's own states, and then takes those steps back."""
        node, (layer,) = root, self._cache.layers
        tails = {}
        if has_tails(layer):  # An indexer's unfinished group is overwritten in place.
            tails = {name: each.clone() for name, each in layer.compression_tails.items()}
        while True:
            logits, token_of = self._shortlist.score(output.logits, output.normed)
            add_children([node], logits[None], request, token_of)
            best = max(node.children.values(), key=lambda each: each.chance)
            if not self._pays(root, best, request):
                break
            node = best
            output = self._run([node.token], output.state[None], len(self._text) - 1 + node.depth)
        if node is root:
            return
        if isinstance(layer, SlidingLayer):
            layer.take_back(node.depth, min(len(self._positions), layer.window - 1))
        else:
            caches.keep_tokens(self._cache, len(self._positions), ())
        if tails:
            layer.compression_tails.update(tails)

    def _run(self, tokens: list[int], states: torch.Tensor, position: int) -> Outcome:
        """Reads the tokens, each with the state before it, and returns the last one's outcome."""
        table, start = self._embeddings, time.perf_counter()
        self._draft.cover(Call(1, len(tokens), self._cache.get_seq_length()))
        known = [token if token < table.weight.shape[0] else 0 for token in tokens]
        embedded = table(torch.tensor(known, device=table.weight.device)).to(states)
        positions = torch.arange(position, position + len(tokens), device=states.device)
        output, is_usual = self._steps.run(torch.cat([embedded, states], 1), positions, self._cache)
        if is_usual:
            self._times.observe(len(tokens), time.perf_counter() - start)
        return self._head.outcome_of(output)
