"""The flags of `offload finetune`. `plan --train` takes those that change its answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from offload.base.errors import UsageError
from offload.cli.flags import name_of, training

if TYPE_CHECKING:
    from offload.training.methods import Method
    from offload.training.optimizers.choice import Choice
    from offload.training.steps.schedule import RateCurve

# Each is a heading of --help.
_lora: Callable[..., Any] = partial(Option, rich_help_panel="LoRA")
_rates: Callable[..., Any] = partial(Option, rich_help_panel="Learning rate")

_RANK = 16
_SHAPING = ("lora_rank", "lora_alpha", "lora_targets", "lora_expert_rank")


@dataclass(frozen=True)
class StepFlags:
    """The flags that say what is trained, and how large a step is."""

    method: Annotated[
        str | None,
        training(
            metavar="NAME",
            help="full (the default), lora or qlora; on preferences dpo, dpo-lora or dpo-qlora.",
        ),
    ] = None
    optimizer: Annotated[
        str,
        training(
            metavar="NAME",
            help="adamw; with less state adamw8bit, galore or apollo; with none, zo.",
        ),
    ] = "adamw"
    optimizer_rank: Annotated[int, training(min=1, max=4096, help="For galore and apollo.")] = 32
    steps: Annotated[int | None, training(min=1, max=2**31, help="Updates of the weights.")] = None
    batch_size: Annotated[int, training(min=1, help="Examples in a pass; for DPO, pairs.")] = 4
    accumulate: Annotated[int, training(min=1, help="Passes in a step.")] = 1
    seq_len: Annotated[int, training(min=2, help="The most tokens of an example.")] = 512
    adapter: Annotated[
        str | None,
        _lora(metavar="DIR", help="A LoRA adapter's folder or Hub id, to train a copy further."),
    ] = None
    lora_rank: Annotated[int | None, _lora(min=1, max=4096, help=f"By default, {_RANK}.")] = None
    lora_expert_rank: Annotated[
        int | None, _lora(min=1, max=4096, help="Of each routed expert. By default, --lora-rank.")
    ] = None
    lora_targets: Annotated[
        list[str] | None,
        _lora(
            metavar="NAMES",
            help="Such as q_proj,v_proj, or the groups all (the default), attention, mlp, experts "
            "and no-experts.",
        ),
    ] = None

    @property
    def targets(self) -> tuple[str, ...]:
        listed = ",".join(self.lora_targets or ["all"]).replace(",", " ").split()
        if not listed:
            raise UsageError("--lora-targets takes names or groups, such as q_proj,v_proj.")
        return tuple(sorted(set(listed)))


@dataclass(frozen=True)
class ControlFlags:
    """The flags that change what a run learns, but not the memory that it needs."""

    lora_alpha: Annotated[
        float | None, _lora(help="Adapters are scaled by alpha / rank. By default, twice the rank.")
    ] = None
    lora_dropout: Annotated[
        float | None, _lora(help="Of the adapters' inputs, except in stacks of experts.")
    ] = None
    beta: Annotated[
        float | None,
        training(help="For DPO. A higher one stays nearer the reference. By default, 0.1."),
    ] = None
    lr: Annotated[
        float | None,
        _rates(help="The highest. By default 2e-5, or 2e-4 for adapters; for DPO 1e-6 or 1e-5."),
    ] = None
    lr_scheduler: Annotated[
        str, _rates(metavar="NAME", help="After the warm-up: cosine, linear or constant.")
    ] = "cosine"
    warmup_steps: Annotated[int | None, _rates(min=0, help="By default, 5% of the steps.")] = None
    warmup_ratio: Annotated[float | None, _rates(help="Instead of --warmup-steps.")] = None
    min_lr_ratio: Annotated[float, _rates(help="The last rate, as a part of --lr.")] = 0.1
    max_grad_norm: Annotated[float, training(help="Clips the gradient. 0 does not.")] = 1.0
    weight_decay: Annotated[float, training(help="Of matrices.")] = 0.0

    def __post_init__(self) -> None:
        """typer's own ranges let NaN through."""
        for name in ("lora_alpha", "beta", "lr"):
            self._require(name, "a number above zero", lambda value: 0 < value < math.inf)
        for name in ("max_grad_norm", "weight_decay"):
            self._require(name, "zero or more", lambda value: 0 <= value < math.inf)
        for name in ("warmup_ratio", "min_lr_ratio"):
            self._require(name, "from 0 to 1", lambda value: 0 <= value <= 1)
        self._require("lora_dropout", "at least 0 and under 1", lambda value: 0 <= value < 1)
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise UsageError("Give either --warmup-steps or --warmup-ratio, not both.")

    def changed(self) -> dict[str, Any]:
        """Returns the values that are not the default, by their flags."""
        values = {each: getattr(self, each.name) for each in fields(self)}
        return {name_of(each.name): e for each, e in values.items() if e != each.default}

    def curve(self) -> "RateCurve":
        from offload.training.steps.schedule import RateCurve

        return RateCurve(self.lr_scheduler, self.warmup_steps, self.warmup_ratio, self.min_lr_ratio)

    def _require(self, name: str, wanted: str, is_valid: Callable[[float], bool]) -> None:
        if (value := getattr(self, name)) is not None and not is_valid(value):
            raise UsageError(f"{name_of(name)} must be {wanted}, not {value}.")


