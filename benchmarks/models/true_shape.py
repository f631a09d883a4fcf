"""Writes a GGUF file with a popular mixture's real dimensions and random weights.

    python -m benchmarks.models.true_shape SHAPE OUT.gguf [--layers 12] [--experts IQ2_XXS] [--head]

A layer costs what the real model's does. The text is noise and the routing is untrained, so the
file shows the cost of arithmetic and overhead, and not a cache's hit rate. With --head, it has
only that model's MTP head, which `draft` can name.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy
from gguf import GGMLQuantizationType as Type

from offload.base.errors import OffloadError
from offload.base.folders import require_space


@dataclass(frozen=True)
class Shape:
    """The dimensions of a mixture of experts, with its GGUF architecture."""

    architecture: str
    layers: int
    vocabulary: int
    heads: int
    key_heads: int
    head_size: int
    experts: int
    expert_width: int
    experts_used: int = 8
    hidden: int = 2048
    # In a hybrid, one layer in so many has attention, and the others have gated DeltaNet.
    attention_interval: int = 4
    state_size: int = 128
    state_heads: int = 32
    state_key_heads: int = 16
    # Qwen4 has hyper-connections, an indexer in each attention, and a table of hashed n-grams.
    streams: int = 4
    stream_rank: int = 320
    indexer_heads: int = 4
    indexer_budget: int = 2048
    ngram_buckets: int = 500_000  # of each head. A token reads one row of each, however many.

    @property
    def is_hybrid(self) -> bool:
        return self.architecture != "qwen3moe"

    @property
    def is_qwen4(self) -> bool:
        return self.architecture == "qwen4exp"

    def has_attention(self, layer: int) -> bool:
        return not self.is_hybrid or (layer + 1) % self.attention_interval == 0


SHAPES = {
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 151936, 32, 4, 128, 128, 768),
    "qwen3.5-35b-a3b": Shape("qwen35moe", 40, 248320, 16, 2, 256, 256, 512),
    # These are the defaults of transformers' Qwen4MoeTextConfig, with Qwen3.5-35B's experts.
    "qwen4-35b-a3b": Shape("qwen4exp", 40, 248320, 16, 2, 256, 256, 512),
}
# The offsets of a block's float16 scales, with values that give weights of about 0.02.
SCALES = {
    Type.Q4_K: {0: 8e-5, 2: 6e-4},
    Type.Q5_0: {0: 2e-3},
    Type.Q6_K: {208: 1.5e-5},
    Type.Q8_0: {0: 3e-4},
    Type.IQ4_XS: {0: 1.5e-5},
    Type.IQ3_S: {0: 1.5e-4},
    Type.IQ3_XXS: {0: 1.5e-4},
    Type.IQ2_XXS: {0: 4e-4},
    Type.IQ1_S: {0: 3e-3},
}
_CONVOLUTION_WIDTH = 4
_POOLED_KEYS = 4  # The indexer scores the mean of so many keys.
_NGRAM_MULTIPLIERS = (23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071)  # any odd ones
_NGRAM_HEADS = 16
_EMBEDDING_GAIN = 50  # Large embeddings give each token a route of its own.

Tensor = tuple[str, tuple[int, ...], Type]


def shrink(shape: Shape) -> Shape:
    """Returns a shape with the same kinds of layers in a few megabytes, for tests."""
    attention = {"heads": 2, "key_heads": 1, "state_heads": 8, "state_key_heads": 4}
    experts = {"experts": 4, "experts_used": 2, "expert_width": 256}
    sizes = {"vocabulary": 1024, "hidden": 256, "state_size": 32}
    sizes |= {"stream_rank": 32, "indexer_budget": 16, "ngram_buckets": 100}
    return replace(shape, layers=2, attention_interval=2, **sizes, **attention, **experts)


def write_gguf(path: Path, shape: Shape, experts: Type = Type.Q4_K, is_head: bool = False) -> None:
    tensors = list((_list_head if is_head else _list_tensors)(shape, experts))
    byte_counts = [
        math.prod(gguf.quant_shape_to_byte_shape(size, kind)) for _, size, kind in tensors
    ]
    require_space(path.parent, sum(byte_counts), "The model", "write fewer layers")
    out = gguf.GGUFWriter(path, shape.architecture)
    _add_settings(out, replace(shape, layers=shape.layers + is_head))
    if is_head:
        out.add_nextn_predict_layers(1)
    _add_tokenizer(out, shape.vocabulary)
    for (name, size, kind), nbytes in zip(tensors, byte_counts, strict=True):
        out.add_tensor_info(name, size, numpy.dtype(numpy.float32), nbytes, kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    random = numpy.random.default_rng(0)
    for tensor in tensors:
        out.write_tensor_data(_draw(*tensor, random))
    out.close()


def _list_tensors(shape: Shape, experts: Type) -> Iterator[Tensor]:
    yield "token_embd.weight", (shape.vocabulary, shape.hidden), Type.Q4_K
    if shape.is_qwen4:
        yield from _hyper_connection(shape, "output_hc", injects=False)
        rows = math.ceil(sum(_ngram_buckets(shape)) / 128) * 128
        row = shape.hidden // _NGRAM_HEADS
        yield "per_layer_token_embd.weight", (rows, row), Type.F32 if row % 32 else Type.Q5_0
    else:
        yield "output_norm.weight", (shape.hidden,), Type.F32
    yield "output.weight", (shape.vocabulary, shape.hidden), Type.Q6_K
    for layer in range(shape.layers):
        mixer = _attention(shape) if shape.has_attention(layer) else _delta_net(shape)
        tensors = [*_residual(shape), *mixer, *_mixture(shape, experts)]
        if shape.is_qwen4 and layer == _ngram_layer(shape):
            tensors += _ngram_mixer(shape)
        for name, size, kind in tensors:
            yield f"blk.{layer}.{name}", size, kind


def _list_head(shape: Shape, experts: Type) -> Iterator[Tensor]:
    """Yields Qwen3.5's MTP head, which is a layer with attention past the model's last."""
    norms = ("enorm", "hnorm", "shared_head_norm")
    tensors = [(f"nextn.{norm}.weight", (shape.hidden,), Type.F32) for norm in norms]
    joining = "nextn.eh_proj.weight", (shape.hidden, 2 * shape.hidden), Type.Q8_0
    layer = *_residual(shape), *_attention(shape), *_mixture(shape, experts)
    for name, size, kind in (*tensors, joining, *layer):
        yield f"blk.{shape.layers}.{name}", size, kind


def _residual(shape: Shape) -> Iterator[Tensor]:
    """Yields what lies between the residual stream and each half of a layer."""
    if shape.is_qwen4:
        yield from _hyper_connection(shape, "hc_attn")
        yield from _hyper_connection(shape, "hc_ffn")
        return
    for norm in ("attn_norm", "post_attention_norm" if shape.is_hybrid else "ffn_norm"):
        yield f"{norm}.weight", (shape.hidden,), Type.F32


def _hyper_connection(shape: Shape, name: str, injects: bool = True) -> Iterator[Tensor]:
    width, rank = shape.streams * shape.hidden, shape.stream_rank
    yield f"{name}_norm.weight", (width,), Type.F32
    if injects:
        yield f"{name}_down_inject.weight", (rank + shape.streams, width), Type.Q4_K
    else:
        yield f"{name}_down.weight", (rank, width), Type.Q4_K
    # llama-quantize takes Q5_0 where a row does not divide into Q4_K's blocks.
    yield f"{name}_up.weight", (width, rank), Type.Q5_0


def _ngram_mixer(shape: Shape) -> Iterator[Tensor]:
    hidden, width = shape.hidden, shape.streams * shape.hidden
    yield "ple_key.weight", (width, hidden), Type.Q4_K
    yield "ple_value.weight", (hidden, hidden), Type.Q4_K
    for norm in ("key", "query", "conv"):
        yield f"ple_norm_{norm}.weight", (width,), Type.F32
    yield "ple_conv1d.weight", (width, _CONVOLUTION_WIDTH), Type.F32


def _ngram_layer(shape: Shape) -> int:
    """Returns the layer that reads the n-gram table, which must be a recurrent one."""
    return 1 if min(shape.layers, shape.attention_interval) > 2 else 0


def _ngram_buckets(shape: Shape) -> list[int]:
    """Returns the rows of each head's part of the table, which are consecutive primes."""
    numbers = itertools.count(shape.ngram_buckets)
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(primes, _NGRAM_HEADS))


