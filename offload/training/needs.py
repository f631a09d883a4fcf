"""The memory that training takes. The estimates err on the high side."""

import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from offload.activations.footprint import Footprint, with_heap_holes
from offload.base.sizes import MB, round_up
from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.integrations.attention_names import attention_name
from offload.integrations.blocks import find_blocks
from offload.integrations.model_facts import output_head
from offload.memory.paging import pager
from offload.memory.paging.paged_array import rows_per_page
from offload.memory.paging.stripes import Scratch
from offload.storage.files import ALIGNMENT
from offload.tensor.context import TensorContext
from offload.tensor.offloaded import OffloadedTensor
from offload.training import logits
from offload.training.blocks import Saving
from offload.training.packing.attention import LEAST_BAND
from offload.training.paged_adapters import held_factors
from offload.training.tiling import find_tiled, kind_of

JOINED_TOKENS = 4096  # Passes in lockstep take their loss together, up to so many tokens.
_SMALL_BYTES = 16  # a trained element that is not paged, with its gradient and two moments
_CODE_BYTES = 36 * MB  # measured: what backward and an optimizer page in of torch
_PAGE_COPIES = 2  # a page in the activations' dtype, and a matmul's result of its size
_RING_SHARE = 4  # The ring takes this part of the pages' room at most, to read ahead.
_GPU_PAGE_COPIES = 9  # those, the link's six slots, and the temporary of an update


@dataclass(frozen=True)
class Batch:
    """The shape of a training pass."""

    size: int
    length: int  # tokens in each sequence
    itemsize: int
    slices_loss: bool = True  # whether the loss is taken in slices, without whole logits
    has_mask: bool = True  # whether attention has a mask of every token against every other
    has_backward: bool = True
    tile: int | None = None  # the most tokens in a feed-forward module, or in the loss, at once
    together: int = 1  # the passes like this one that run in lockstep

    @property
    def tokens(self) -> int:
        return self.size * self.length

    @property
    def at_loss(self) -> "Batch":
        """The most tokens whose loss is taken together."""
        tokens = min(self.together * self.tokens, JOINED_TOKENS)
        return replace(self, size=1, length=tokens, tile=None) if tokens > self.tokens else self

    @property
    def tile_tokens(self) -> int:
        return min(self.tokens, self.tile or self.tokens)

    @property
    def wide_itemsize(self) -> int:
        """The mean bytes of an element, given that norms work in float32."""
        return max(3, self.itemsize)


class UpdateNeeds(NamedTuple):
    """The bytes that an optimizer takes. It announces them, and the next pass plans for them."""

    moments: int | None = None  # its paged state, by default as much as AdamW's
    in_pass: int = 0  # what it works in during a pass, beside the activations
    in_step: int = 0  # what it works in during the update, without activations
    lingering: int = 0  # weights that it would use twice in a row
    dropped_gradients: int = 0  # gradients that go to another rank during backward


# An optimizer is given parameters and not their model, so their context names the model.
_announced = weakref.WeakKeyDictionary[TensorContext, UpdateNeeds]()


def announce_needs(context: TensorContext, needs: UpdateNeeds) -> None:
    _announced[context] = needs


def announced_needs(context: TensorContext) -> UpdateNeeds:
    return _announced.get(context, UpdateNeeds())


