"""The memory that training takes. The estimates err on the high side."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from offload.activations.footprint import Footprint, output_head, with_heap_holes
from offload.base.sizes import MB, round_up
from offload.integrations.attention_names import attention_name
from offload.integrations.blocks import find_blocks
from offload.memory.paging import pager
from offload.memory.paging.page import Role
from offload.memory.paging.paged_array import rows_per_page
from offload.storage.files import ALIGNMENT
from offload.tensor.offloaded import OffloadedTensor
from offload.training import logits
from offload.training.blocks import Saving
from offload.training.tiling import find_tiled, kind_of
from offload.training.update_needs import UpdateNeeds

SMALL_BYTES = 16  # for each trained element that is not paged: it, its gradient and two moments
_CODE_BYTES = 36 * MB  # measured: what backward and an optimizer page in of torch
_PAGE_COPIES = 2  # a page in the activations' dtype, and a product of its size
_GPU_PAGE_COPIES = 9  # those, the link's six slots, and the temporary of an update


@dataclass(frozen=True)
class Batch:
    size: int
    length: int
    itemsize: int
    slices_loss: bool = True  # so that the logits are never whole
    has_mask: bool = True  # of every token against every other
    has_backward: bool = True
    tile: int | None = None  # the most tokens in a feed-forward module, or in the loss, at once

    @property
    def tokens(self) -> int:
        return self.size * self.length

    @property
    def tile_tokens(self) -> int:
        return min(self.tokens, self.tile or self.tokens)

    @property
    def wide_itemsize(self) -> int:
        """On average, since norms work in float32."""
        return max(3, self.itemsize)


@dataclass(frozen=True)
class TrainingNeeds:
    footprint: Footprint
    blocks: int
    width: int  # the inputs and outputs of the widest block's products, for a token
    tiled_width: int  # the part of that in modules that can run a tile at a time
    tiled_kinds: frozenset[type]  # the classes of those modules
    outputs: int  # of all blocks' products, for a token
    adapter_bytes: int  # that adapters save for a token in that block
    builds_scores: bool
    paged_bytes: int  # of master weights
    largest_page: int
    small_bytes: int
    window: int  # the shortest sequence whose attention has a mask in any case
    update: UpdateNeeds

    @classmethod
    def of(
        cls,
        model: Any,
        footprint: Footprint,
        top_k: int,
        update: UpdateNeeds,
        untiled: Collection[type] = (),
    ) -> "TrainingNeeds":
        blocks = find_blocks(model)
        trained = [each for each in model.parameters() if each.requires_grad]
        page_sizes = [
            size for each in trained if isinstance(each, OffloadedTensor) for size in _pages(each)
        ]
        small = [each for each in trained if not isinstance(each, OffloadedTensor)]
        experts, head = footprint.token_copies or top_k, output_head(model)
        config = getattr(model, "config", None)  # A module given to `wrap` may have none.
        settings = {} if config is None else vars(config.get_text_config())
        drops = any(settings.get(key) for key in ("attention_dropout", "attn_pdrop"))

        def width_of(*modules: nn.Module) -> int:
            return sum(sum(pair) for each in modules for pair in _matmuls(each, experts, head))

        width = max(map(width_of, blocks or [model]))
        rests = [width_of(each) - width_of(*find_tiled(each, untiled)) for each in blocks]
        is_batched = footprint.token_copies > 0  # such experts take all tokens for each expert
        windows = [settings.get(key) for key in ("sliding_window", "attention_chunk_size")]
        is_plain = isinstance(config, PreTrainedConfig) and attention_name(config) == "sdpa"
        return cls(
            footprint,
            len(blocks),
            width,
            0 if is_batched else width - max(rests, default=width),
            frozenset(kind_of(e) for block in blocks for e in find_tiled(block, untiled)),
            sum(outputs for each in blocks for outputs, _ in _matmuls(each, experts, head)),
            max(map(_adapter_bytes, blocks or [model])),
            # The CPU's fused attention has no dropout.
            builds_scores=drops and not footprint.is_on_gpu,
            paged_bytes=sum(page_sizes),
            largest_page=max(page_sizes, default=0),
            small_bytes=sum(
                each.numel() * (SMALL_BYTES + 4 * (each.itemsize < 4)) for each in small
            ),
            window=min((each for each in windows if type(each) is int and each > 0), default=2**62)
            * is_plain,
            update=update,
        )

    def activations(self, batch: Batch, recomputes: bool = True) -> int:
        """One block's forward and backward, what lies outside the blocks, and the loss."""
        model = self.footprint
        elements = self.width * batch.tokens - self.tiled_width * (batch.tokens - batch.tile_tokens)
        saved = elements * 5 // 4 * batch.wide_itemsize + batch.tokens * self.adapter_bytes
        if not batch.has_backward:  # but there may be a second pass, a block behind
            saved = 4 * model.hidden * batch.tokens * batch.wide_itemsize
        saved += batch.tokens * self._scores(batch)
        copies = 1 if recomputes else max(1, self.blocks)
        tiled = batch.has_backward * self.tiled_width * batch.tile_tokens * batch.wide_itemsize
        tried = self._tried(batch) + tiled + batch.tokens * self.adapter_bytes
        block = max(saved * copies + self._passing(batch), tried * copies)
        loss = self._slices(batch) + 8 * model.hidden * batch.tokens * 4
        code = 0 if model.is_on_gpu else _CODE_BYTES
        busiest = max(max(block, loss) + self.update.in_pass, self.update.in_step)
        return busiest + self._besides(batch) + code

    def burst(self, batch: Batch) -> int:
        """The most of those that are made between two products."""
        block = self._passing(batch) + batch.tokens * self._scores(batch)
        return max(block, self._tried(batch), self._slices(batch)) + self._besides(batch)

    def _tried(self, batch: Batch) -> int:
        """The peak of a block's own code, outside the modules that can run a tile at a time."""
        if (trial := self.footprint.trial) is None:
            return 0
        each = trial.training_bytes(batch.length, batch.has_backward, self.tiled_kinds)
        return with_heap_holes(batch.size * each)

    def _passing(self, batch: Batch) -> int:
        model, wide = self.footprint, batch.tile_tokens if self.tiled_width else batch.tokens
        return (2 * model.widest * wide + 8 * model.hidden * batch.tokens) * batch.wide_itemsize

    def _scores(self, batch: Batch) -> int:
        builds_scores = self.builds_scores or self.footprint.has_scores(batch.itemsize)
        has_mask = batch.has_mask or builds_scores or batch.length >= self.window
        return batch.length * (4 * has_mask + 16 * self.footprint.heads * builds_scores)

    def _slices(self, batch: Batch) -> int:
        rows = min(self.footprint.vocabulary, logits.slice_rows(batch.tile_tokens))
        return logits.COPIES * 4 * batch.tile_tokens * rows

    def _besides(self, batch: Batch) -> int:
        """Copies of pages, and logits that the caller takes whole."""
        model = self.footprint
        held = 0 if batch.slices_loss else logits.COPIES * 4 * batch.tokens * model.vocabulary
        return held + (_GPU_PAGE_COPIES if model.is_on_gpu else _PAGE_COPIES) * self.page_bytes(
            batch
        )

    def page_bytes(self, batch: Batch) -> int:
        """Of the largest."""
        rows = min(batch.tokens, rows_per_page(max(1, self.footprint.hidden), batch.itemsize))
        return max(
            self.largest_page, round_up(rows * self.footprint.hidden * batch.itemsize, ALIGNMENT)
        )

    def ring_bytes(self, batch: Batch) -> int:
        return pager.ring_for(self.page_bytes(batch))

    def lingering_bytes(self, room: int) -> int:
        """For the ring. Less than the whole block would be gone before its second use."""
        return self.update.lingering * (self.update.lingering <= room)

    def matmul_bytes(self, batch: Batch) -> int:
        return batch.tokens * self.outputs * batch.itemsize

    def attention_bytes(self, batch: Batch) -> int:
        """Its outputs, with a sum for each head. Only a fused kernel's can be kept."""
        model = self.footprint
        is_fused = not (self.builds_scores or model.has_scores(batch.itemsize))
        return (
            is_fused
            * self.blocks
            * batch.tokens
            * model.heads
            * (model.head_size * batch.itemsize + 4)
        )

    def pages(self, batch: Batch, saving: Saving | None = None) -> list[int]:
        """Bytes for each role."""
        if not batch.has_backward:
            return [self.paged_bytes * (role == Role.WEIGHTS) for role in range(Role.KEYS)]
        block_input = round_up(batch.tokens * self.footprint.hidden * batch.itemsize, ALIGNMENT)
        saved, moments = self.blocks * block_input, self.update.moments
        if saving:
            saved += saving.products * self.matmul_bytes(batch)
            saved += saving.attention * self.attention_bytes(batch)
        gradients = self.paged_bytes - self.update.dropped_gradients
        return [
            self.paged_bytes,
            saved,
            gradients,
            2 * self.paged_bytes if moments is None else moments,
        ]


