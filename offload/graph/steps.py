"""What a recording is made of: steps that read and write strided views of fixed buffers."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear

from offload.graph.cache_states import State
from offload.graph.taps import Sink
from offload.kernels.scoring import Rule, Scoring
from offload.kv_cache.layers import Form
from offload.layers.adapters import AdaptedExperts, AdaptedLinear
from offload.storage.files import contiguous_stride, lies_in_order

# As in csrc/kernels/functions.h and csrc/steps/program.h.
FUNCTIONS = (
    *("copy", "add", "sub", "mul", "div", "pow", "maximum", "minimum"),
    *("eq", "ne", "lt", "le", "gt", "ge", "where", "abs", "floor", "sqrt", "rsqrt"),
    *("exp", "log", "cos", "sin", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh"),
    *("softplus", "log1p", "expm1", "sign"),
    *("remainder", "floor_divide", "bitwise_and", "bitwise_or", "bitwise_xor"),
)
KINDS = (
    *("sum", "mean", "amax", "softmax", "topk", "unsorted_topk"),
    *("gather", "scatter", "scatter_add", "dot", "cumsum", "cummax"),
)
MOST_DIMENSIONS = 6  # as in csrc/steps/walk.h


class UnfusableError(Exception):
    """A block cannot be fused. The text says why, as in "it draws random numbers"."""


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory behind some values: a tensor of the model's or the cache's, or else a place in
    the arena."""

    nbytes: int
    constant: torch.UntypedStorage | None = None
    state: State | None = None
    start: int = 0  # its byte offset in the CPU's arena

    @property
    def is_in_arena(self) -> bool:
        return self.constant is None and self.state is None


class Value(NamedTuple):
    """A strided view of a buffer, which stands for a tensor."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0  # in elements, as the strides are

    @classmethod
    def new(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "Value":
        buffer = Buffer(math.prod(shape) * dtype.itemsize)
        return cls(buffer, dtype, shape, contiguous_stride(shape))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Value":
        """Returns a constant, which is read where the tensor lies."""
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(Buffer(0, tensor.untyped_storage()), tensor.dtype, *layout)

    @property
    def is_contiguous(self) -> bool:
        return lies_in_order(self.shape, self.stride)

    def expand(self, shape: tuple[int, ...]) -> "Value":
        if shape == self.shape:
            return self
        own = (0 if size == 1 else step for size, step in zip(self.shape, self.stride, strict=True))
        return self._replace(shape=shape, stride=(0,) * (len(shape) - len(self.shape)) + (*own,))

    def view(self, *shape: int) -> "Value":
        """Reshapes a contiguous value."""
        return self._replace(shape=shape, stride=contiguous_stride(shape))

    def permute(self, *order: int) -> "Value":
        shape, stride = (tuple(each[dim] for dim in order) for each in (self.shape, self.stride))
        return self._replace(shape=shape, stride=stride)

    def with_last(self, dim: int) -> "Value":
        dim %= len(self.shape)
        return self.permute(*(each for each in range(len(self.shape)) if each != dim), dim)

    def narrow(self, dim: int, start: int, length: int) -> "Value":
        dim %= len(self.shape)
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self._replace(shape=shape, offset=self.offset + start * self.stride[dim])

    def unsqueeze(self, dim: int) -> "Value":
        dim %= len(self.shape) + 1
        shape, stride = ((*each[:dim], 1, *each[dim:]) for each in (self.shape, self.stride))
        return self._replace(shape=shape, stride=stride)

    def within(self, storage: torch.UntypedStorage, start: int) -> torch.Tensor:
        """Returns it as a tensor with a version counter of its own, for a buffer at this byte."""
        offset = start // self.dtype.itemsize + self.offset
        with torch.inference_mode(False):
            tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
            return tensor.set_(storage, offset, self.shape, self.stride)

    def parts(self) -> tuple["Value", ...]:
        """Returns the real and the imaginary part of a complex64 value."""
        stride = tuple(2 * step for step in self.stride)
        real = self._replace(dtype=torch.float32, stride=stride, offset=2 * self.offset)
        return real, real._replace(offset=real.offset + 1)


@dataclass(eq=False, slots=True)
class Step:
    """One operation of a recording."""

    outs: tuple[Value, ...]
    ins: tuple[Any, ...]  # values; or numbers, or None, where the kind of step allows them

    @property
    def states(self) -> list[State]:
        """The states of the cache that it reads or writes."""
        values = (each for each in (*self.ins, *self.outs) if type(each) is Value)
        return [each.buffer.state for each in values if each.buffer.state]


@dataclass(eq=False, slots=True)
class Map(Step):
    """Applies one of `FUNCTIONS` to each element. The values have one shape."""

    function: str


@dataclass(eq=False, slots=True)
class Along(Step):
    """Applies one of `KINDS` along the last dimension. `gather` reads a source and then indices,
    and the scatters the reverse."""

    kind: str


@dataclass(eq=False, slots=True)
class Call(Step):
    """A step that the host runs in torch, unless the executor has something quicker."""

    compute: Callable[..., Any]


@dataclass(eq=False, slots=True)
class TorchOp(Call):
    """A torch operator that no other step stands for."""

    name: str


@dataclass(eq=False, slots=True)
class WeightCall(Call):
    """A step that needs a weight, and so is never run in a dry run."""


@dataclass(eq=False, slots=True)
class Matmul(WeightCall):
    """Multiplies a contiguous x by a weight, and adds a bias unless that is None."""

    weight: torch.Tensor

    @classmethod
    def of(cls, out: Value, x: Value, weight: torch.Tensor, bias: Value | None) -> "Matmul":
        def compute(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            return linear(x, weight if weight.dtype is x.dtype else weight.to(x.dtype), bias)

        return cls((out,), (x, bias), compute, weight)


@dataclass(eq=False, slots=True)
class AddLora(WeightCall):
    """Reads a matmul's input and its result, and gives that result with each token's adapter added.
    All three are contiguous. Each pass says anew which adapters its tokens have."""

    adapted: AdaptedLinear


@dataclass(eq=False, slots=True)
class LookUp(WeightCall):
    """Gives the rows of a table at these contiguous indices."""

    weight: torch.Tensor


@dataclass(eq=False, slots=True)
class Experts(WeightCall):
    """Runs a layer of experts on x, the chosen experts and their routing weights. Any further
    inputs only serve to predict later layers' experts."""

    module: Any
    adapted: AdaptedExperts | None = None  # what PEFT's wrappers add to the module
    needs_host: bool = False  # whether they add something that only their own code can