@dataclass(frozen=True)
class TrainingNeeds:
    """The sizes of a model from which the bytes of any batch follow."""

    footprint: Footprint
    blocks: int
    width: int  # elements in and out of the widest block's matmuls, for a token
    tiled_width: int  # the part of that in modules that can run a tile at a time
    tiled_kinds: frozenset[type]  # the classes of those modules
    outputs: int  # elements out of all blocks' matmuls but the experts', for a token
    expert_outputs: int  # elements that all layers of experts keep for backward, for a token
    adapter_bytes: int  # what a block's adapters save for a token
    adapter_weights: int  # the adapters' weights that a token is multiplied by
    builds_scores: bool
    paged_bytes: int  # the size of the paged master weights
    largest_page: int
    held_bytes: int  # the paged factors that a kernel holds at once, without their gradients
    frozen_share: float  # the part of the checkpoint's offloaded weights that is not trained
    small_bytes: int  # the size of the trained tensors that are not paged, with their state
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
        paged = [each for each in trained if isinstance(each, OffloadedTensor)]
        page_sizes = [size for each in paged for size in _pages(each)]
        small = [each for each in trained if not isinstance(each, OffloadedTensor)]
        experts = footprint.token_copies or top_k
        head = output_head(model)
        config = getattr(model, "config", None)  # A module given to `wrap` may have none.
        settings = {} if config is None else vars(config.get_text_config())
        drops = any(settings.get(key) for key in ("attention_dropout", "attn_pdrop"))

        def width_of(*modules: nn.Module) -> int:
            return sum(sum(pair) for each in modules for pair in _matmuls(each, experts, head))

        outputs = sum(size for each in blocks for size, _ in _matmuls(each, experts, head))
        stacked = [each for block in blocks for each in block.modules() if _has_stacks(each)]
        of_stacks = [[size for size, _ in _matmuls(each, experts, head)] for each in stacked]
        width = max(map(width_of, blocks or [model]))
        rests = [width_of(each) - width_of(*find_tiled(each, untiled)) for each in blocks]
        is_batched = footprint.token_copies > 0  # such experts take all tokens for each expert
        windows = [settings.get(key) for key in ("sliding_window", "attention_chunk_size")]
        is_plain = isinstance(config, PreTrainedConfig) and attention_name(config) == "sdpa"
        window = min((each for each in windows if type(each) is int and each > 0), default=2**62)
        masters = sum(4 * each.numel() for each in small if each.itemsize < 4)
        return cls(
            footprint,
            len(blocks),
            width,
            0 if is_batched else width - max(rests, default=width),
            frozenset(kind_of(e) for block in blocks for e in find_tiled(block, untiled)),
            outputs - sum(map(sum, of_stacks)),
            sum(sum(sizes) - sizes[-1] + sizes[-1] // experts for sizes in of_stacks),
            max(map(_adapter_bytes, blocks or [model])),
            _adapter_weights(model, top_k),
            # The CPU's fused attention has no dropout.
            builds_scores=drops and not footprint.is_on_gpu,
            paged_bytes=sum(page_sizes),
            largest_page=max(page_sizes, default=0),
            held_bytes=max(sum(sum(_pages(e)) for e in held_factors(b)) for b in blocks or [model]),
            frozen_share=_frozen_share(model),
            small_bytes=_SMALL_BYTES * sum(each.numel() for each in small) + masters,
            window=window if is_plain else 0,
            update=update,
        )

    def activations(self, batch: Batch, recomputes: bool = True) -> int:
        """Returns the peak bytes of one block's forward and backward, or of the loss."""
        model = self.footprint
        elements = self.width * batch.tokens - self.tiled_width * (batch.tokens - batch.tile_tokens)
        saved = elements * 5 // 4 * batch.wide_itemsize + batch.tokens * self.adapter_bytes
        if not batch.has_backward:  # but there may be a second pass, a block behind
            saved = 4 * model.hidden * batch.tokens * batch.wide_itemsize
        saved += batch.tokens * self._scores(batch)
        copies = 1 if recomputes else max(1, self.blocks)
        tried = self._tried(batch) + batch.tokens * self.adapter_bytes
        if batch.has_backward:
            tried += self.tiled_width * batch.tile_tokens * batch.wide_itemsize
        block = max(saved * copies + self._passing(batch), tried * copies)
        loss = max(
            self._slices(e) + 8 * model.hidden * e.tokens * 4 for e in (batch, batch.at_loss)
        )
        code = 0 if model.is_on_gpu else _CODE_BYTES
        busiest = max(max(block, loss) + self.update.in_pass, self.update.in_step)
        return busiest + self._besides(batch) + code + (batch.together - 1) * self._waiting(batch)

    def burst(self, batch: Batch) -> int:
        """Returns the most bytes of activations that are made between two matmuls."""
        block = self._passing(batch) + batch.tokens * self._scores(batch)
        return max(block, self._tried(batch), self._slices(batch.at_loss)) + self._besides(batch)

    def _waiting(self, batch: Batch) -> int:
        """Returns what a pass in lockstep holds between two blocks: its embeddings, its hidden
        states or their gradient, its positions' rotations and its mask."""
        model = self.footprint
        mask = 4 * batch.length if batch.has_mask else 0
        return batch.tokens * (3 * model.hidden * batch.itemsize + 16 * model.head_size + mask)

    def _tried(self, batch: Batch) -> int:
        """Returns the measured peak bytes of a block, outside the modules that can be tiled."""
        if (trial := self.footprint.trial) is None:
            return 0
        is_on_gpu = self.footprint.is_on_gpu
        each = trial.training_bytes(batch.length, batch.has_backward, self.tiled_kinds, is_on_gpu)
        return with_heap_holes(batch.size * each)

    def _passing(self, batch: Batch) -> int:
        model = self.footprint
        wide = batch.tile_tokens if self.tiled_width else batch.tokens
        return (2 * model.widest * wide + 8 * model.hidden * batch.tokens) * batch.wide_itemsize

    def _scores(self, batch: Batch) -> int:
        """Returns the bytes of attention's mask and scores for one token."""
        if self.builds_scores or self.footprint.has_scores(batch.itemsize):
            return batch.length * (4 + 16 * self.footprint.heads)
        if batch.has_mask or not self.window:
            return 4 * batch.length
        if batch.length < self.window:
            return 0
        # A band of a sliding window has its own mask, and its own copy of the keys and values.
        states = 4 * self.footprint.heads * self.footprint.head_size * batch.itemsize
        return 4 * min(batch.length, 2 * max(self.window, LEAST_BAND)) + states

    def _slices(self, batch: Batch) -> int:
        """Returns the most bytes for so many tokens or fewer, which can take wider slices."""
        row = 4 * batch.tile_tokens
        most = max(logits.SLICE_BYTES, row * logits.LEAST_SLICE_ROWS)
        return logits.COPIES * min(most, row * self.footprint.vocabulary)

    def _besides(self, batch: Batch) -> int:
        """Returns the bytes of the copies of pages, and of logits that the caller takes whole."""
        model = self.footprint
        held = 0 if batch.slices_loss else logits.COPIES * 4 * batch.tokens * model.vocabulary
        copies = _GPU_PAGE_COPIES if model.is_on_gpu else _PAGE_COPIES
        if model.is_on_gpu:  # Its kernels take a copy of a layer's factors, with their gradients.
            held += self.leased_bytes
        return held + copies * self.page_bytes(batch)

    def page_bytes(self, batch: Batch) -> int:
        """Returns the bytes of the largest page, of weights or of activations."""
        rows = min(batch.tokens, rows_per_page(max(1, self.footprint.hidden), batch.itemsize))
        nbytes = rows * self.footprint.hidden * batch.itemsize
        return max(self.largest_page, round_up(nbytes, ALIGNMENT))

    def ring_bytes(self, batch: Batch) -> int:
        """Returns the least bytes of the pager's ring."""
        return pager.ring_for(self.page_bytes(batch)) + self.leased_bytes

    @property
    def leased_bytes(self) -> int:
        """The bytes of the pages that are leased together, with their gradients."""
        return 2 * self.held_bytes

    def ring_growth(self, batch: Batch, room: int) -> int:
        """Returns by how much the ring should grow if the pages do not fit their `room`. It may
        then keep a block for its second use, or read a layer's state ahead of its update."""
        if self.update.lingering:
            return self.update.lingering if self.update.lingering <= room else 0
        if (state := sum(self.pages(batch))) <= room:
            return 0
        of_layer = self.held_bytes * state // max(1, self.paged_bytes)
        return max(0, min(of_layer - self.leased_bytes, room // _RING_SHARE))

    def fit_ring(self, pages: pager.Pager, batch: Batch, room: int | None) -> None:
        """Widens the ring for this batch. `room` is given if not everything fits in memory."""
        pages.widen_ring(self.page_bytes(batch), self.leased_bytes)
        if room is not None and pages.lingering <= self.leased_bytes:
            pages.widen_ring(0, self.leased_bytes + self.ring_growth(batch, room))
        pages.usual_reach = pages.lingering - self.held_bytes if self.held_bytes else 0

    def expert_read_ahead(self, experts: ExpertNeeds, scratch: Scratch) -> int:
        """Returns the room in which the next layer's frozen experts arrive during dense matmuls. No
        page makes way for them unless it has a drive to go to."""
        largest = max((each.experts * each.nbytes for each in experts.layers), default=0)
        return 0 if not largest or scratch.in_ram else int(self.frozen_share * largest)

    def matmul_bytes(self, batch: Batch) -> int:
        return batch.together * batch.tokens * self.outputs * batch.itemsize

    def expert_bytes(self, batch: Batch) -> int:
        """Returns the bytes of the experts' first matmuls' results, and of their weighted sums."""
        return batch.together * batch.tokens * self.expert_outputs * batch.itemsize

    def attention_bytes(self, batch: Batch) -> int:
        """Returns the bytes of a fused attention's outputs and sums. Others cannot be kept."""
        model = self.footprint
        if self.builds_scores or model.has_scores(batch.itemsize):
            return 0
        tokens = batch.together * batch.tokens
        return self.blocks * tokens * model.heads * (model.head_size * batch.itemsize + 4)

    def pages(self, batch: Batch, saving: Saving | None = None) -> list[int]:
        """Returns the paged bytes of weights, activations, gradients and moments."""
        if not batch.has_backward:
            return [self.paged_bytes, 0, 0, 0]
        block_input = round_up(batch.tokens * self.footprint.hidden * batch.itemsize, ALIGNMENT)
        saved = batch.together * self.blocks * block_input
        if saving and saving.matmuls:
            saved += self.matmul_bytes(batch)
        if saving and (saving.experts or saving.matmuls):
            saved += self.expert_bytes(batch)
        if saving and saving.attention:
            saved += self.attention_bytes(batch)
        gradients = self.paged_bytes - self.update.dropped_gradients
        moments = 2 * self.paged_bytes if self.update.moments is None else self.update.moments
        return [self.paged_bytes, saved, gradients, moments]


def vram_for_pages(room: int, frozen_bytes: int) -> int:
    """Returns how much of this VRAM the training state may take. Frozen weights keep up to half,
    since they cross the link more often, and experts without slots would all run on the CPU."""
    return room - min(frozen_bytes, room // 2)


def _pages(parameter: OffloadedTensor) -> Iterator[int]:
    length = parameter.view_of.in_storage_order().shape[-1]
    rows, step = parameter.numel() // length, rows_per_page(length)
    for start in range(0, rows, step):
        yield round_up(4 * length * min(step, rows - start), ALIGNMENT)


def _frozen_share(model: nn.Module) -> float:
    sizes = [0, 0]
    for name, each in model.named_parameters():
        if isinstance(each, OffloadedTensor) and "lora_" not in name:
            sizes[each.requires_grad] += each.numel()
    return sizes[False] / max(1, sum(sizes))


def _has_stacks(module: nn.Module) -> bool:
    own = dict(module.named_parameters(recurse=False))
    return "down_proj" in own and own["down_proj"].ndim == 3


def _matmuls(block: nn.Module, experts: int, head: nn.Module | None) -> Iterator[list[int]]:
    """Yields the elements out of and into each of the block's matmuls, for a token."""
    for path, module in block.named_modules():
        if module is head or isinstance(module, nn.Embedding) or "lora_" in path:
            continue
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim > 1 and "bias" not in name:
                is_stack = parameter.ndim == 3
                sizes = [size * (experts if is_stack else 1) for size in parameter.shape[-2:]]
                is_turned = isinstance(module, Conv1D) or getattr(module, "is_transposed", is_stack)
                yield sizes[::-1] if is_turned else sizes


def _adapter_weights(model: Any, top_k: int) -> int:
    total = 0
    for module in model.modules():
        if hasattr(module, "lora_A"):
            factors = (*module.lora_A.parameters(), *module.lora_B.parameters())
            experts = getattr(module, "num_experts", 1)
            total += sum(each.numel() for each in factors) * min(top_k, experts) // experts
    return total


def _adapter_bytes(block: nn.Module) -> int:
    """Returns a token's bytes in the copies of inputs that adapters widen or apply dropout to."""
    total = 0
    for module in block.modules():
        if first := getattr(module, "lora_A", None):
            drops = any(isinstance(each, nn.Dropout) for each in module.modules())
            widens = next(module.parameters()).dtype is not torch.float32
            total += sum(each.weight.shape[1] for each in first.values()) * 4 * (widens + 2 * drops)
    return total