def _pages(parameter: OffloadedTensor) -> Iterator[int]:
    length = parameter.view_of.in_storage_order().shape[-1]
    rows, step = parameter.numel() // length, rows_per_page(length)
    for start in range(0, rows, step):
        yield round_up(4 * length * min(step, rows - start), ALIGNMENT)


def _matmuls(block: nn.Module, experts: int, head: nn.Module | None) -> Iterator[list[int]]:
    """The outputs and the inputs of each, for a token."""
    for path, module in block.named_modules():
        if module is head or isinstance(module, nn.Embedding) or "lora_" in path:
            continue
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim > 1 and "bias" not in name:
                is_stack = parameter.ndim == 3
                sizes = [size * (experts if is_stack else 1) for size in parameter.shape[-2:]]
                is_turned = isinstance(module, Conv1D) or getattr(module, "is_transposed", is_stack)
                yield sizes[::-1] if is_turned else sizes


def _adapter_bytes(block: nn.Module) -> int:
    """Each saves its own copy of its input if it widens that, or drops some of it."""
    total = 0
    for module in block.modules():
        if first := getattr(module, "lora_A", None):
            drops = any(isinstance(each, nn.Dropout) for each in module.modules())
            widens = next(module.parameters()).dtype is not torch.float32
            total += sum(each.weight.shape[1] for each in first.values()) * 4 * (widens + 2 * drops)
    return total
