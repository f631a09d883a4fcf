"""Finds feed-forward blocks by what they do: one or two matmuls, a gate, and one more matmul."""

import hashlib
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from offload.base.errors import UsageError
from offload.devices.interface import CPU
from offload.graph.dry_run import DryRun
from offload.kernels.gate import Gate, recognise
from offload.layers.decoding_modules import decoding_modules
from offload.layers.expert_modules import find_expert_modules
from offload.storage.checkpoint import Checkpoint
from offload.tensor.offloaded import OffloadedTensor

_SAMPLES_OF_A_KIND, _SAMPLED_BYTES = 4, 4096
_SLICE_ELEMENTS = 2**19


class BlockSize(NamedTuple):
    """A block's inputs (`hidden`), its neurons (`width`) and its activation."""

    hidden: int
    width: int
    gate: Gate


class Rows(NamedTuple):
    """A row for each neuron in a child's weight, starting at its output `first`."""

    child: str
    first: int


class FeedForward(NamedTuple):
    """A feed-forward block: its module's path, and which child has which matrix."""

    path: str
    size: BlockSize
    inputs: tuple[Rows, ...]  # the gate's, and up's
    down: str

    @property
    def children(self) -> list[str]:
        return [*dict.fromkeys(each.child for each in self.inputs), self.down]

    @property
    def down_path(self) -> str:
        return f"{self.path}.{self.down}"

    def matrices(self, module: Any) -> list[Any]:
        """Returns the gate, any up matrix and the last one, each with a row for each output."""
        inputs = [self._own(by_output(getattr(module, name)), first) for name, first in self.inputs]
        return [*inputs, by_output(getattr(module, self.down))]

    def biases(self, module: Any) -> list[torch.Tensor | None]:
        """Returns the biases of those matrices."""
        found = [(getattr(module, name).bias, first) for name, first in self.inputs]
        inputs = [None if bias is None else self._own(bias.data, first) for bias, first in found]
        last = getattr(module, self.down).bias
        return [*inputs, None if last is None else last.data]

    def values_in(self, results: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """Returns the values of the gate and of any up matrix, as [tokens, width], from the results
        of the children that compute them."""
        flat = ((results[name].flatten(0, -2), first) for name, first in self.inputs)
        return [values[:, first : first + self.size.width] for values, first in flat]

    def _own(self, tensor: torch.Tensor, first: int) -> torch.Tensor:
        return tensor[first : first + self.size.width]


def by_output(linear: Any) -> Any:
    return linear.weight.t() if isinstance(linear, Conv1D) else linear.weight


def read_rows(matrix: Any) -> Iterator[torch.Tensor]:
    """Yields the rows of an offloaded matrix that is stored by row, a few at a time."""
    for rows in matrix.split(max(1, _SLICE_ELEMENTS // matrix.shape[1])):
        yield rows.read(CPU)


def find_feed_forwards(model: Any, name: str) -> list[FeedForward]:
    """Returns the blocks that run for every token. The model is in float32, and needs no data."""
    if find_expert_modules(model)[0]:
        raise UsageError(
            f"{name} is a mixture of experts, whose router skips neurons already, so it takes no "
            "neuron profile. To keep its most used experts, use expert_profile= (--expert-profile)."
        )
    decoding, found = decoding_modules(model), []
    for path, module in model.named_modules():
        if module in decoding and (block := _recognise(path, module)):
            children = [getattr(module, child) for child in block.children]
            if not all(child.weight.offloaded_storage.weight for child in children):
                raise UsageError(
                    f"{name} takes no neuron profile, since the weights of {path} are stored in "
                    "parts, or in another order than the model's."
                )
            found.append(block)
    if not found:
        raise UsageError(
            f"{name} has no feed-forward block that a neuron profile can divide: a module of its "
            "own, with ReLU, SiLU or the tanh form of GELU between its products."
        )
    return found


def fingerprint_of(checkpoint: Checkpoint, blocks: Sequence[FeedForward]) -> str:
    """Hashes the blocks' kinds and some bytes of each kind of tensor. It stays the same when the
    checkpoint is moved or resharded, and changes when an adapter is merged."""
    kinds = [(*each.size[:2], each.size.gate.has_up, each.size.gate.relu_power) for each in blocks]
    digest, alike = hashlib.sha256(repr(kinds).encode()), defaultdict[str, list[str]](list)
    for name in sorted(checkpoint.tensors):
        alike[re.sub(r"\d+", "", name)].append(name)
    for names in alike.values():
        for name in names[:: -(-len(names) // _SAMPLES_OF_A_KIND)]:
            file, offset, length = checkpoint.tensors[name].extent
            digest.update(file.read(offset, min(length, _SAMPLED_BYTES)))
    return digest.hexdigest()


def _recognise(path: str, module: nn.Module) -> FeedForward | None:
    linears = {n: e for n, e in module.named_children() if type(e) in (nn.Linear, Conv1D)}
    own = {id(each) for linear in linears.values() for each in linear.parameters()}
    if len(linears) not in (2, 3) or own != set(map(id, module.parameters())):
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    if not all(isinstance(each.weight, OffloadedTensor) for each in linears.values()):
        return None
    shapes = {name: by_output(each).shape for name, each in linears.items()}
    numbers = [e for part in module.modules() for e in vars(part).values() if type(e) is float]
    for down, (hidden, width) in shapes.items():
        others = {name: shape for name, shape in shapes.items() if name != down}
        if any(shape[1] != hidden or shape[0] % width for shape in others.values()):
            continue
        rows = [Rows(name, first) for name in others for first in range(0, shapes[name][0], width)]
        for inputs in dict.fromkeys((tuple(rows), tuple(rows[::-1]))) if len(rows) <= 2 else ():
            trial = _Trial(module, linears, inputs, down, hidden)
            if gate := trial.find_gate(width, numbers):
                return FeedForward(path, BlockSize(hidden, width, gate), inputs, down)
    return None


class _Trial(DryRun):
    """Gives the first matmuls made-up results, and notes what the last one is asked."""

    def __init__(
        self, module: Any, linears: dict[str, Any], inputs: Sequence[Rows], down: str, hidden: int
    ) -> None:
        super().__init__(module, seed=0)
        self._module, self._inputs, self._down, self._hidden = module, inputs, down, hidden
        self._linears = {
            id(each.weight.offloaded_storage): (n, each) for n, each in linears.items()
        }

    def find_gate(self, width: int, numbers: list[float]) -> Gate | None:
        try:
            gate = recognise(self._between, width, len(self._inputs) == 2, numbers)
        except Exception:  # any other module can fail in any way
            return None
        return None if gate is None or gate.interleaved else gate

    def _between(self, values: torch.Tensor) -> torch.Tensor:
        self._values = dict(zip(self._inputs, values.chunk(len(self._inputs), -1), strict=True))
        self._x = self.noise((len(values), self._hidden), values.dtype, values.device)
        self._out = self.noise((len(values), self._hidden), values.dtype, values.device)
        self._asked: list[torch.Tensor] = []
        with self, torch.no_grad():
            out = self._module(self._x.clone()[None])
        if not torch.equal(out, self._out[None]) or len(self._asked) != 1:
            raise ValueError("it does more after its last matmul")
        return self._asked[0].reshape(len(values), -1)

    def multiply(self, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
        name, linear = self._linears[id(weight.offloaded_storage)]
        if bias is not linear.bias or weight.shape != by_output(linear).shape:
            raise ValueError("it uses a child in its own way")
        if name == self._down:
            self._asked.append(x.clone())
            return self._out.clone().view(*x.shape[:-1], -1)
        if not torch.equal(x.reshape(self._x.shape), self._x):
            raise ValueError("it changes its input")
        parts = [self._values[rows] for rows in sorted(self._values) if rows.child == name]
        return torch.cat(parts, dim=1).view(*x.shape[:-1], -1)

    def look_up(self, *_: Any) -> torch.Tensor:
        raise ValueError("it has a table")

    def run_experts(self, module: Any, args: tuple[Any, ...], hints: tuple[Any, ...]) -> Any:
        raise ValueError("it has experts")
