"""PEFT's adapters on an offloaded model: loading them, and running them on stacks of experts."""

import functools
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn

from offload.base.errors import CheckpointError, OffloadError, UsageError, one_line
from offload.chat.end_tokens import declared_end_tokens
from offload.chat.template import ChatTemplate
from offload.engine.runtime import runtime_of
from offload.loading.adapter_files import AdapterFiles, with_end_tokens
from offload.tensor.offloaded import OffloadedTensor
from offload.training.added_tokens import require_rows_for_tokens, resize_for_adapter

Factors = tuple[torch.Tensor, torch.Tensor]  # their product is added to the weight

# These act only through PEFT's wrapper, which prepares each call for them. The first are settings
# of LoRA, and the others are types of adapter.
_WRAPPED_SETTINGS = {
    "alora_invocation_tokens": "an activated LoRA",
    "arrow_config": "an Arrow router",
}
_WRAPPED_TYPES = ("XLORA", "POLY", "SHADOW")
_TASKS_WITH_A_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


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
        is_by_weight = isinstance(x, torch.Tensor) and isinstance(weight, cls) and not kwargs
        if is_by_weight and func is nn.functional.linear:
            out = x @ cls(weight.base.t(), [(b.t(), a.t()) for a, b in weight.factors])
            return out if bias is None else out + bias
        is_matmul = getattr(func, "__name__", "") in ("matmul", "__matmul__", "mm", "bmm")
        if is_by_weight and is_matmul and weight.base.ndim in (2, x.ndim):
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
    if not isinstance(base, OffloadedTensor):
        with type(wrapper)._activate_lora(wrapper, adapters):
            yield
        return
    factors = [lora_factors(wrapper, each) for each in adapters if each in wrapper.lora_A]
    try:
        vars(owner)[name] = _Adapted(base, factors) if factors else base
        yield
    finally:
        del vars(owner)[name]


def lora_factors(wrapper: Any, adapter: str) -> Factors:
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


def read_adapter_config(adapter: AdapterFiles) -> Any:
    """Refuses an adapter that cannot be used, which is best done before its model is loaded."""
    with _explained(adapter):
        config = require_peft().PeftConfig.from_pretrained(str(adapter.download()))
    if kind := _kind_that_needs_the_wrapper(config):
        raise UsageError(f"{adapter.name} is {kind}. Use it through PEFT's PeftModel.")
    return config


def _kind_that_needs_the_wrapper(config: Any) -> str | None:
    if config.is_prompt_learning:
        return "a learned prompt"
    for name, kind in _WRAPPED_SETTINGS.items():
        if getattr(config, name, None):
            return f"{kind} ({name})"
    return next(
        (f"of the type {each}" for each in _WRAPPED_TYPES if config.peft_type == each), None
    )


def load_adapter(model: Any, adapter: AdapterFiles) -> Any:
    """Gives PEFT's wrapper. The model itself has the adapter too, and its end tokens."""
    peft, source, folder = require_peft(), adapter.name, str(adapter.download())
    config = read_adapter_config(adapter)
    if config.task_type in _TASKS_WITH_A_HEAD and model.can_generate():
        raise CheckpointError(
            f"The adapter {source} has the task_type {peft.TaskType(config.task_type).value}, and "
            f"{type(model).__name__} has no head for that. Load it in Python, with model_class=."
        )
    with _explained(adapter):
        stored = {
            name: tensor.shape
            for name, tensor in peft.load_peft_weights(folder, device="cpu").items()
        }
        resize_for_adapter(model, source, config, stored)
        require_rows_for_tokens(model, adapter)
        with warnings.catch_warnings():
            # These are warnings about merging, which offload does itself.
            warnings.filterwarnings("ignore", ".*`tie_word_embeddings=True`")
            adapted = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
    placed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    # PEFT skips the tensors for which a model has no place. An adapter may also hold some of the
    # model's own, such as its embeddings.
    own = {name.replace(".default", "") for name in adapted.state_dict()}
    if differing := sorted((stored.keys() - placed.keys() - own) | (placed.keys() - stored.keys())):
        raise CheckpointError(
            f"The adapter {source} was made for another model: only one of them has {differing[0]}."
        )
    parts, small = (
        runtime_of(model).parts,
        (e for e in placed.values() if type(e) is not OffloadedTensor),
    )
    parts.activation_budget.ledger.claim(
        object(), sum(each.nbytes for each in small), "The adapter"
    )
    if adapter.own_tokenizer is not None and model.can_generate():
        _end_where_turns_end(model, adapter.own_tokenizer)
    return adapted


def _end_where_turns_end(model: Any, tokenizer: Any) -> None:
    declared = declared_end_tokens(model.generation_config, model.config, tokenizer)
    ends = ChatTemplate(tokenizer, declared).usual_end_tokens
    model.generation_config = with_end_tokens(model.generation_config, ends)


@contextmanager
def _explained(adapter: AdapterFiles) -> Iterator[None]:
    try:
        yield
    except OffloadError:
        raise
    except Exception as error:  # PEFT has no exception of its own
        raise CheckpointError(
            f"Cannot load the adapter {adapter.name}: {one_line(error)}"
        ) from error
