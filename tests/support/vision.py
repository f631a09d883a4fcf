"""Tiny vision-language models with their processors, pictures, and transformers' own logits."""

import base64
import io
import json
import lzma
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from support.gguf_cases import fill_by_name
from support.versions import require_type
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from offload.chat.image_marks import image_part
from offload.integrations.processors import for_images_only

SAMPLES = Path(__file__).parents[1] / "loading" / "mmproj" / "samples"
VOCABULARY = 320
# These have GGUF samples, which tests/loading/mmproj/make_samples.py has llama.cpp convert.
CONVERTED = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp")
CONVERTED += ("gemma3", "gemma4", "gemma4-small", "idefics3")

_QWEN = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
_GEMMA = ("<start_of_image>", "<end_of_image>", "<image_soft_token>")
_GEMMA4 = ("<|image>", "<image|>", "<|image|>", "<|audio>", "<audio|>", "<|audio|>", "<|video|>")
_IDEFICS = ("<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>")
_SPECIAL = ["<pad>", "<s>", "</s>", "<|im_start|>", *_QWEN, *_GEMMA, *_GEMMA4, *_IDEFICS]
_SPECIAL += ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
_ID = {token: index for index, token in enumerate(_SPECIAL)}
# As SmolVLM's does, it opens a turn otherwise if that begins with an image.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{% if m.content is string %}: {{ m.content }}"
    "{% else %}{{ ':' if m.content[0].type == 'image' else ': ' }}{% for p in m.content %}"
    "{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
_TEXT = {
    **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "head_dim": 16},
    **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 2048},
}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
_INTERLEAVED = {"rope_parameters": _AXES | {"mrope_interleaved": True}}
_HYBRID = {
    **{"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "rope_parameters": _AXES | {"mrope_interleaved": True, "partial_rotary_factor": 0.5},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 32}
_QWEN4 = {
    **{"layer_types": ["linear_attention", "indexed_attention"], "output_gate_type": "sigmoid"},
    **{"hc_count": 2, "hc_lowrank": 32, "indexer_n_heads": 4, "indexer_kv_heads": 1},
    **{"indexer_head_dim": 16, "indexer_budget": 512, "indexer_compress_ratio": 2},
    **{"ple_layer_ids": [1], "ple_embed_dim": 128, "heads_per_ngram": 2, "seed": 7},
    **{"ngram_vocab_size_base": 50, "split_ngram_parts": 2},
}
_SIGLIP = {
    **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "image_size": 32, "patch_size": 4},
}
_NORMAL = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.25, 0.5]}


def _qwen(text, tower=None):
    vision = {
        **{"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2},
        **{"patch_size": 16, "out_hidden_size": 32, "num_position_embeddings": 16},
    }
    names = ("vision_start", "vision_end", "image", "video")
    ids = {f"{name}_token_id": _ID[token] for name, token in zip(names, _QWEN, strict=True)}
    config = {"text_config": _TEXT | text, "vision_config": vision | (tower or {}), **ids}
    images = {"patch_size": 16, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}
    return config, "Qwen3VL", "Qwen2VL", images, {}, "".join(_QWEN[i] for i in (0, 2, 1))


def _gemma4(text, tower):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 300}
    sizes = {"global_head_dim": 16, "vocab_size_per_layer_input": VOCABULARY}
    vision = {
        **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "patch_size": 4},
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16},
        "position_embedding_size": 96,
    }
    config = {
        **{"text_config": _TEXT | layers | sizes | text, "vision_config": vision | tower},
        **{"boi_token_id": _ID["<|image>"], "eoi_token_id": _ID["<image|>"]},
        **{f"{each}_token_id": _ID[f"<|{each}|>"] for each in ("image", "audio", "video")},
    }
    return config, "Gemma4", "Gemma4", {"patch_size": 4}, {}, "<|image|>"


