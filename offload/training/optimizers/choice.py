"""The optimizers of `offload finetune`, by name."""

from dataclasses import dataclass
from typing import Any

from offload.base.errors import UsageError
from offload.training.optimizers.adamw import AdamW, AdamW8bit
from offload.training.optimizers.base import PagedOptimizer
from offload.training.optimizers.low_rank import APOLLO, GaLore, unprojected
from offload.training.optimizers.zeroth_order import ZerothOrder

_NAMES = ("adamw", "adamw8bit", "galore", "apollo", "zo")


@dataclass(frozen=True)
class Choice:
    """A value of `--optimizer`, with the rank of its projections and the norm that it clips at."""

    name: str = "adamw"
    rank: int = 32
    # With 1, zeroth order moves a weight by about the rate, as Adam does.
    max_grad_norm: float | None = 1.0

    def __post_init__(self) -> None:
        if self.name not in _NAMES:
            raise UsageError(f"--optimizer takes {', '.join(_NAMES)}, not {self.name!r}.")

    @property
    def has_gradients(self) -> bool:
        return self.name != "zo"

    @property
    def is_projected(self) -> bool:
        return self.name in ("galore", "apollo")

    def prepare(self) -> None:
        """Imports what it needs, before the process is measured."""
        if self.name == "adamw8bit":
            AdamW8bit([{"params": []}])

    def make(
        self, model: Any, lr: float = 0, weight_decay: float = 0, seed: int = 0
    ) -> PagedOptimizer:
        """Returns the optimizer for the model's trained parameters. Only matrices decay."""
        trained = [each for each in model.parameters() if each.requires_grad]
        whole = unprojected(model) if self.is_projected else set()
        groups: list[dict[str, Any]] = [
            {"params": [each for each in trained if each.ndim > 1 and each not in whole]},
            {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0.0},
        ]
        if tables := [each for each in trained if each.ndim > 1 and each in whole]:
            groups.append({"params": tables, "rank": None})
        options: Any = {"lr": lr, "weight_decay": weight_decay}
        options["max_grad_norm"] = self.max_grad_norm
        match self.name:
            case "zo":
                return ZerothOrder(model, params=groups, seed=seed, **options)
            case "galore":
                return GaLore(groups, rank=self.rank, **options)
            case "apollo":
                return APOLLO(groups, rank=self.rank, seed=seed, **options)
        return (AdamW8bit if self.name == "adamw8bit" else AdamW)(groups, **options)
