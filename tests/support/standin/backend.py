"""A device type for torch whose memory is RAM, and whose kernels are the CPU's.

Its tensors are plain `torch.Tensor`s, as CUDA's are. torch allows one such type in a process, and
cannot remove it. The current `Card` sees every allocation and access.
"""

from functools import cache, partial, partialmethod

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_MAKE_THE_HOST_WAIT = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2")
_TAKE_CPU_INDICES = ("index", "_index_put_impl_", "index_put_", "index_put")
_OTHERS = ("copy_", "convolution", "convolution_backward")
card = None


class MixedDevicesError(RuntimeError):
    pass


@cache
def register():
    """Gives the device, and the libraries, which must stay alive."""
    from support.standin import attention

    _setup_privateuseone_for_python_backend("standin")
    torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    torch.autograd.set_multithreading_enabled(False)
    library = torch.library.Library("aten", "IMPL")
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in {*(name[6:] for name in names if name.startswith("aten::")), *_OTHERS}:
        if torch._C._dispatch_has_kernel_for_dispatch_key(
            f"aten::{name}", "CompositeImplicitAutograd"
        ):
            continue
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        if op.is_view or packet in ("set_", "is_set_to"):
            kernel = partial(op.redispatch, _CPU_KERNEL)
        else:
            kernel = {"copy_": _copy, "resize_": _resize}.get(packet, partial(_compute, op))
        library.impl(name, kernel, "PrivateUse1")
    torch.UntypedStorage.__getitem__ = partialmethod(_part_of, torch.UntypedStorage.__getitem__)
    attention.register(library, _compute)
    return torch.device("standin", 0), library


def as_device_tensor(host, allocation, into=None):
    """A tensor on the device that shares a CPU tensor's memory."""
    ram = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        ram.data_ptr(), register()[0], ram.nbytes()
    )
    storage.ram, storage.allocation = ram, allocation
    allocation.place(ram.data_ptr(), ram.nbytes())
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)


def _part_of(storage, get_item, index):
    """A slice of a storage on the device lies in the same allocation."""
    part = get_item(storage, index)
    if isinstance(index, slice) and hasattr(storage, "ram"):
        assert not index.start, "accesses are counted from the start of a storage"
        part.ram, part.allocation = storage.ram[index], storage.allocation
    return part


def as_host_tensor(tensor):
    ram = tensor.untyped_storage().ram
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    host.set_(ram, tensor.storage_offset(), tensor.shape, tensor.stride())
    return host.conj() if tensor.is_conj() else host


def _allocate(host, into=None):
    return as_device_tensor(host, card.allocate_bytes(host.untyped_storage().nbytes()), into)


def _resize(tensor, size, memory_format=None):
    if tuple(size) == tensor.shape:
        return tensor
    return _allocate(as_host_tensor(tensor).clone().resize_(size), tensor)


def _copy(target, source, non_blocking=False):
    host_target, host_source = (t if t.is_cpu else as_host_tensor(t) for t in (target, source))
    if target.is_cpu or source.is_cpu:
        card.cross(target, source, non_blocking, lambda: host_target.copy_(host_source))
    else:
        card.run_op([source], [target], lambda: host_target.copy_(host_source))
    return target


class _Operands:
    """Takes one call's tensors to RAM, and its results back."""

    def __init__(self, op):
        self._op, self._originals, self.read, self.written = op, {}, [], []

    def to_host(self, value, is_written, may_be_on_cpu=False):
        if isinstance(value, list | tuple):
            return [self.to_host(each, is_written, may_be_on_cpu) for each in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu:
            if (value.ndim or is_written) and not may_be_on_cpu:
                raise MixedDevicesError(f"{self._op} was given tensors on two devices")
            return value
        host = as_host_tensor(value)
        if not value.numel():  # it may be resized
            host = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        self._originals[id(host)] = value, host
        (self.written if is_written else self.read).append(value)
        return host

    def to_device(self, value):
        if isinstance(value, list | tuple):
            return type(value)(map(self.to_device, value))
        if not isinstance(value, torch.Tensor):
            return value
        original, _ = self._originals.get(id(value), (None, None))
        if original is not None and original.shape == value.shape:
            return original
        return _allocate(value, original)


def _compute(op, *args, kernel=None, **kwargs):
    """`kernel` takes the place of the CPU's, for an operator that only CUDA has."""
    name, operands, (names, writes) = op._schema.name[6:], _Operands(op), _signature(op)
    host_args = [
        operands.to_host(value, key in writes, key == "indices" and name in _TAKE_CPU_INDICES)
        for key, value in zip(names, args, strict=False)
    ]
    host_kwargs = {key: operands.to_host(value, key in writes) for key, value in kwargs.items()}
    # A number that torch had wrapped in a tensor arrives bare, and needs another overload.
    is_unwrapped = op._overloadname == "Tensor" and isinstance(args[-1], int | float)
    run = partial(kernel or (op.overloadpacket if is_unwrapped else op), *host_args, **host_kwargs)
    if name.startswith("empty"):
        result = run()
        if result.is_floating_point() or result.dtype is torch.uint8:
            result.untyped_storage().fill_(0xFF)  # so that an element that is never written shows
        return operands.to_device(result)
    result = card.run_op(operands.read, operands.written, run)
    if name in _MAKE_THE_HOST_WAIT:
        card.wait_for_compute()
    return operands.to_device(result)


@cache
def _signature(op):
    arguments = op._schema.arguments
    writes = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
    return [each.name for each in arguments], writes