def _attention(shape: Shape) -> Iterator[Tensor]:
    hidden, head = shape.hidden, shape.head_size
    queries, keys = shape.heads * head, shape.key_heads * head
    # A hybrid's queries come with a gate of the same size.
    yield "attn_q.weight", (2 * queries if shape.is_hybrid else queries, hidden), Type.Q4_K
    yield "attn_k.weight", (keys, hidden), Type.Q4_K
    yield "attn_v.weight", (keys, hidden), Type.Q6_K
    yield "attn_q_norm.weight", (head,), Type.F32
    yield "attn_k_norm.weight", (head,), Type.F32
    yield "attn_output.weight", (hidden, queries), Type.Q4_K
    if shape.is_qwen4:
        # llama-quantize leaves these two as they are.
        yield "indexer.q_proj.weight", (shape.indexer_heads * head, hidden), Type.BF16
        yield "indexer.k_proj.weight", (head, hidden), Type.BF16
        yield "indexer.q_norm.weight", (head,), Type.F32
        yield "indexer.k_norm.weight", (head,), Type.F32


def _delta_net(shape: Shape) -> Iterator[Tensor]:
    hidden, heads = shape.hidden, shape.state_heads
    values = shape.state_size * heads
    mixed = 2 * shape.state_size * shape.state_key_heads + values
    if shape.is_qwen4:  # Its converter joins the matrices that have one input.
        yield "attn_qkv_gate.weight", (mixed + values, hidden), Type.Q4_K
        yield "ssm_beta_alpha.weight", (2 * heads, hidden), Type.Q4_K
    else:
        yield "attn_qkv.weight", (mixed, hidden), Type.Q4_K
        yield "attn_gate.weight", (values, hidden), Type.Q4_K
        yield "ssm_alpha.weight", (heads, hidden), Type.Q4_K
        yield "ssm_beta.weight", (heads, hidden), Type.Q4_K
    yield "ssm_a", (heads,), Type.F32
    yield "ssm_conv1d.weight", (mixed, _CONVOLUTION_WIDTH), Type.F32
    yield "ssm_dt.bias", (heads,), Type.F32
    yield "ssm_norm.weight", (shape.state_size,), Type.F32
    yield "ssm_out.weight", (hidden, values), Type.Q4_K