# The config, the names of the processor and its image processor, the settings of those two in the
# other order, and what the template writes for an image.
_MODELS = {
    "qwen3_vl": _qwen(_INTERLEAVED, {"deepstack_visual_indexes": [1, 2]}),
    "qwen3_vl_moe": _qwen(_INTERLEAVED | _EXPERTS, {"deepstack_visual_indexes": [1]}),
    "qwen2_5_vl": _qwen({"rope_parameters": _AXES}, {"fullatt_block_indexes": [1]}),
    "qwen3_5": _qwen(_HYBRID),
    "qwen3_5_moe": _qwen(_HYBRID | _SHARED),
    "qwen4_exp": _qwen(_HYBRID | _SHARED | _QWEN4),
    "gemma3": (
        {
            "text_config": _TEXT
            | {"num_hidden_layers": 6, "sliding_window": 24}
            | {"query_pre_attn_scalar": 16},
            "vision_config": _SIGLIP | {"vision_use_head": False},
            "mm_tokens_per_image": 16,
            **{"boi_token_index": _ID[_GEMMA[0]], "eoi_token_index": _ID[_GEMMA[1]]},
            "image_token_index": _ID[_GEMMA[2]],
        },
        *("Gemma3", "Gemma3", {"size": {"height": 32, "width": 32}, "image_seq_length": 16}),
        *({"image_seq_length": 16}, _GEMMA[0]),
    ),
    "gemma4": _gemma4(
        {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        {"standardize": True},
    ),
    "gemma4-small": _gemma4({"hidden_size_per_layer_input": 8}, {"use_clipped_linears": True}),
    "idefics3": (
        {
            # The published config has a setting that Llama's class has not.
            "text_config": _TEXT | {"model_type": "llama", "is_decoder": False},
            "vision_config": _SIGLIP,
            **{"scale_factor": 4, "image_token_id": _ID["<image>"], "pad_token_id": 0},
        },
        *("Idefics3", "Idefics3"),
        {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        *({"image_seq_len": 4}, "<image>"),
    ),
    "llava": (
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _SIGLIP | {"model_type": "clip_vision_model", "patch_size": 8},
            "image_token_index": _ID["<image>"],
        },
        *("Llava", "CLIP", {"size": {"shortest_edge": 32}, "crop_size": 32}),
        {"patch_size": 8, "vision_feature_select_strategy": "default"}
        | {"num_additional_image_tokens": 1},
        "<image>",
    ),
}
NAMES = tuple(_MODELS)


def tiny_tokenizer(name):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*_SPECIAL, *letters, "ĊĊ"]
    tokens += [f"<{index}>" for index in range(len(tokens), VOCABULARY)]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    kinds = ("boi", "eoi", "image", "boa", "eoa", "audio", "video")
    own = zip(kinds, {"gemma3": _GEMMA, "gemma4": _GEMMA4}.get(name[:6], ()), strict=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        **{"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"},
        extra_special_tokens={f"{kind}_token": token for kind, token in own},
        chat_template=_TEMPLATE.replace("IMAGE", _MODELS[name][-1]),
    )


def tiny_pair(name, **tower):
    """Returns a model and its processor. The weights depend only on their names."""
    require_type(model_type := name.partition("-")[0])
    config, kind, of_images, image_settings, settings, _ = _MODELS[name]
    config = {key: dict(each) if isinstance(each, dict) else each for key, each in config.items()}
    config["vision_config"] |= tower
    config = transformers.CONFIG_MAPPING[model_type](**config)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, experts_implementation="eager"
    )
    fill_by_name(dict(model.named_parameters()))
    fill_by_name({key: each for key, each in model.named_buffers() if ".std_" in key})
    for key, each in model.named_buffers():
        if key.endswith(("put_min", "put_max")):
            each.fill_(1.5 if key.endswith("max") else -1.25)
    normal = {} if model_type == "gemma4" else _NORMAL
    images = getattr(transformers, f"{of_images}ImageProcessorPil")(**image_settings, **normal)
    kind, absent = for_images_only(getattr(transformers, f"{kind}Processor"))
    processor = kind(image_processor=images, tokenizer=tiny_tokenizer(name), **absent, **settings)
    return model.eval().requires_grad_(False), processor


def write_pair(folder, name, **tower):
    model, processor = tiny_pair(name, **tower)
    model.save_pretrained(folder)
    processor.tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    settings = _MODELS[name][4] | {"processor_class": type(processor).__name__}
    (Path(folder) / "processor_config.json").write_text(json.dumps(settings))
    return model, processor


def write_samples(folder, name):
    """Unpacks llama.cpp's two files for this model, and returns the path of the text model's."""
    for each in (f"{name}.gguf", f"mmproj-{name}.gguf"):
        (folder / each).write_bytes(lzma.decompress((SAMPLES / f"{each}.xz").read_bytes()))
    return folder / f"{name}.gguf"


def picture(seed, width=120, height=70):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    data = data if isinstance(data, bytes) else saved(data)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def said(*pieces, role="user"):
    """Returns a message of texts and pictures, as a client sends it."""
    parts = [
        {"type": "text", "text": e} if isinstance(e, str) else image_part(data_url(e))
        for e in pieces
    ]
    return {"role": role, "content": parts}


def their_inputs(processor, *pieces):
    """Returns what transformers' processor makes of a user's turn of texts and pictures."""
    parts = [
        {"type": "text", "text": e} if isinstance(e, str) else {"type": "image"} for e in pieces
    ]
    chat = [{"role": "user", "content": parts}]
    text = processor.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    pictures = [each for each in pieces if not isinstance(each, str)]
    options = {"add_special_tokens": False, "return_tensors": "pt"}
    return dict(processor(images=pictures or None, text=[text], **options))


@torch.no_grad()
def their_logits(model, inputs, answer):
    """Returns the logits before each token of the answer, from one pass over everything."""
    inputs, more = dict(inputs), torch.tensor([answer[:-1]], dtype=torch.long)
    inputs.pop("attention_mask")
    for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], more * (name == "input_ids")], 1)
    return model(**inputs).logits[0, -len(answer) :]
