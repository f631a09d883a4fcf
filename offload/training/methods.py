"""What a run trains, all of a model's weights or adapters, and what it learns from."""

from dataclasses import dataclass, field
from typing import Any

from offload.base.errors import UsageError
from offload.loading.adapter_files import AdapterFiles
from offload.training.lora.new import LoraShape, add_adapters, set_dropout
from offload.training.lora.stored import add_adapters_like

# Each value of --method, with the weights that it trains and whether it learns from preferences.
_METHODS = {
    "full": ("full", False),
    "lora": ("lora", False),
    "qlora": ("qlora", False),
    "dpo": ("full", True),
    "dpo-lora": ("lora", True),
    "dpo-qlora": ("qlora", True),
}


@dataclass(frozen=True)
class Method:
    """A value of `--method`, with the settings of its adapters."""

    name: str = "full"  # the weights that are trained: full, lora or qlora
    rank: int = 16
    shape: LoraShape = field(default_factory=LoraShape)
    dropout: float | None = None  # by default none, or that of the stored adapter
    stored: AdapterFiles | None = None  # an adapter to train further, in place of new ones
    is_dpo: bool = False

    @classmethod
    def named(cls, value: str, **settings: Any) -> "Method":
        if value not in _METHODS:
            raise UsageError(f"--method takes {', '.join(_METHODS)}, not {value!r}.")
        name, is_dpo = _METHODS[value]
        return cls(name, is_dpo=is_dpo, **settings)

    def __str__(self) -> str:
        return next(value for value, each in _METHODS.items() if each == (self.name, self.is_dpo))

    @property
    def learning_rate(self) -> float:
        """The default rate. Adapters take ten times that of whole weights."""
        if self.is_dpo:
            return 1e-6 if self.name == "full" else 1e-5
        return 2e-5 if self.name == "full" else 2e-4

    @property
    def sequences(self) -> int:
        """How many sequences an example has. One of DPO has a chosen and a rejected answer."""
        return 2 if self.is_dpo else 1


def apply_method(model: Any, method: Method, trainable: frozenset[str]) -> Any:
    """Returns the model, or PEFT's wrapper with its adapters. A stored adapter gives only its
    shapes here, which is all that a plan needs."""
    if method.name == "full":
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in trainable)
        return model
    if method.stored:
        adapted = add_adapters_like(model, method.stored)
    else:
        adapted = add_adapters(model, method.rank, method.shape)
    if method.dropout is not None:
        set_dropout(adapted, method.dropout)
    return adapted
