"""The memory that a forward pass needs besides weights. The figures err on the high side.

Formulas cover what offload runs itself: matmuls, attention, experts, and keys and values. What the
model's own code allocates around those comes from a trial without data.
"""

import inspect
import mmap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from offload.activations.trial.trial import Trial
from offload.integrations.attention_names import attention_name
from offload.integrations.model_facts import default_cache_layers, generates, output_head
from offload.kernels.attention import TILE_BYTES
from offload.kv_cache.blocks import kv_block_tokens
from offload.kv_cache.layers import tokens_held

_SAMPLING_BYTES = 48  # for each vocabulary entry: scores, their sort, masks and probabilities
_HEAP_FACTOR = 1.5
_UNTRIED_FACTOR = 2  # Code that needs data to run may build position biases and the like.
_DRY_RUN_TOKENS = 12
_KV_BLOCKS_AT_HAND = 6  # copies on their way to the GPU, or widened from 8 bits
_LAST_PAGES = 2 * mmap.PAGESIZE  # a layer's partly used pages, for keys and values


@dataclass(frozen=True)
class Call:
    """The size of a forward pass over text."""

    batch: int
    length: int
    past: int = 0
    logit_rows: int = 1  # how many tokens of each sequence get logits
    source_length: int = 0  # tokens of an encoder's output whose keys are not cached yet
    has_encoded: bool = False
    has_state: bool = False  # A purely recurrent cache has a past, but does not count its tokens.
    computes_loss: bool = False
    keeps_hidden_states: bool = False
    keeps_attentions: bool = False
    sequences: tuple["Call", ...] = ()  # those of a packed batch, whose tokens make up `length`

    @property
    def is_step(self) -> bool:
        """Whether it is a decoding step, with one more token of each sequence."""
        return self.length == 1 and self.past > 0 and not self.sequences

    @property
    def is_decoding(self) -> bool:
        return all(each.is_step for each in self.sequences or (self,))


