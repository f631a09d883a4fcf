"""Writes down each torch operator that runs, as steps on the buffers behind its tensors."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from offload.graph.cache_states import State
from offload.graph.lowering import lower
from offload.graph.steps import Buffer, Map, Step, TorchOp, UnfusableError, Value
from offload.integrations.keywords import tensors_in
from offload.tensor.offloaded import OffloadedTensor

ON_THE_PAST = "it works on the whole context outside transformers' attention interface"

_MARK = "_offload_buffer"
_GROWING = Buffer(0)  # marks tensors that have a column for each token so far
_COPIES = {"_to_copy", "clone", "copy_", "cat", "new_empty"}
_INDICES = (torch.int64, torch.int32)
_UNREPEATABLE = {
    torch.Tag.data_dependent_output: "it decides by a tensor's value",
    torch.Tag.dynamic_output_shape: "its shapes depend on a tensor's value",
    torch.Tag.nondeterministic_seeded: "it draws random numbers",
}


class Tracer(TorchDispatchMode):
    """Appends steps for the operators that run within it, and refuses what cannot be replayed."""

    def __init__(self, device: torch.device, steps: list[Step]) -> None:
        super().__init__()
        self.device, self.steps, self._token = device, steps, object()
        self._constants: dict[int, Buffer] = {}
        self.read_only: set[Buffer] = set()
        self.widened: dict[Value, torch.Tensor] = {}  # constants, by their copies in float32

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import it

    def fresh(self, tensor: torch.Tensor, state: State | None = None) -> Value:
        """Gives the tensor a new buffer, in the arena unless it stands for a state of the cache."""
        storage = tensor.untyped_storage()
        setattr(storage, _MARK, (self._token, Buffer(storage.nbytes(), state=state)))
        return self.value(tensor)

    def growing(self, tensor: torch.Tensor) -> torch.Tensor:
        setattr(tensor.untyped_storage(), _MARK, (self._token, _GROWING))
        return tensor

    def is_growing(self, tensor: Any) -> bool:
        return type(tensor) is torch.Tensor and self._buffer_of(tensor) is _GROWING

    def value(self, tensor: torch.Tensor) -> Value:
        """A tensor that the block neither was given nor made is a constant, read where it lies."""
        if isinstance(tensor, OffloadedTensor):
            raise UnfusableError("it uses a weight other than in a product")
        if tensor.device != self.device:
            raise UnfusableError("it works on two devices")
        if (buffer := self._buffer_of(tensor)) is _GROWING:
            raise UnfusableError(ON_THE_PAST)
        if buffer is None:
            storage = tensor.untyped_storage()
            buffer = self._constants.setdefault(storage._cdata, Buffer(0, storage))
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return Value(buffer, tensor.dtype, *layout)

    def writable(self, target: Any) -> Value:
        """Returns a value that a step is about to change in place, unless it must not."""
        if type(target) is not Value or target.buffer.constant is not None:
            raise UnfusableError("it keeps a state of its own")
        if target.buffer in self.read_only:
            raise UnfusableError("it changes its input")
        self.widened = {k: v for k, v in self.widened.items() if k.buffer is not target.buffer}
        return target

    def contiguous(self, value: Value, dtype: torch.dtype | None = None) -> Value:
        """Returns a contiguous value whose address is the same in every call."""
        if value.is_contiguous and dtype in (None, value.dtype) and not value.buffer.state:
            return value
        return self.copy(Value.new(value.shape, dtype or value.dtype), value)

    def copy(self, target: Value, source: Value) -> Value:
        if 0 not in target.shape:
            self.steps.append(Map((target,), (source,), "copy"))
        return target

    def _buffer_of(self, tensor: torch.Tensor) -> Buffer | None:
        token, buffer = getattr(tensor.untyped_storage(), _MARK, (None, None))
        return buffer if token is self._token else None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), composite):
            with self:
                return func._op_dk(composite, *args, **kwargs)
        if func.is_view or func is torch.ops.aten._unsafe_view.default:
            return func(*args, **kwargs)
        name, tensors = func.overloadpacket.__name__, list(tensors_in((*args, *kwargs.values())))
        if name == "_to_copy" and isinstance(args[0], OffloadedTensor):
            if not isinstance(weight := func(*args, **kwargs), OffloadedTensor):
                raise UnfusableError("it copies a weight")
            return weight
        if "scaled_dot_product" in name:
            raise UnfusableError("its attention is not offload's")
        for tag in func.tags:
            is_gather = name == "index" and all(e.dtype in _INDICES for e in tensors[1:])
            if tag in _UNREPEATABLE and not is_gather:
                raise UnfusableError(_UNREPEATABLE[tag])
        if any(map(self.is_growing, tensors)):
            if name not in _COPIES or (name == "copy_" and not self.is_growing(args[0])):
                raise UnfusableError(ON_THE_PAST)
            return self.growing(func(*args, **kwargs))
        is_from_elsewhere = name == "_to_copy" and args[0].device != self.device
        if name == "arange" or (is_from_elsewhere and not self._buffer_of(args[0])):
            return func(*args, **kwargs)  # a constant
        return self._write_down(func, name, args, kwargs)

    def _write_down(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        own_args = [self._operand(each) for each in args]
        own_kwargs = {key: self._operand(each) for key, each in kwargs.items()}
        if func._schema.is_mutable:
            if not name.endswith("_") or torch.Tag.inplace_view in func.tags:
                raise UnfusableError(f"it calls {name} to change a tensor")
            outs = [self.writable(own_args[0])]
            result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
            outs = [self.fresh(each) for each in tensors_in([result])]
        copies_constant = name == "_to_copy" and own_args[0].buffer.constant is not None
        if copies_constant and outs[0].dtype is torch.float32:
            self.widened[outs[0]] = args[0]
        is_on_gpu = self.device.type != "cpu"
        steps = lower(name.removesuffix("_"), outs, own_args, own_kwargs, is_on_gpu)
        self.steps += [_torch_op(func, outs, own_args, own_kwargs)] if steps is None else steps
        return result

    def _operand(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._operand(each) for each in value]
        if not isinstance(value, torch.Tensor):
            return value
        is_number = not value.ndim and value.is_cpu and not self._buffer_of(value)
        if is_number and (value.device != self.device or value.dtype is torch.float64):
            return value.item()
        return self.value(value)


def _torch_op(func: Any, outs: list[Value], args: Any, kwargs: Any) -> TorchOp:
    leaves, layout = tree_flatten((args, kwargs), is_leaf=lambda each: type(each) is Value)

    def compute(*given: Any) -> Any:
        own_args, own_kwargs = tree_unflatten(given, layout)
        return func(*own_args, **own_kwargs)

    return TorchOp(tuple(outs), tuple(leaves), compute, func.overloadpacket.__name__)