def _mixture(shape: Shape, kind: Type) -> Iterator[Tensor]:
    hidden, count, width = shape.hidden, shape.experts, shape.expert_width
    yield "ffn_gate_inp.weight", (count, hidden), Type.F32
    yield "ffn_gate_exps.weight", (count, width, hidden), kind
    yield "ffn_up_exps.weight", (count, width, hidden), kind
    yield "ffn_down_exps.weight", (count, hidden, width), kind
    if shape.is_hybrid:
        yield "ffn_gate_inp_shexp.weight", (hidden,), Type.F32
        yield "ffn_gate_shexp.weight", (width, hidden), Type.Q4_K
        yield "ffn_up_shexp.weight", (width, hidden), Type.Q4_K
        yield "ffn_down_shexp.weight", (hidden, width), Type.Q6_K


def _draw(
    name: str, size: tuple[int, ...], kind: Type, random: numpy.random.Generator
) -> numpy.ndarray:
    """Returns random weights. Quantized ones are raw bits under fixed scales, which is quick."""
    if kind == Type.F32:
        if "norm" in name:
            return numpy.ones(size, numpy.float32)
        if name.endswith("ssm_a"):
            return -random.uniform(0.01, 1, size).astype(numpy.float32)
        return random.standard_normal(size, numpy.float32) * (0.3 if "conv" in name else 0.02)
    if kind == Type.BF16:
        return gguf.quantize(random.standard_normal(size, numpy.float32) * 0.02, kind)
    stored = gguf.quant_shape_to_byte_shape(size, kind)
    words = random.bit_generator.random_raw(math.prod(stored) // 8)
    blocks = words.view(numpy.uint8).reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    gain = _EMBEDDING_GAIN if name.startswith("token_embd") else 1
    for offset, scale in SCALES[kind].items():
        blocks.view(numpy.float16)[:, offset // 2] = scale * gain
    return blocks.reshape(stored)


def _add_settings(out: gguf.GGUFWriter, shape: Shape) -> None:
    out.add_block_count(shape.layers)
    out.add_context_length(131072)
    out.add_embedding_length(shape.hidden)
    out.add_head_count(shape.heads)
    out.add_head_count_kv(shape.key_heads)
    out.add_key_length(shape.head_size)
    out.add_value_length(shape.head_size)
    out.add_rope_freq_base(1e7)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_expert_count(shape.experts)
    out.add_expert_used_count(shape.experts_used)
    out.add_expert_feed_forward_length(shape.expert_width)
    if not shape.is_hybrid:
        out.add_feed_forward_length(3 * shape.hidden)
        return
    out.add_expert_shared_feed_forward_length(shape.expert_width)
    out.add_ssm_conv_kernel(_CONVOLUTION_WIDTH)
    out.add_ssm_state_size(shape.state_size)
    out.add_ssm_group_count(shape.state_key_heads)
    out.add_ssm_time_step_rank(shape.state_heads)
    out.add_ssm_inner_size(shape.state_size * shape.state_heads)
    out.add_uint32(f"{shape.architecture}.full_attention_interval", shape.attention_interval)
    out.add_rope_dimension_count(64)
    out.add_rope_dimension_sections([11, 11, 10, 0])
    if shape.is_qwen4:
        _add_qwen4_settings(out, shape)


def _add_qwen4_settings(out: gguf.GGUFWriter, shape: Shape) -> None:
    numbers = {
        "hyper_connection.count": shape.streams,
        "hyper_connection.low_rank": shape.stream_rank,
        "attention.indexer.head_count": shape.indexer_heads,
        "attention.indexer.key_length": shape.head_size,
        "attention.indexer.top_k": shape.indexer_budget,
        "embedding_length_per_layer_input": shape.hidden // _NGRAM_HEADS,
        "ple.ngram_size": len(_NGRAM_MULTIPLIERS),
        "ple.heads_per_ngram": _NGRAM_HEADS // (len(_NGRAM_MULTIPLIERS) - 1),
        "ple.conv_kernel": _CONVOLUTION_WIDTH,
        "ple.eos_token_id": shape.vocabulary - 1,
    }
    for key, number in numbers.items():
        out.add_uint32(f"qwen4exp.{key}", number)
    ratios = [_POOLED_KEYS if shape.has_attention(layer) else 0 for layer in range(shape.layers)]
    out.add_array("qwen4exp.attention.compress_ratios", ratios)
    out.add_array("qwen4exp.ple.layers", [_ngram_layer(shape)])
    buckets = _ngram_buckets(shape)
    hashing = {
        "layer_multipliers": list(_NGRAM_MULTIPLIERS),
        "head_offsets": [0, *itertools.accumulate(buckets[:-1])],
        "head_vocab_sizes": buckets,
    }
    for key, values in hashing.items():
        types = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
        out.add_key_value(f"qwen4exp.ple.{key}", values, *types)


def _add_tokenizer(out: gguf.GGUFWriter, size: int) -> None:
    """Adds a token for each byte, and made-up words for the rest of the vocabulary."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, printable), *(chr(256 + n) for n in range(256 - len(printable))), "ĠĠ"]
    tokens += [f"Ġw{n}" for n in range(size - len(tokens) - 2)]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("qwen2")
    out.add_token_list([*tokens, "<|im_start|>", "<|im_end|>"])
    out.add_token_types([gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL] * 2)
    out.add_token_merges(["Ġ Ġ"])
    out.add_eos_token_id(size - 1)
    out.add_add_bos_token(False)
    out.add_chat_template(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, help="default: as many as the real model has")
    parser.add_argument("--experts", default="Q4_K", choices=[kind.name for kind in SCALES])
    parser.add_argument("--head", action="store_true", help="write only the model's MTP head")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    if arguments.head and (shape.is_qwen4 or not shape.is_hybrid):
        parser.error("--head is only for qwen3.5-35b-a3b")
    if arguments.layers is not None:
        if arguments.layers < 1:
            parser.error("--layers must be at least 1")
        shape = replace(shape, layers=arguments.layers)
    try:
        write_gguf(arguments.path, shape, Type[arguments.experts], arguments.head)
    except (OffloadError, OSError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