@dataclass(eq=False, slots=True)
class Collect(Step):
    """Ends the latest `Experts` on a GPU, whose inputs and result it keeps alive. The steps between
    the two run while the CPU has its share."""


@dataclass(eq=False, slots=True)
class ByHead(Call):
    """Half of latent attention's projection, on [heads, batch, size]. Of each head's rows in
    `weight`, it takes `rows`."""

    weight: torch.Tensor
    rows: slice
    is_transposed: bool  # whether the rows are its inputs


@dataclass(eq=False, slots=True)
class Append(Step):
    """Writes the new token's keys, or its values, to a layer of the cache."""

    layer: int
    is_values: bool


@dataclass(eq=False, slots=True)
class Attend(Step):
    """Reads a contiguous query, sinks or None, and what an indexer has selected or None. Latent
    attention takes the layer's keys for its values too, and its values as the rest of its keys."""

    layer: int
    scoring: Scoring
    mask: int | None  # the index of the argument that is its mask
    window: int | None
    is_latent: bool


@dataclass(eq=False, slots=True)
class ExtendGroup(Step):
    """Adds the new token's states to an indexer's unfinished group, which is its second input and
    output, and gives a copy of that group."""

    layer: int


@dataclass(eq=False, slots=True)
class SelectKeys(Step):
    """Stores the key of the new token's group. Then it gives the tokens that the query selects,
    with the heads' weights or None."""

    layer: int
    form: Form  # of the key
    rule: Rule
    padding: int | None  # the index of the argument that is its mask


@dataclass(eq=False, slots=True)
class Recur(Step):
    """An operation of csrc/kernels/recurrent.h. Its last input is its state or None, and a state is
    its second output too. In a packed recording, a third has room for a copy of the state."""

    kind: int
    settings: tuple[float, ...]


@dataclass(eq=False)
class Recording:
    """A block's steps. Arguments are numbered as `arguments.split` finds them."""

    device: torch.device
    steps: list[Step] = field(default_factory=list)
    weight_calls: list[Step] = field(default_factory=list)  # in the order of the block's own code
    inputs: dict[int, Value] = field(default_factory=dict)
    cache: int | None = None  # the index of the argument that is the cache
    forms: dict[int, tuple[Form, ...]] = field(default_factory=dict)  # by layer appended to
    lengths: dict[int, Value] = field(default_factory=dict)  # by layer whose length is used
    settings: dict[int, Any] = field(default_factory=dict)  # by layer with states: `settings_of`
    result: Hashable = None
    outputs: list[Value | int] = field(default_factory=list)  # a number is an argument, handed back
    taps: list[tuple[Sink, Value]] = field(default_factory=list)
    kept: list[Value] = field(default_factory=list)  # more values that outlast a call
    tokens: int = 1  # of each sequence, or of all of them if it is packed
    is_packed: bool = False  # whether each call says which of its tokens go with which cache
    arena_bytes: int = 0

    @cached_property
    def states(self) -> list[State]:
        """The states of the cache that its steps use, once those are laid out."""
        return list(dict.fromkeys(each for step in self.steps for each in step.states))

    @property
    def lasting(self) -> list[Value | int]:
        """All that is read after the last step."""
        return [*self.outputs, *(value for _, value in self.taps), *self.kept]
