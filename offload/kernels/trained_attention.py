"""torch's scaled_dot_product_attention with its gradient, in the native kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from offload.base.first_order import first_order
from offload.devices.interface import is_flash_attention_enabled
from offload.kernels.attention import (
    TYPES,
    Scoring,
    has_usual_shapes,
    is_native,
    native_attention,
    view_of,
    with_whole_heads,
)
from offload.kernels.isa import Isa

Keep = Callable[[Callable[[], Sequence[Any]]], Sequence[Any]]  # calls it, or has saved its results

_LARGEST_HEAD = 256  # kPanelDepth in csrc/kernels/format_kernels.h


def attend_with_gradient(
    isa: Isa,
    keep: Keep,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    """Takes torch's arguments after `keep`. Returns None for a call that is left to torch."""
    states = [query, key, value]
    if dropout_p or not all(type(each) is torch.Tensor and each.is_cpu for each in states):
        return None
    if not is_flash_attention_enabled():  # the user has chosen another kernel
        return None
    dtypes = {each.dtype for each in states}
    if torch.is_autocast_enabled("cpu") and torch.float64 not in dtypes:
        dtypes = {torch.get_autocast_dtype("cpu")}
    dtype = dtypes.pop()
    if dtypes or not is_native(isa, dtype) or (isa.has_matrix_unit and dtype is torch.bfloat16):
        return None
    if not has_usual_shapes((query, key, value, attn_mask)):
        return None
    is_grouped = query.shape[1] != key.shape[1]
    if (is_grouped and not enable_gqa) or max(query.shape[3], value.shape[3]) > _LARGEST_HEAD:
        return None
    if attn_mask is not None and (is_causal or not _is_native_mask(attn_mask)):
        return None
    scoring = Scoring(query.shape[-1] ** -0.5 if scale is None else scale, is_causal=is_causal)
    states = [with_whole_heads(each.to(dtype)) for each in states]
    return _Attention.apply(isa, keep, scoring, *states, attn_mask)


def _is_native_mask(mask: torch.Tensor) -> bool:
    is_plain = type(mask) is torch.Tensor and mask.is_cpu and not mask.requires_grad
    return is_plain and mask.dtype in TYPES


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, isa: Isa, keep: Keep, scoring: Scoring, *operands: Any) -> Any:
        query, _, values, _ = operands

        def compute() -> tuple[torch.Tensor, torch.Tensor]:
            out = _laid_like(query, values.shape[3], query.dtype)
            statistics = _laid_like(query, 2, torch.float32)
            job = native_attention(operands, scoring, out, statistics=statistics)
            job.run(isa.index, torch.get_num_threads())
            return out, statistics

        out, statistics = keep(compute)
        ctx.isa, ctx.scoring = isa, scoring
        ctx.save_for_backward(*operands, out, statistics)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, out_gradient: torch.Tensor) -> Any:
        query, keys, values, mask, out, statistics = ctx.saved_tensors
        operands = query, keys, values, mask
        query_gradient = _laid_like(query, query.shape[3], query.dtype)
        sums = [_laid_like(each, each.shape[3], torch.float32).zero_() for each in (keys, values)]
        job = native_attention(operands, ctx.scoring, out, statistics=statistics)
        gradients = [with_whole_heads(out_gradient), query_gradient, *sums]
        job.run_backward(ctx.isa.index, torch.get_num_threads(), [*map(view_of, gradients)])
        return None, None, None, query_gradient, *(each.to(query.dtype) for each in sums), None


def _laid_like(like: torch.Tensor, size: int, dtype: torch.dtype) -> torch.Tensor:
    """Allocates with heads and tokens in `like`'s order, as torch does: callers take views."""
    order = (0, 2, 1, 3) if like.stride(1) < like.stride(2) else (0, 1, 2, 3)
    return torch.empty_permuted((*like.shape[:3], size), order, dtype=dtype, device="cpu")
