"""Tiny random checkpoints of any architecture, written by transformers."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedConfig

VOCABULARY = 200

_SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim emb_dim "
    "projection_dim attention_hidden_size out_hidden_size lru_width",
    96: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim dff "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts",
    16: "head_dim d_kv",
    8: "rotary_dim",
    24: "sliding_window",
    VOCABULARY: "vocab_size",
}


def by_name(sizes):
    return {name: size for size, names in sizes.items() for name in names.split()}


_SETTINGS = by_name(_SIZES)


def _shrink(config, refine):
    settings = {}
    for name, value in config.to_dict().items():
        if isinstance(child := vars(config).get(name), PreTrainedConfig):
            settings[name] = _shrink(child, refine) | {"model_type": child.model_type}
        elif name in _SETTINGS and type(value) is int:
            settings[name] = _SETTINGS[name]
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            settings[name] = {"pad": 0, "bos": 1, "eos": 2, "dec": 1}.get(name[:3], 3)
    return settings | refine(config)


def tiny_config(model_type, refine=lambda config: {}, **overrides):
    """`refine` gives more settings for the default config, and for each of its parts."""
    is_named = isinstance(model_type, str)
    config_class = transformers.CONFIG_MAPPING[model_type] if is_named else model_type
    settings = _shrink(config_class(), refine)
    for name, value in copy.deepcopy(overrides).items():
        is_child = isinstance(value, dict) and name in config_class.sub_configs
        settings[name] = settings.get(name, {}) | value if is_child else value
    return config_class(**settings)


def write_tiny(folder, model_type="llama", auto="CausalLM", dtype=torch.bfloat16, **overrides):
    """Returns the class. Norms and biases are made random too, so that a lost one shows."""
    torch.manual_seed(0)
    auto_class = getattr(transformers, f"AutoModelFor{auto}" if auto else "AutoModel")
    model = auto_class.from_config(tiny_config(model_type, **overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    model.to(dtype).save_pretrained(folder)
    return type(model)


def token_ids(batch=1, length=12, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(4, VOCABULARY, (batch, length), generator=generator)


def relative_error(ours, reference):
    assert ours.shape == reference.shape
    return ((ours.double() - reference.double()).abs().max() / reference.abs().max()).item()


def write_tokenizer(folder):
    """One token for each of the first characters of Latin-1."""
    names = ["<pad>", "<s>", "</s>", "<unk>", *map(chr, range(VOCABULARY - 4))]
    tokenizer = Tokenizer(
        models.BPE({name: i for i, name in enumerate(names)}, [], unk_token="<unk>")
    )
    tokenizer.decoder = decoders.Fuse()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, **special
    ).save_pretrained(folder)