@dataclass(frozen=True)
class RunFlags:
    """The flags that set a run's order, evaluation, checkpoints and logs."""

    epochs: Annotated[float | None, training(help="Instead of --steps. By default, 1.")] = None
    seed: Annotated[int, training(min=0, max=2**31 - 1, help="For the order and dropout.")] = 0
    eval_data: Annotated[
        str | None, training(metavar="FILE", help="By default, 5% of --data is held out.")
    ] = None
    save_every: Annotated[int, training(min=1, help="Steps between checkpoints.")] = 100
    keep_checkpoints: Annotated[int, training(min=1, help="The latest this many stay.")] = 2
    resume: Annotated[
        bool, training("--resume", help="Go on from the latest checkpoint, if there is one.")
    ] = False
    tensorboard: Annotated[
        bool, training("--tensorboard", help="Also log the metrics in the output's tensorboard/.")
    ] = False
    rank_timeout: Annotated[
        int,
        training(
            min=1,
            max=10**6,
            metavar="SECONDS",
            help="Under torchrun: how long a rank waits for another.",
        ),
    ] = 900

    def __post_init__(self) -> None:
        if self.epochs is not None and not 0 < self.epochs < math.inf:
            raise UsageError(f"--epochs must be a number above zero, not {self.epochs}.")


def read_method(step: StepFlags, controls: ControlFlags) -> "Method":
    """Returns the method, and refuses the flags that it would not follow."""
    from offload.training.lora.new import LoraShape
    from offload.training.methods import Method

    value = step.method or "full"
    if step.adapter == "":
        raise UsageError("--adapter is empty. Name one, or train a new one with --method lora.")
    if step.adapter is not None:
        value = {None: "lora", "dpo": "dpo-lora"}.get(step.method, value)
    shape = LoraShape(step.targets, controls.lora_alpha, step.lora_expert_rank)
    rank = step.lora_rank or _RANK
    method = Method.named(value, rank=rank, shape=shape, dropout=controls.lora_dropout)
    given = [name for name, each in (vars(step) | vars(controls)).items() if each is not None]
    for name in given:
        if reason := _why_not_followed(name, method, step.adapter is not None):
            raise UsageError(f"{name_of(name)} {reason}.")
    return method


def _why_not_followed(name: str, method: "Method", has_adapter: bool) -> str | None:
    if name == "beta" and not method.is_dpo:
        return "is for --method dpo, dpo-lora and dpo-qlora"
    if method.name == "full" and name in (*_SHAPING, "lora_dropout", "adapter"):
        if name == "lora_rank" and not method.is_dpo:
            return None  # A full run records this flag, and must be given it again to resume.
        other = "dpo-lora" if method.is_dpo else "lora"
        return f"is for adapters, and --method {method} trains every weight. Use --method {other}"
    if has_adapter and name in _SHAPING:
        return "does not go with --adapter, which keeps the ranks, alpha and targets that it has"
    if name == "lora_dropout" and method.is_dpo and method.dropout:
        return "does not go with DPO, which runs without dropout"
    return None


def read_optimizer(step: StepFlags, controls: ControlFlags) -> "Choice":
    from offload.training.optimizers.choice import Choice

    return Choice(step.optimizer, step.optimizer_rank, controls.max_grad_norm or None)
