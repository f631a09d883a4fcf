"""The methods of a model that would move or copy all of its weights, and their replacements."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

from offload.base.errors import UsageError
from offload.base.sizes import MB
from offload.devices.registry import device_types
from offload.engine.parts import Parts
from offload.engine.resizing import resize_table
from offload.engine.saving import save_pretrained
from offload.integrations.generation_setup import adjust_logits_processors
from offload.integrations.model_facts import has_added_adapter, output_head
from offload.integrations.patching import replace_method, surround
from offload.integrations.sampling import follow_llama_cpp, quicken
from offload.integrations.vocabulary import take_over_resizing

_LEAST_GUARDED_BYTES = MB


def replace_methods(
    model: Any, parts: Parts, stored_dtype: torch.dtype | None, fuses: bool
) -> None:
    """Replaces the methods that would move or copy all the weights. `stored_dtype` is the
    checkpoint's, if the model's was chosen only for speed."""
    context = parts.context
    chosen, gpu = getattr(model, "dtype", None), context.gpu_device

    def save(model: Any, *args: Any, **kwargs: Any) -> Any:
        if has_added_adapter(model):  # only the adapter is saved
            return type(model).save_pretrained(model, *args, **kwargs)
        dtype = stored_dtype if model.dtype is chosen else None
        return save_pretrained(model, context, dtype, *args, **kwargs)

    def to(model: Any, *args: Any, **kwargs: Any) -> Any:
        """The device is checked first: torch would fail on one that is absent, less clearly."""
        named = kwargs.get("device", args[0] if args else None)
        if isinstance(named, int):
            _check_device(torch.device(gpu.type if gpu else device_types()[0], named), gpu)
        elif (device := torch._C._nn._parse_to(*args, **kwargs)[0]) is not None:
            _check_device(device, gpu)
        return type(model).to(model, *args, **kwargs)

    def mover(device_type: str) -> Callable[..., Any]:
        return lambda model, device=None: to(model, device_type if device is None else device)

    def apply(model: Any, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Every `.to`, `.half` and `.cpu` ends here, a wrapper's too. Only dtypes change."""
        _check_device(convert(torch.empty(0)).device, gpu)

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(convert(torch.empty(0, dtype=tensor.dtype)).dtype)

        with context.converting():
            return type(model)._apply(model, cast if gpu else convert, *args, **kwargs)

    def adjust(processors: Any, generation_config: Any) -> Any:
        processors = follow_llama_cpp(processors, generation_config)
        return quicken(processors) if fuses else processors

    methods: dict[str, Callable[..., Any]] = {"to": to, "_apply": apply}
    methods |= {name: mover(name) for name in device_types() if hasattr(model, name)}
    if isinstance(model, PreTrainedModel):
        methods["save_pretrained"] = save
        take_over_resizing(model, partial(resize_table, parts))
    if isinstance(model, GenerationMixin):
        adjust_logits_processors(model, adjust)
    for name, method in methods.items():
        replace_method(model, name, method)


def flatten_inputs_of_plain_head(model: Any) -> None:
    """Makes the input of a head that is not offloaded contiguous, since torch would otherwise copy
    a frozen 16-bit weight for each sequence. That is a head that transformers wrote to."""
    head = output_head(model)
    weight = getattr(head, "weight", None)
    if head and type(weight) is torch.nn.Parameter and weight.nbytes >= _LEAST_GUARDED_BYTES:
        surround(head, "forward", _with_contiguous_input)


def _with_contiguous_input(head: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*(each.contiguous() for each in args[:1]), *args[1:], **kwargs)


def _check_device(device: torch.device, gpu: torch.device | None) -> None:
    """A model takes inputs from the CPU and from its GPU, so a move to either needs nothing."""
    is_own_gpu = gpu and device.type == gpu.type and device.index in (None, gpu.index)
    if device.type == "cpu" or is_own_gpu:
        return
    raise UsageError(
        f"An offloaded model cannot move to {device}: that would load all of its weights there. It "
        f"computes on {gpu or 'the CPU'}; leave it there (for a pipeline, device=model.device), or "
        "give `device` to offload.load."
    )
