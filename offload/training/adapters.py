"""PEFT's adapters on an offloaded model: on stacks of experts, loading them, and merging them."""

import functools
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn

from offload.base.errors import CheckpointError, OffloadError, UsageError, first_line
from offload.base.sizes import MIB
from offload.memory.system import trim_heap
from offload.models.handle import Handle
from offload.models.runtime import runtimes_of

_MERGED_BYTES = 4 * MIB
_MERGING_COPIES = 12  # of those, with the page that is read from the checkpoint

Factors = tuple[torch.Tensor, torch.Tensor]  # their product is added to the weight


@dataclass(frozen=True)
class _Adapted:
    """Stands in for a stack, or for one expert's matrix, with its adapters added."""

    base: torch.Tensor
    factors: list[Factors]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base if name in ("shape", "dtype", "device") else self._whole(), name)

    def __getitem__(self, index: Any) -> Any:
        is_number = isinstance(index, int) or getattr(index, "ndim", None) == 0
        if not (is_number and self.base.ndim == 3):
            return self._whole()[index]
        index = int(index)
        return _Adapted(self.base[index], [(a[index], b[index]) for a, b in self.factors])

    def __rmatmul__(self, x: torch.Tensor) -> torch.Tensor:
        if self.base.ndim == 3:
            return torch.stack([part @ self[index] for index, part in enumerate(x.unbind())])
        out = x @ self.base
        for left, right in self.factors:
            out = out + (x.to(left.dtype) @ left @ right).to(out.dtype)
        return out

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, weight, bias = list[Any]((*args, None, None))[:3]
        is_product = isinstance(x, torch.Tensor) and isinstance(weight, cls) and not kwargs
        if is_product and func is nn.functional.linear:
            out = x @ cls(weight.base.t(), [(b.t(), a.t()) for a, b in weight.factors])
            return out if bias is None else out + bias
        is_matmul = getattr(func, "__name__", "") in ("matmul", "__matmul__", "mm", "bmm")
        if is_product and is_matmul and weight.base.ndim in (2, x.ndim):
            return weight.__rmatmul__(x)
        return func(
            *(each._whole() if isinstance(each, cls) else each for each in args), **kwargs or {}
        )

    def _whole(self) -> torch.Tensor:
        return self.base + sum(left @ right for left, right in self.factors).to(self.base.dtype)  # type: ignore[union-attr]


def adapt_experts(model: nn.Module) -> None:
    """PEFT would add an adapter to a whole stack of experts on each call."""
    if (layer := sys.modules.get("peft.tuners.lora.layer")) is None:
        return
    for module in model.modules():
        if isinstance(module, layer.ParamWrapper) and "_activate_lora" not in vars(module):
            vars(module)["_activate_lora"] = MethodType(_activate, module)


@contextmanager
def _activate(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    owner, name = wrapper.get_base_layer(), wrapper.parameter_name
    base = owner._parameters[name]
    if not isinstance(base, Handle):
        with type(wrapper)._activate_lora(wrapper, adapters):
            yield
        return
    factors = [_factors(wrapper, each) for each in adapters if each in wrapper.lora_A]
    try:
        vars(owner)[name] = _Adapted(base, factors) if factors else base
        yield
    finally:
        del vars(owner)[name]


def _factors(wrapper: Any, adapter: str) -> Factors:
    left, right, scaling = wrapper.get_delta_factors(adapter)
    is_stack = wrapper.get_param().ndim == 3
    return (left * scaling, right) if is_stack else (left[0] * scaling, right[0])


@functools.cache
def require_peft() -> Any:
    """With all that its first use imports, so that a budget can count that."""
    try:
        import peft
    except ImportError:
        raise UsageError("Adapters need PEFT: pip install peft.") from None
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
        peft.get_peft_model(nn.Sequential(nn.Linear(1, 1)), peft.LoraConfig(target_modules=["0"]))
    return peft


def check_adapter(source: str) -> None:
    """Before the model is loaded."""
    if os.path.isdir(source) and not os.path.exists(os.path.join(source, "adapter_config.json")):
        raise CheckpointError(f"{source} is no adapter: it has no adapter_config.json.")
    try:
        config = require_peft().PeftConfig.from_pretrained(source)
    except OffloadError:
        raise
    except Exception as error:  # PEFT has no exception of its own
        raise CheckpointError(f"Cannot load the adapter {source}: {first_line(error)}") from error
    if config.is_prompt_learning:
        raise UsageError(f"{source} is a learned prompt. Use it through PEFT's PeftModel.")


def load_adapter(model: Any, source: str) -> Any:
    """Gives PEFT's wrapper. The model itself has the adapter too."""
    peft = require_peft()
    try:
        adapted = peft.PeftModel.from_pretrained(model, source, torch_device="cpu")
        stored = peft.load_peft_weights(source, device="cpu")
    except OffloadError:
        raise
    except Exception as error:  # PEFT has no exception of its own
        raise CheckpointError(f"Cannot load the adapter {source}: {first_line(error)}") from error
    # PEFT skips the tensors for which a model has no place.
    placed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if differing := sorted(name for name in stored.keys() ^ placed.keys() if "lora_" in name):
        raise CheckpointError(
            f"The adapter {source} was made for another model: only one of them has {differing[0]}."
        )
    store, small = (
        runtimes_of(model)[0].store,
        (e for e in placed.values() if type(e) is not Handle),
    )
    store.workspace.ledger.claim(object(), sum(each.nbytes for each in small), "The adapter")
    return adapted


def spilled_by_merging(adapted: Any) -> int:
    """The bytes of changed weights that RAM would not hold."""
    layer, governor = (
        require_peft().tuners.tuners_utils.BaseTunerLayer,
        runtimes_of(adapted)[0].store.governor,
    )
    bases = {each.get_base_layer() for each in adapted.modules() if isinstance(each, layer)}
    changed = sum(4 * each.numel() for base in bases for each in base.parameters(recurse=False))
    return max(0, changed - governor.room_for_pages)


def merge_adapter(adapted: Any) -> Any:
    """As `merge_and_unload`, but plain LoRA is added a few rows at a time."""
    lora = require_peft().tuners.lora.layer
    workspace = runtimes_of(adapted)[0].store.workspace
    workspace.ledger.claim(adapted, _MERGING_COPIES * _MERGED_BYTES, "Merging")
    with torch.no_grad():
        for module in adapted.modules():
            is_matrix = type(module) is lora.Linear and not module.lora_variant
            if not (is_matrix or isinstance(module, lora.ParamWrapper)):
                continue
            for name in module.active_adapters:
                if name not in module.lora_A or module.lora_bias.get(name):
                    continue
                if is_matrix:
                    weight = module.get_base_layer().weight
                    left, right = module.lora_B[name].weight, module.lora_A[name].weight
                    left, right = (right.t(), left.t()) if module.fan_in_fan_out else (left, right)
                    _add_product(weight, left * module.scaling[name], right)
                else:
                    _add_product(module.get_param(), *_factors(module, name))
                module.merged_adapters.append(name)
                trim_heap()
    workspace.ledger.disclaim(adapted)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        return adapted.merge_and_unload()


def _add_product(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if weight.ndim == 3:
        for index in range(len(weight)):
            _add_product(weight[index], left[index], right[index])
    elif weight.stride(0) < weight.stride(1):
        _add_product(weight.t(), right.t(), left.t())
    else:
        step = max(1, _MERGED_BYTES // (4 * weight.shape[1]))
        for start in range(0, len(weight), step):
            weight[start : start + step].add_(left[start : start + step] @ right)
