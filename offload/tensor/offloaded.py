"""A tensor whose elements are not in memory.

Matmuls go to the kernels, views and casts stay lazy, and any other use reads a copy.
"""

from typing import Any, NamedTuple

import numpy
import torch
from torch.nn.functional import embedding, linear
from torch.utils._pytree import tree_leaves

from offload.devices.interface import CPU
from offload.formats.encodings import QuantType
from offload.hybrid.paged_matmul import Rows, multiply
from offload.kernels.matmul import Matrix
from offload.memory.cyclic import Span
from offload.memory.paging.page import Role
from offload.memory.paging.paged_array import PagedArray
from offload.storage.files import StoredTensor
from offload.tensor.context import TensorContext
from offload.tensor.pickling import is_torch_saving, reduce_lazily
from offload.tensor.storage import Conversion, DirectMatmul, Layout, OffloadedStorage
from offload.tensor.weight import Weight

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
MATMULS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_TRAINED_USES = {linear, embedding, torch.addmm, *MATMULS}
_TRAINED_USES |= {torch.mm, torch.bmm, torch.Tensor.mm, torch.Tensor.bmm}
PLAIN = (torch.Tensor, torch.nn.Parameter)


class Operand(NamedTuple):
    """An offloaded matrix as the kernels take it."""

    weight: Weight
    span: Span
    matrix: Matrix


