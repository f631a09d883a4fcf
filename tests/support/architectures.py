"""Architectures to test, each with its settings and a maker of inputs."""

import torch
from support.tiny import token_ids

DECODERS = (
    "apertus bloom codegen cohere cohere2 ctrl exaone4 falcon moshi gemma gemma2 gemma3_text "
    "glm4 gpt2 gpt_bigcode gpt_neox gptj granite lfm2 llama mamba mistral mpt olmo2 olmo3 "
    "openai-gpt opt persimmon phi phi3 qwen2 qwen3 rwkv smollm3 stablelm starcoder2 xglm"
)
EXPERTS = "mixtral qwen3_moe gpt_oss llama4_text"
IMAGE = {"image_size": 32, "patch_size": 8}
QWEN_VL = {
    "text_config": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    },
    "vision_config": {"patch_size": 4},
    "image_token_id": 199,
}


def text():
    ids = token_ids(2, 40) % 190 + 4
    mask = torch.ones_like(ids)
    mask[1, :5] = 0
    return {"input_ids": ids, "attention_mask": mask}


def pair():
    return text() | {"decoder_input_ids": token_ids(2, 5)}


def image(side=32):
    return {"pixel_values": torch.randn(2, 3, side, side)}


def text_with_image(token, count, **others):
    ids = token_ids(1, 24) % 190 + 4
    ids[0, 2 : 2 + count] = token
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **others}


def llava_inputs():
    return text_with_image(199, 16, pixel_values=torch.randn(1, 3, 32, 32))


def qwen_vl_inputs():
    grid = torch.tensor([[1, 4, 4]])
    inputs = text_with_image(199, 4, pixel_values=torch.randn(16, 96), image_grid_thw=grid)
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == 199).int()}


CASES = [
    *((name, "CausalLM", {}, text) for name in f"{DECODERS} {EXPERTS}".split()),
    *(
        (name, "Seq2SeqLM", {"decoder_start_token_id": 0}, pair)
        for name in ("t5", "mt5", "bart", "marian", "pegasus", "m2m_100")
    ),
    *(
        (name, "MaskedLM", {}, text)
        for name in ("bert", "roberta", "albert", "deberta-v2", "modernbert", "nomic_bert")
    ),
    *((name, "ImageClassification", IMAGE, image) for name in ("vit", "beit", "dinov2")),
    ("resnet", "ImageClassification", {"hidden_sizes": [16, 32, 32, 64], "depths": [1] * 4}, image),
    (
        "convnext",
        "ImageClassification",
        {"hidden_sizes": [16, 32, 32, 64], "depths": [1] * 4},
        image,
    ),
    (
        "swin",
        "ImageClassification",
        {"image_size": 32, "depths": [1, 1], "num_heads": [2, 4], "window_size": 2},
        image,
    ),
    ("wav2vec2", "CTC", {"conv_dim": [32] * 7}, lambda: {"input_values": torch.randn(1, 4000)}),
    (
        "whisper",
        "SpeechSeq2Seq",
        {"max_source_positions": 20, "begin_suppress_tokens": None},
        lambda: {"input_features": torch.randn(2, 80, 40), "decoder_input_ids": token_ids(2, 3)},
    ),
    ("clip", "", {"vision_config": IMAGE}, lambda: text() | image()),
    ("llava", "ImageTextToText", {"vision_config": IMAGE, "image_token_index": 199}, llava_inputs),
    ("qwen2_vl", "ImageTextToText", QWEN_VL, qwen_vl_inputs),
]
