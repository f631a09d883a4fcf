"""AdamW, with its moments in float32 or in 8 bits."""

from functools import cache, partial
from typing import Any

import torch

from offload.base.errors import UsageError
from offload.kernels.adamw import AdamStep, update
from offload.memory.paging import pager
from offload.training.needs import UpdateNeeds
from offload.training.optimizers.base import Group, PagedOptimizer, Parameters
from offload.training.optimizers.state import Kind, Like, Packed
from offload.training.optimizers.target import Target

MOMENTS = ("exp_avg", "exp_avg_sq")
_BLOCK = 256  # elements that share a scale, as bitsandbytes has them
_BLOCK_WORDS = 2 * _BLOCK // 4 + 2  # a byte of each moment for each element, then the two scales
_LEAST_PACKED = 4096
PIECE_ELEMENTS = 512 * _BLOCK  # updated at a time on a CPU, so that temporaries stay in its cache
_TEMPORARIES = 2  # pages that an 8-bit update works in


class AdamW(PagedOptimizer):
    """Makes the updates of `torch.optim.AdamW`, on float32 master weights, and takes its state.

    Args:
        params: A model, whose trained parameters it takes, or parameters, or groups of them.
        max_grad_norm: Clips the gradient of all groups together, as `clip_grad_norm_` does.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, max_grad_norm)

    def _kinds(self, group: Group, parameter: torch.Tensor) -> dict[str, Kind]:
        return whole_moments()

    def _update(self, group: Group, target: Target, scale: float) -> None:
        update_whole(group, target, scale)


class AdamW8bit(AdamW):
    """Makes the updates of bitsandbytes' `AdamW8bit`, whose moments take a quarter of the bytes.
    Tensors of under 4,096 elements keep float32 ones."""

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        _bitsandbytes()

    def _kinds(self, group: Group, parameter: torch.Tensor) -> dict[str, Kind]:
        if parameter.numel() < _LEAST_PACKED or parameter.dtype is torch.float64:
            return whole_moments()
        return {"moments": Packed(lambda elements: -(-elements // _BLOCK) * _BLOCK_WORDS)}

    def _working_needs(self) -> UpdateNeeds:
        return UpdateNeeds(in_pass=_TEMPORARIES * pager.PAGE_BYTES)

    def _update(self, group: Group, target: Target, scale: float) -> None:
        if "moments" not in target.state:
            return update_whole(group, target, scale)
        numbers = *group["betas"], 0.0, 0.0, group["eps"], target.step, float(group["lr"])
        change = partial(_update_packed, numbers, group["weight_decay"], scale)
        return target.apply(change, [target.gradient], [target.state["moments"]])


def whole_moments() -> dict[str, Kind]:
    return dict.fromkeys(MOMENTS, Like())


def update_whole(group: Group, target: Target, scale: float) -> None:
    settings = float(group["lr"]), group["betas"], group["eps"], group["weight_decay"]
    step = AdamStep.of(target.step, *settings)._replace(gradient_scale=scale)
    moments = [target.state[name] for name in MOMENTS]
    target.apply(lambda _, *tensors: update(step, *tensors), [target.gradient], moments)


def _update_packed(
    numbers: tuple[float, ...],
    decay: float,
    scale: float,
    _: int,
    weights: torch.Tensor,
    gradient: torch.Tensor,
    moments: torch.Tensor,
) -> None:
    """Applies the 8-bit update. A block's codes and scales lie together in `moments`."""
    flat = weights.reshape(-1)
    step = PIECE_ELEMENTS if weights.is_cpu else weights.numel()
    blocks = moments.view(-1, _BLOCK_WORDS).split(-(-step // _BLOCK))
    gradients = gradient.reshape(-1).split(step)
    for own, given, stored in zip(flat.split(step), gradients, blocks, strict=True):
        places = stored.view(torch.uint8)[:, : 2 * _BLOCK].chunk(2, 1) + stored[:, -2:].unbind(1)
        first, second, *scales = copies = [each.contiguous() for each in places]
        codes = (each.view(-1)[: len(own)] for each in (first, second))
        _bitsandbytes().optimizer_update_8bit_blockwise(
            "adam", given, own, *codes, *numbers, *_code_values(own.device), *scales, decay, scale
        )
        for place, values in zip(places, copies, strict=True):
            place.copy_(values)
    if not weights.is_contiguous():
        weights.copy_(flat.view(weights.shape))


@cache
def _code_values(device: torch.device) -> list[torch.Tensor]:
    with torch.inference_mode(False):
        return [_bitsandbytes().create_dynamic_map(signed).to(device) for signed in (True, False)]


@cache
def _bitsandbytes() -> Any:
    try:
        from bitsandbytes import functional
    except ImportError:
        raise UsageError("8-bit AdamW needs bitsandbytes: pip install bitsandbytes.") from None
    return functional