class OffloadedTensor(torch.Tensor):
    """A view, `view_of`, of an `offloaded_storage`. To torch it is a tensor like any other."""

    offloaded_storage: OffloadedStorage
    view_of: Layout
    _operand: Operand | None

    @staticmethod
    def __new__(
        cls: type["OffloadedTensor"], storage: OffloadedStorage, layout: Layout
    ) -> "OffloadedTensor":
        # A view that is made in inference mode must not be an inference tensor if its base is not.
        with torch.inference_mode(False):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, *layout, dtype=storage.dtype, device=storage.device
            )
        tensor._point_at(storage, layout)
        return tensor

    def __init__(self, storage: OffloadedStorage, layout: Layout) -> None:
        pass

    @classmethod
    def of(cls, context: TensorContext, stored: StoredTensor) -> "OffloadedTensor":
        """Returns an offloaded tensor for one that is stored in a checkpoint."""
        layout = Layout(stored.shape, stored.stride)
        is_quantized = isinstance(stored.encoding, QuantType)
        shape = layout.in_storage_order().shape if is_quantized else layout.shape
        weight = Weight([stored.extent], stored.encoding, shape[-1] if shape else 1)
        return cls(OffloadedStorage(context, weight, weight.dtype), layout)

    def _point_at(self, storage: OffloadedStorage, layout: Layout) -> None:
        self.offloaded_storage, self.view_of, self._operand = storage, layout, None

    def read(self, device: torch.device | None = None) -> torch.Tensor:
        """Returns the values as a plain tensor, which is a copy unless it has been written to."""
        return self.offloaded_storage.read(self.view_of, device or self.offloaded_storage.device)

    def lazy_copy(
        self, dtype: torch.dtype | None = None, device: torch.device | None = None
    ) -> "OffloadedTensor":
        return OffloadedTensor(self.offloaded_storage.lazy_copy(dtype, device), self.view_of)

    @property
    def is_whole(self) -> bool:
        """Whether it has each element of its storage exactly once."""
        layout = self.view_of
        is_dense = not layout.offset and layout.in_storage_order().is_contiguous
        return is_dense and layout.end == self.offloaded_storage.numel

    def paged(self) -> PagedArray:
        """Returns the storage's own pages, which it makes if there are none."""
        storage = self.offloaded_storage
        if storage.pages and not storage.borrows:
            return storage.pages
        sizes, weight = self.view_of.in_storage_order().shape, storage.weight
        if sizes and (self.is_whole or not weight):
            return storage.page(sizes[-1])
        return storage.page(weight.row_length if weight else 1)

    def paged_rows(self) -> tuple[Rows, bool] | None:
        """Returns its rows and whether they are transposed, if it is a matrix of paged rows."""
        pages = self.offloaded_storage.pages
        if not pages or not (found := self.view_of.as_rows(pages.row_length)):
            return None
        return Rows(pages, *found[:2]), found[2]

    def zeros(self, role: Role, dtype: torch.dtype | None = None) -> "OffloadedTensor":
        """Returns a tensor of zeros that is paged as this whole tensor is."""
        return OffloadedTensor(self.offloaded_storage.zeros(role, dtype), self.view_of)

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        """Returns x @ self.T + bias, or None if the kernels do not apply. Autograd sees nothing."""
        storage = self.offloaded_storage
        paged = self.paged_rows() if storage.pages else None
        operand = self.operand()
        direct_matmul = None if operand else self.direct_matmul()
        if not (operand or direct_matmul or paged):
            return None
        outputs, inputs = self.view_of.shape
        if type(x) not in PLAIN or x.dtype is not storage.dtype:
            return None
        if not (x.is_cpu or x.device == storage.context.gpu_device):
            return None
        if x.shape[-1:] != (inputs,) or x.layout is not torch.strided:
            return None
        if bias is not None and not (
            type(bias) in PLAIN
            and bias.device in (x.device, storage.device)
            and bias.dtype is x.dtype
            and bias.shape == (outputs,)
        ):
            return None
        if x.numel() == 0:
            return x.new_empty((*x.shape[:-1], outputs))
        bias = bias if bias is None else bias.to(x.device)
        if operand:
            matmul = storage.context.matmul
            return matmul.run_or_restore(matmul.multiply, x, *operand, bias)
        if direct_matmul:
            out = direct_matmul.multiply(x, *storage.cast_inputs)
        else:
            assert paged
            storage.context.memory.trim_heap_if_due()
            out = storage.context.matmul.run_or_restore(multiply, x, *paged)
        return out if bias is None else out.add_(bias)

    def operand(self) -> Operand | None:
        """Returns it for the kernels, or None unless it is a matrix of whole stored rows."""
        return None if self.offloaded_storage.is_changed else self._operand or self._as_operand()

    def direct_matmul(self) -> DirectMatmul | None:
        """Returns the way to multiply by a converted matrix without making it, if there is one."""
        storage, origin = self.offloaded_storage, self.offloaded_storage.origin
        matmul = origin.direct_matmul if isinstance(origin, Conversion) else None
        if not (matmul and storage.context.is_started) or storage.is_changed:
            return None
        shape, stride, offset = self.view_of
        if shape == matmul.shape and self.view_of.is_contiguous:
            return matmul
        is_transposed = (shape[::-1], stride, offset) == (matmul.shape, (1, matmul.shape[1]), 0)
        return matmul.transposed() if is_transposed else None

    def _as_operand(self) -> Operand | None:
        weight = self.offloaded_storage.weight
        if weight is None or not weight.units or not self.offloaded_storage.context.is_started:
            return None
        if not (found := self.view_of.as_rows(weight.row_length)):
            return None
        (outputs, inputs), (first, rows, transposed) = self.view_of.shape, found
        span = weight.span(first, first + rows)
        if weight.holds_experts and not self.offloaded_storage.context.matmul.is_one_expert(span):
            return None
        self._operand = Operand(weight, span, Matrix(weight.encoding, inputs, outputs, transposed))
        return self._operand

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is linear and not kwargs and type(weight := args[1]) is OffloadedTensor:
                # The hot path: it skips the dispatcher, which would call back three times.
                x, bias = args[0], args[2] if len(args) > 2 else None
                if not needs_dispatcher(args) and (out := weight.linear(x, bias)) is not None:
                    return out
            if func in _TRAINED_USES and torch.is_grad_enabled():
                use = _context_in(args, kwargs).operators.with_gradients[func]
                if (out := use(*args, **kwargs or {})) is not None:
                    return out
            if func == _SET_DATA and isinstance(args[0], OffloadedTensor):
                return args[0]._set_data(args[1])
            if (func is linear or func in MATMULS) and len(args) > 1 and type(args[0]) in PLAIN:
                # torch would copy the weight for each row of a batch that it cannot flatten.
                args = (args[0].contiguous(), *args[1:])
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _context_in(args, kwargs).operators.dispatch(func, args, kwargs or {})

    def _set_data(self, value: torch.Tensor) -> None:
        if not isinstance(value, OffloadedTensor):
            old = self.offloaded_storage
            storage = OffloadedStorage(old.context, None, value.dtype, old.device)
            storage.write(value.detach().contiguous())
            value = OffloadedTensor(storage, Layout.contiguous(value.shape))
            if storage.context.pages_writes and value.is_floating_point():
                value.paged()
        elif value.offloaded_storage.borrows:
            value.paged()
        _SET_DATA(self, value)
        self._point_at(value.offloaded_storage, value.view_of)

    # What follows reaches a tensor's memory without the dispatcher, so each needs an answer.

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"offloaded tensor(shape={self.view_of.shape}, dtype={self.offloaded_storage.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.lazy_copy()
        if copy.offloaded_storage.borrows:
            copy.paged()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.offloaded_storage.pages and is_torch_saving():
            return reduce_lazily(self, lambda: self.read(CPU).contiguous())
        values, context = self.read(CPU), self.offloaded_storage.context
        if context.is_started and self.offloaded_storage.written is None:
            # `torch.save` holds every copy until it has written the last.
            copy, purpose = values.untyped_storage(), "Pickling these weights"
            hint = ", or use save_pretrained, which streams"
            context.memory.claim(copy, object(), CPU, copy.nbytes(), purpose, hint)
        return values.__reduce_ex__(protocol)

    def numpy(self, *, force: bool = False) -> numpy.ndarray[Any, Any]:
        array = self.read(CPU).numpy(force=force)
        # A write to a copy would be lost.
        array.flags.writeable = self.offloaded_storage.written is not None and self.is_cpu
        return array

    def tolist(self) -> Any:
        return self.read(CPU).tolist()

    def data_ptr(self) -> int:
        return self._in_memory().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._in_memory().untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._in_memory().__dlpack__(*args, **kwargs)

    def _in_memory(self) -> torch.Tensor:
        self.offloaded_storage.make_writable()
        return self.read()


def _context_in(args: tuple[Any, ...], kwargs: Any) -> TensorContext:
    """Returns the context of the first offloaded tensor among an operator's arguments."""
    found = next((each for each in args if isinstance(each, OffloadedTensor)), None)
    if found is None:
        found = next(e for e in tree_leaves((args, kwargs)) if isinstance(e, OffloadedTensor))
    return found.offloaded_storage.context


def needs_dispatcher(args: tuple[Any, ...]) -> bool:
    if torch._C._is_any_autocast_enabled():
        return True
    return torch.is_grad_enabled() and any(arg is not None and arg.requires_grad for arg in args)
