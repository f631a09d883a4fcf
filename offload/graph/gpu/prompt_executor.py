"""Runs a token's recording for many tokens of one sequence at once.

Each token has its own copy of every buffer, and its own block in each kernel of small steps. The
matmuls, attention, the recurrences and the experts take all the tokens together.
"""

from typing import Any

import torch
from torch import Tensor

from offload.graph.executor import Cursors, Tokens
from offload.graph.gpu.executor import GpuExecutor, Stretch
from offload.graph.gpu.shared import GpuShared
from offload.graph.several_tokens import require_tokens_apart
from offload.graph.steps import (
    Append,
    Attend,
    ByHead,
    Call,
    Matmul,
    Recording,
    Step,
    UnfusableError,
    Value,
    WeightCall,
)
from offload.kernels.cuda import matvec
from offload.kernels.device_matmul import multiply_into
from offload.layers.attention import OwnAttention
from offload.memory.governor import Governor


def require_replayable(recording: Recording, head: int) -> None:
    """Raises UnfusableError unless a prompt can run so. `head` is that of its schedule."""
    require_tokens_apart(recording)
    if any(type(step) is ByHead for step in recording.steps):
        raise UnfusableError("its latent attention is quicker expanded")
    in_head = recording.steps[head:]
    if any(step.states or type(step) in (Append, Attend) for step in in_head):
        raise UnfusableError("it changes its cache after its last weight")


class PromptExecutor(GpuExecutor):
    """Serves one call, so it captures nothing. The caller has seen that no mask hides a token."""

    def __init__(
        self,
        recording: Recording,
        governor: Governor,
        shared: GpuShared,
        attention: OwnAttention,
        tokens: Tokens,
    ) -> None:
        super().__init__(recording, governor, shared, shared.gpu.allocate, tokens)
        self._attention, self._place = attention, 0
        self._layers: Any = ()
        self._cursors: Cursors = {}
        # Without logits to give, the head's weight is not read.
        self._end = len(recording.steps) if tokens.kept else self._program.schedule.head

    def point_at(self, layers: Any, cursors: Cursors, leaves: list[Any]) -> bool:
        self._layers, self._cursors = layers, cursors
        return super().point_at(layers, cursors, leaves)

    def advance(self, place: int) -> int:
        steps = self.recording.steps
        while (place := super().advance(place)) < self._end:
            step, self._place = steps[place], place
            if type(step) is Attend:
                self._attend(step)
            elif not (type(step) is Matmul and self._has_weights and self._multiply(step)):
                return place
            place += 1
        return len(steps)

    def tensor(self, value: Value) -> Tensor:
        if not value.buffer.is_in_arena:
            return self._outside(value)
        return self._program.by_token(value, self._place)

    def operands(self, step: Call) -> list[Any]:
        """Joins the tokens' values along their first dimension, but for a bias."""
        found = [e and self._program.by_token(e, self._place) for e in step.ins]
        if type(step) is Matmul:
            x, bias = found
            return [x.reshape(1, -1, x.shape[-1]), None if bias is None else bias[0]]
        if type(step) is WeightCall and len(found) == 1 and found[0].ndim == 4:
            # A feed-forward block tells a text's first token by its place in the sequence.
            return [found[0].reshape(1, -1, found[0].shape[-1])]
        return [None if each is None else each.flatten(0, 1) for each in found]

    def release_cache(self) -> None:
        super().release_cache()
        self._layers = ()

    def _make_requests(self) -> None:
        return None

    def _make_every_stretch(self) -> None:
        """Each is made when its turn comes, while the GPU runs those before it."""

    def _captures(self, stretch: Stretch) -> bool:
        return False

    def _is_matvec(self, product: matvec.Product) -> bool:
        return len(product.x) <= matvec.MOST_ROWS

    def _sparse_block(self, step: Step, place: int) -> None:
        """A prompt uses every neuron."""

    def _extend(self, stretch: Stretch) -> int:
        is_attention = type(self.recording.steps[stretch.end]) is Attend
        if stretch.end >= self._end or (is_attention and self.tokens.new > matvec.MOST_ROWS):
            return 0
        return super()._extend(stretch)

    def _attend(self, step: Attend) -> None:
        query, out, sinks = self._program.queries(step, self._place)
        first, place = self._cursors[step.layer]
        end = place + self.tokens.new
        keys, values = (each.states(first, end) for each in self._layers[step.layer].pages)
        scoring = step.scoring._replace(is_causal=True, lead=place - first, window=step.window or 0)
        out.transpose(1, 2).copy_(
            self._attention.attend_causally(query, keys, values, sinks, scoring)
        )

    def _multiply(self, step: Matmul) -> bool:
        """Multiplies by a weight that is whole in VRAM, or returns False."""
        if not (found := self._program.product(step, self._place)):
            return False
        (x, stored, matrix, bias, out), splitter = found[0], self._shared.splitter
        with self._gpu.span("product", stored.nbytes):
            launches = multiply_into(out, x, stored, matrix, splitter.get_scratch)
        if bias is not None:
            out.add_(bias)
        splitter.note_fused(found[1], launches)
        return True

    def _load(self, value: Value, given: Tensor) -> None:
        sizes = zip(given.shape, value.shape, strict=True)
        axis = next(dim for dim, (size, own) in enumerate(sizes) if size != own)
        self._program.by_token(value).copy_(given.unsqueeze(0).transpose(0, axis + 1))

    def _load_length(self, value: Value, length: int) -> None:
        torch.arange(length, length + self.tokens.new, out=self._program.by_token(value))

    def _tapped(self, value: Value) -> Tensor:
        return self._program.by_token(value)[:, 0, 0].clone()[None]

    def _result(self, value: Value) -> Tensor:
        logits = self._program.by_token(value, len(self.recording.steps))
        return logits[:, 0, 0].clone(memory_format=torch.contiguous_format)[None]
