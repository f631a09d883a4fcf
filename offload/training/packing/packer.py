"""Decides how a training pass keeps its sequences apart."""

from typing import Any, NamedTuple

import torch

from offload.activations.footprint import Footprint
from offload.base.errors import UsageError
from offload.integrations.keywords import takes_any_keyword
from offload.integrations.model_facts import generates
from offload.tensor.offloaded import OffloadedTensor
from offload.training.packing import attention
from offload.training.packing.probe import find_leak
from offload.training.packing.rows import packed_rows, sequence_numbers

_FOR_FLASH_ATTENTION = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Layout(NamedTuple):
    """How the sequences of a pass lie in its rows. By default each row is one."""

    numbers: torch.Tensor | None = None  # of each token's sequence, if rows are packed
    longest: int = 0  # the tokens of the longest sequence, if attention takes each by itself
    splits: bool = False  # whether `SplitAttention` takes the place of the model's

    def keywords(self, module: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Returns those that tell recurrent layers where the sequences start."""
        if self.numbers is None or not takes_any_keyword(type(module).forward):
            return {}
        unused = [name for name in _FOR_FLASH_ATTENTION if self.splits and name in given]
        return {"seq_idx": self.numbers} | dict.fromkeys(unused)


class _Verdict(NamedTuple):
    leak: str | None
    has_square: bool  # whether a packed row takes a whole mask


class Packer:
    """Knows whether one model can take packed rows. It does not refer to the model."""

    def __init__(self, model: Any, footprint: Footprint) -> None:
        self.attention = attention.SplitAttention(model)
        self._is_decoder = generates(model) and not model.config.is_encoder_decoder
        self._footprint = footprint
        stored = (each for each in model.parameters() if isinstance(each, OffloadedTensor))
        weights = (each.offloaded_storage.weight for each in stored)
        # Matmuls on quantized weights may round float32 activations.
        self._rounds = any(each is None or each.is_packed for each in weights)
        self._verdicts: dict[object, _Verdict] = {}
        self._is_probing = False
        self.squares = 0  # counts the whole masks that were made

    def is_packed(self, given: dict[str, Any]) -> bool:
        return self._is_decoder and sequence_numbers(given) is not None

    def is_worth_packing(self, model: Any, length: int) -> bool:
        """Whether a packed row of this length is safe, and takes no whole mask."""
        is_possible = self._is_decoder and not _length_obstacle(model, length)
        return is_possible and self._verdict_on(model) == (None, False)

    def layout_of(self, model: Any, given: dict[str, Any], shape: tuple[int, int]) -> Layout:
        """Raises if the rows are packed and the model would mix their sequences."""
        name = self.attention.name
        numbers = sequence_numbers(given) if self._is_decoder else None
        if numbers is None:
            is_large = shape[0] * shape[1] ** 2 >= attention.LEAST_PAIRS
            mask = given.get("attention_mask")
            is_usual = mask is None or (torch.is_tensor(mask) and mask.ndim == 2)
            return Layout(splits=self._is_decoder and name == "sdpa" and is_large and is_usual)
        if self._is_probing:
            return Layout(numbers, splits=name is not None)
        leak, has_square = self._verdict_on(model)
        if leak := leak or _length_obstacle(model, shape[1]):
            raise UsageError(
                f"These position_ids put several sequences in one row, which "
                f"{type(model).__name__} cannot keep apart: {leak}. Give each its own row."
            )
        longest = max(max(row.lengths) for row in packed_rows(numbers))
        return Layout(numbers, 0 if has_square else longest, name is not None)

    def _verdict_on(self, model: Any) -> _Verdict:
        casts = torch.is_autocast_enabled(model.device.type)
        if (key := (self.attention.name, model.dtype, casts)) not in self._verdicts:
            footprint, squares = self._footprint, self.squares
            is_rounded = casts or self._rounds or footprint.is_on_gpu
            is_exact = model.dtype.itemsize >= 4 and not is_rounded
            try:
                self._is_probing = True
                leak = find_leak(model, model.base_model, footprint.vocabulary, is_exact)
            finally:
                self._is_probing = False
            has_own_mask = bool(footprint.heads) and self.attention.name is None
            self._verdicts[key] = _Verdict(leak, has_own_mask or self.squares > squares)
        return self._verdicts[key]


def _length_obstacle(model: Any, length: int) -> str | None:
    """Knows of what a short probe cannot see: a temperature that rises along the row."""
    settings = vars(model.config.get_text_config(decoder=True))
    if settings.get("attn_temperature_tuning") and length >= settings.get("floor_scale", 0):
        return "its attention's temperature goes by a token's place in so long a row"
    return None
