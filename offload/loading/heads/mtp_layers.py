"""The layer of a multi-token-prediction (MTP) head, its config, and what it reads of its target."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import modeling_layers

from offload.graph.taps import Sink, tap_input, tap_output
from offload.loading.heads.model import Link, fill, listed_tokens, make_head

# The models whose head is one of their own layers with attention, fed by their last hidden state.
MODEL_TYPES = (
    *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
    *("qwen4_text", "qwen4_moe_text", "qwen4_exp_text"),
    *("deepseek_v3", "deepseek_v32", "deepseek_v4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
)
MIXER = "hyper_connection_mixer"  # Qwen4 has it in the place of a final norm.
_MERGER = "hc_head"  # DeepSeek-V4 merges its streams with it, before the final norm.


def has_mtp_modules() -> bool:
    """Older versions of transformers have none."""
    return hasattr(modeling_layers, "MtpLayer")


def head_config(target: Any) -> Any:
    """Returns the config of a model of one layer, which is like the head's."""
    config = copy.deepcopy(target.get_text_config(decoder=True))
    kinds = getattr(config, "layer_types", None) or []
    attention = [each for each in kinds if each != "linear_attention"]
    config.num_mtp_layers = 1
    config.mtp_layer_types = (getattr(config, "mtp_layer_types", None) or attention[::-1])[:1]
    config.mtp_mlp_layer_types = ["sparse"]
    if config.model_type == "deepseek_v4":  # Its head compresses no keys, and routes by state.
        config.mtp_layer_types, config.mtp_mlp_layer_types = ["sliding_attention"], ["moe"]
    config = config.get_mtp_config()
    for name, value in {"indexer_types": ["full"], "mlp_only_layers": []}.items():
        if hasattr(config, name):
            setattr(config, name, value)
    config.vocab_size, config.tie_word_embeddings = listed_tokens(config.vocab_size), False
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    return config


class StreamsLayer(nn.Module):
    """The MTP layer of a model with hyper-connections, which joins the token to each stream. Unlike
    transformers', it returns the streams unmixed, as its next step needs them, and takes a GGUF
    file's two projections as one."""

    def __init__(
        self, size: int, block: nn.Module, enorm: nn.Module, hnorm: nn.Module, is_joined: bool
    ) -> None:
        super().__init__()
        self.size, self.is_joined = size, is_joined
        self.mtp_block, self.enorm, self.hnorm = block, enorm, hnorm
        if is_joined:
            self.eh_proj = nn.Linear(2 * size, size, bias=False)
        else:
            self.e_proj, self.h_proj = (nn.Linear(size, size, bias=False) for _ in range(2))

    def forward(
        self, hidden_states: torch.Tensor, previous_hidden_state: torch.Tensor, **given: Any
    ) -> Any:
        """The decoder has repeated the embedding for each stream. DeepSeek-V4 gives the streams an
        axis, and Qwen4 lays them end to end."""
        shape = hidden_states.shape
        token = self.enorm(hidden_states.flatten(2)[..., : self.size]).unsqueeze(-2)
        streams = self.hnorm(previous_hidden_state.reshape(shape))
        streams = streams.reshape(*shape[:2], -1, self.size)
        if self.is_joined:
            streams = self.eh_proj(torch.cat([token.expand_as(streams), streams], -1))
        else:
            streams = self.h_proj(streams) + self.e_proj(token)
        return self.mtp_block(streams.reshape(shape), **given)


def make_mtp_head(
    model: Any, joining: Mapping[str, torch.Tensor], vocabulary: int, owner: str
) -> None:
    """`joining` has the norms and the projection that join a token to the state before it."""
    config, decoder, block = model.config, model.model, model.model.layers[0]
    size, mixer = config.hidden_size, getattr(decoder, MIXER, None)
    streams = getattr(config, "hc_count", None) or getattr(config, "hc_mult", None)
    norm_class: Any = type(mixer.hc_norm if mixer else decoder.norm)
    norm = partial(norm_class, eps=config.rms_norm_eps)
    with torch.device("meta"):
        layer: nn.Module
        if streams:
            hnorm = norm(streams * size, group_size=size) if mixer else norm(size)
            layer = StreamsLayer(size, block, norm(size), hnorm, "eh_proj.weight" in joining)
        else:
            own_block: Any = lambda *_: block  # noqa: E731
            layer = modeling_layers.MtpLayer(config, own_block, norm_class, 0, use_post_norm=False)
    fill(layer, joining, model.dtype, owner)
    if merger := getattr(decoder, _MERGER, None):  # It becomes a part of the final norm.
        decoder.norm = nn.Sequential(nn.Unflatten(-1, (config.hc_mult, size)), merger, decoder.norm)
        setattr(decoder, _MERGER, nn.Flatten(2))
    link = Link(_find_taps, size * (streams or 1), vocabulary, feeds_normed=not streams)
    make_head(model, layer, MIXER if mixer else "norm", link)


def _find_taps(target: Any) -> list[Callable[[Sink], object]]:
    decoder = target.get_decoder()
    if merger := getattr(decoder, MIXER, None) or getattr(decoder, _MERGER, None):
        return [partial(tap_input, merger)]
    return [partial(tap_output, decoder.norm)]