@dataclass(frozen=True)
class Footprint:
    """A model's sizes, and formulas on them that give bytes. `itemsize` is an activation's.

    The default describes a module without a config, of which only the matmuls are known.
    """

    hidden: int = 0
    widest: int = 0
    heads: int = 0
    head_size: int = 0
    layers: int = 0
    vocabulary: int = 0
    cached_heads: int = 0
    latent_size: int = 0  # a token's elements in a layer's cache, with latent attention
    windows: tuple[tuple[int | None, int], ...] = ()  # each window, and how many layers have it
    builds_scores: bool = False
    tiles_scores: bool = False  # our attention runs in the place of the model's
    native_queries: float = 0  # Up to so many, ours reads the keys where they lie in RAM.
    rescales_logits: bool = False
    may_widen_logits: bool = False  # to float32, as code without `logits_to_keep` often does
    encoder_length: int = 0  # in tokens, if the config fixes it, as for audio and images
    token_copies: int = 0  # the number of experts, if a layer repeats its input for each
    fuses: bool = False
    is_on_gpu: bool = False
    has_flash_attention: bool = True  # whether the GPU has that kernel
    input_size: int = 0  # a token's elements in a layer's cache, if that keeps the layer's input
    is_pageable: bool = False  # some layers of its cache can go into KV blocks
    starts_in_kv_blocks: bool = False  # true for a cache in 8 bits
    tail_tokens: int = 0  # the most tokens that a tiered layer keeps outside its KV blocks
    fetched: int = 0  # the most bytes that copies of a weight take
    trial: Trial | None = field(default=None, compare=False)

    def matmul(self, rows: int, narrow: int, wide: int, itemsize: int) -> int:
        """Returns the activations of a block whose matmuls go between these two widths."""
        return rows * (wide * (4 * itemsize + 4) + narrow * (8 * itemsize + 16))

    def attention(self, batch: int, length: int, context: int, itemsize: int) -> int:
        if not self.heads:
            return 0
        scores = self.heads * (2 * itemsize + 8) if self.has_scores(itemsize) else 0
        scores *= batch * context * length
        if self.tiles_scores and self.builds_scores:
            scores = min(scores, TILE_BYTES + 2 * scores // length)
        repeated = (2 * self.heads * self.head_size + self.input_size) * itemsize
        reads_cache = self.tiles_scores and not (self.latent_size or self.input_size)
        if reads_cache and length <= self.native_queries and not self.is_on_gpu:
            repeated = self.cached_elements * itemsize  # A layer may be copied as it grows.
        if self.tail_tokens and reads_cache:
            scores, repeated = min(scores, TILE_BYTES), 0
            scores += 2 * batch * length * self.heads * (self.head_size + 2) * 4
            scores += _KV_BLOCKS_AT_HAND * self.kv_block_bytes(batch, itemsize)
        return scores + batch * context * (length * (2 * itemsize + 2) + repeated)

    def logits(self, rows: int, vocabulary: int, itemsize: int) -> int:
        if not self.rescales_logits:
            return rows * vocabulary * itemsize
        return rows * vocabulary * (itemsize + 3 * 4 if self.may_widen_logits else 3 * itemsize)

    def cache(self, batch: int, tokens: int, chunk: int, itemsize: int) -> int:
        return self._keys_and_values(batch, tokens, chunk, itemsize) + self.state(batch, tokens)

    def state(self, batch: int, tokens: int) -> int:
        """Returns what a cache holds besides keys and values, such as recurrent states."""
        return batch * self.trial.state_bytes(tokens) if self.trial else 0

    def _keys_and_values(self, batch: int, tokens: int, chunk: int, itemsize: int) -> int:
        if not tokens:
            return 0
        row = batch * self.cached_elements * itemsize

        def held(window: int | None) -> int:
            if self.tail_tokens and not window:
                return self.tail_tokens if self.is_on_gpu else min(tokens, self.tail_tokens)
            return tokens_held(batch, tokens, window, chunk, self.is_on_gpu)

        return sum(count * (held(window) * row + _LAST_PAGES) for window, count in self.windows)

    def in_kv_blocks(self, batch: int, itemsize: int) -> "Footprint":
        return replace(self, tail_tokens=kv_block_tokens(batch * self.cached_elements * itemsize))

    def kv_block_bytes(self, batch: int, itemsize: int) -> int:
        row = batch * self.cached_elements * itemsize
        return kv_block_tokens(row) * row

    def cache_growth(self, call: Call, chunk: int, itemsize: int) -> int:
        if call.sequences:
            return sum(self.cache_growth(each, each.length, itemsize) for each in call.sequences)
        after = self._keys_and_values(call.batch, call.past + call.length, chunk, itemsize)
        cross = self._keys_and_values(call.batch, call.source_length, 0, itemsize)
        growth = after - self._keys_and_values(call.batch, call.past, 0, itemsize)
        if growth and self.is_on_gpu:  # one layer at a time is held twice
            growth += after // sum(count for _, count in self.windows)
        past = call.past or call.has_state
        growth += self.state(call.batch, past + call.length) - self.state(call.batch, past)
        return growth + cross

    def activations(self, call: Call, chunk: int, itemsize: int) -> int:
        block = self.matmul(call.batch * chunk, self.hidden, self.widest, itemsize)
        block += 3 * self.token_copies * call.batch * chunk * self.hidden * itemsize
        besides = self._fusing(call, itemsize) if self.fuses else 0
        if sequences := call.sequences:
            needs = (self.attention(1, e.length, e.past + e.length, itemsize) for e in sequences)
            block += sum(needs) if self.latent_size or self.input_size else max(needs)
            tried = sum(self._tried(each, each.length) for each in sequences)
            besides += sum(self.state(1, each.past) for each in sequences)  # They are stacked.
        else:
            block += self.attention(call.batch, chunk, call.past + call.length, itemsize)
            tried = self._tried(call, chunk)
        if self.trial and not tried:
            block *= _UNTRIED_FACTOR
        return max(block, tried) + besides

    def outputs(self, call: Call, chunk: int, itemsize: int) -> int:
        rows = call.batch * call.logit_rows
        total = self.logits(rows, self.vocabulary, itemsize)
        total += call.batch * self.vocabulary * _SAMPLING_BYTES
        if call.computes_loss:
            total += rows * self.vocabulary * 12
        if chunk < call.length:
            chunk_rows = call.batch * min(chunk, call.logit_rows)
            total += self.logits(chunk_rows, self.vocabulary, itemsize)
        return total + self.extra_outputs(call, itemsize)

    def extra_outputs(self, call: Call, itemsize: int) -> int:
        """Returns the hidden states and attentions that the call asks for."""
        tokens, total = call.batch * call.length, 0
        if call.keeps_hidden_states:
            total += (self.layers + 2) * tokens * self.hidden * itemsize
        if call.keeps_attentions:
            total += self.layers * self.heads * tokens * (call.past + call.length) * itemsize
        return total

    def pass_bytes(self, call: Call, chunk: int, itemsize: int) -> int:
        parts = (self.cache_growth, self.activations, self.outputs)
        return sum(part(call, chunk, itemsize) for part in parts)

    def with_cache(self, call: Call, chunk: int, itemsize: int) -> int:
        """Returns the pass's own bytes, plus what the cache held before."""
        held = self.cache(call.batch, call.past, 0, itemsize)
        return held + self.pass_bytes(call, chunk, itemsize)

    @property
    def cached_elements(self) -> int:
        """The elements that one token takes in one layer's cache."""
        return self.input_size or self.latent_size or 2 * self.cached_heads * self.head_size

    def _tried(self, call: Call, chunk: int) -> int:
        """Returns the peak of the model's own code in the call's last chunk."""
        if self.trial is None:
            return 0
        past = call.past + call.length - chunk or call.has_state
        return with_heap_holes(call.batch * self.trial.pass_bytes(chunk, past, self.is_on_gpu))

    def _fusing(self, call: Call, itemsize: int) -> int:
        """Returns what fusing takes: an arena, its copies for a check, and a dry run's cache."""
        arena = self.matmul(1, self.hidden, self.widest, itemsize) + self.vocabulary * itemsize
        if not call.is_step:
            return arena
        cache = _DRY_RUN_TOKENS * self.layers * self.cached_elements * itemsize
        scores = 16 * self.heads * (call.past + 512) if self.is_on_gpu else 0
        return call.batch * (3 * arena + cache + scores)

    def has_scores(self, itemsize: int) -> bool:
        """Whether attention builds all of its scores. On a GPU, grouped heads need flash attention
        in 16 bits, and no fused kernel masks a head whose size is no multiple of 16 bytes."""
        is_fused = self.cached_heads == self.heads or (self.has_flash_attention and itemsize == 2)
        is_fused &= self.head_size * itemsize % 16 == 0
        return self.builds_scores or (self.is_on_gpu and not is_fused)


def with_heap_holes(live_bytes: int) -> int:
    """Tensors of many sizes that come and go take more of the heap than those that are alive."""
    return int(_HEAP_FACTOR * live_bytes)


def footprint_of(model: torch.nn.Module) -> Footprint:
    """Reads a model's sizes from its config and its parameters' shapes."""
    config = getattr(model, "config", None)
    if not isinstance(config, PreTrainedConfig):
        return Footprint()
    text, configs = config.get_text_config(decoder=True), list(_with_sub_configs(config))
    if _is_staged(config) and not generates(model):
        return Footprint()
    head = output_head(model)
    hidden = _number(text, "hidden_size", "d_model")
    heads = _number(text, "num_attention_heads", "decoder_attention_heads")
    latent = _number(text, "qk_nope_head_dim") + _number(text, "qk_rope_head_dim")
    layers = _number(text, "num_decoder_layers", "decoder_layers", "num_hidden_layers")
    is_multi_query = getattr(text, "multi_query", False) is True
    latent_size = 0
    if any(hasattr(each, "expand_kv") for each in model.modules()):
        latent_size = _number(text, "kv_lora_rank") + _number(text, "qk_rope_head_dim")
    widths = [
        max(parameter.shape[-2:])
        for module in model.modules()
        if module is not head and not isinstance(module, torch.nn.Embedding)
        for parameter in module.parameters(recurse=False)
        if parameter.ndim in (2, 3) and hidden in parameter.shape[-2:]
    ]
    return Footprint(
        hidden=hidden,
        widest=max(widths, default=hidden),
        heads=max(heads, *(_number(each, "num_attention_heads", "num_heads") for each in configs)),
        head_size=latent or _number(text, "head_dim", "d_kv") or hidden // max(1, heads),
        layers=layers,
        vocabulary=0 if head is None else _number(text, "vocab_size"),
        cached_heads=_number(text, "num_key_value_heads") or (1 if is_multi_query else heads),
        latent_size=latent_size,
        windows=tuple(Counter(_windows(config, layers) if generates(model) else ()).items()),
        builds_scores=any(
            attention_name(each) == "eager" or hasattr(each, "relative_attention_num_buckets")
            for each in configs
        ),
        rescales_logits=any("logit" in key and value for key, value in vars(text).items()),
        may_widen_logits="logits_to_keep" not in inspect.signature(model.forward).parameters,
        encoder_length=max(map(_fixed_length, configs)),
        is_pageable=generates(model)
        and not config.is_encoder_decoder
        and any(type(each) is DynamicLayer for each in default_cache_layers(config)),
    )


def _windows(config: Any, layers: int) -> list[int | None]:
    found = default_cache_layers(config)
    windows = [getattr(layer, "sliding_window", None) for layer in found if hasattr(layer, "keys")]
    return windows if found else [None] * layers


def _is_staged(config: Any) -> bool:
    """Whether it is a vision model that attends within windows, or at lower resolutions."""
    return hasattr(config, "depths") or hasattr(config, "hidden_sizes")


def _fixed_length(config: Any) -> int:
    if _is_staged(config):
        return 0
    side = _number(config, "image_size") // (_number(config, "patch_size") or 2**31)
    return max(_number(config, "max_source_positions"), side**2 + 2 if side else 0)


def _with_sub_configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if isinstance(child := getattr(config, name, None), PreTrainedConfig):
            yield from _with_sub_configs(child)


def _number(config: Any, *names: str) -> int:
    """Returns the first of these settings that the config has, or 0. Of several stages it takes
    the first, and of layers that differ the largest."""
    for name in names:
        if name in (getattr(config, "per_layer_attributes", None) or ()):
            return max(_number(layer, name) for layer in config.per_layer_config)
        value = getattr(config, name, None)
        values = value if isinstance(value, list | tuple) else [value]
        if numbers := [each for each in values if type(each) is int and each > 0]:
            return numbers[0]
    return 0
