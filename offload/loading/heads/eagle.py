"""EAGLE-3 drafters: one Llama layer that reads the inputs of three of its target's layers."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from offload.base.errors import CheckpointError, UsageError
from offload.config import Options
from offload.graph.taps import Sink, tap_input
from offload.loading.failures import failing_as
from offload.loading.heads.model import Link, fill, make_head
from offload.loading.heads.source import JOINING, HeadSource
from offload.loading.source import Source
from offload.storage.assembly import read_extent
from offload.storage.files import StoredTensor
from offload.storage.folder import Folder

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_WIDE = tuple(f"self_attn.{each}_proj.weight" for each in "qkv")  # They take two vectors.


class EagleLayer(nn.Module):
    """Attention takes a token's embedding beside the state before it, which is the residual."""

    def __init__(self, block: Any, config: Any, state_size: int, settings: dict[str, Any]) -> None:
        super().__init__()
        norm_class: Any = type(block.input_layernorm)
        norm = partial(norm_class, eps=config.rms_norm_eps)
        self.size = size = config.hidden_size
        self.adds_normed = bool(settings.get("norm_before_residual"))
        self.input_norm = norm(state_size) if settings.get("norm_before_fc") else nn.Identity()
        self.fc, self.hidden_norm = nn.Linear(state_size, size, bias=False), norm(size)
        for name, child in block.named_children():
            self.add_module(name, child)
        for name in _WIDE:
            linear: Any = self.get_submodule(name.removesuffix(".weight"))
            linear.weight = nn.Parameter(torch.empty(linear.out_features, 2 * size))
            linear.in_features = 2 * size

    def forward(
        self: Any, hidden_states: torch.Tensor, previous_hidden_state: torch.Tensor, **given: Any
    ) -> torch.Tensor:
        state = previous_hidden_state
        if state.shape[-1] != self.size:  # It is the target's, and not this layer's own.
            state = self.fc(self.input_norm(state))
        normed = self.hidden_norm(state)
        joined = torch.cat([self.input_layernorm(hidden_states), normed], -1)
        state = (normed if self.adds_normed else state) + self.self_attn(joined, **given)[0]
        return state + self.mlp(self.post_attention_layernorm(state))


class EagleSource(HeadSource):
    """What the two kinds of files have in common."""

    _token_table: StoredTensor | None  # the tensor d2t

    def __init__(self, folder: Folder, target: Source, options: Options) -> None:
        Source.__init__(self, folder, options)
        self._target = target.config.get_text_config(decoder=True)
        self._refusal = f"{folder.name} cannot draft for {target.name}"

    @abstractmethod
    def _token_of(self, index: int, entry: int) -> int:
        """Returns the target's token for a logit, given that logit's entry in d2t."""

    def _configure(self, settings: dict[str, Any]) -> None:
        """Takes the settings as a drafter's config.json has them."""
        self._settings = settings
        self._require_known()
        own = {"vocab_size": settings["draft_vocab_size"] or self._target.vocab_size}
        own |= {"tie_word_embeddings": False, "auto_map": None, "architectures": None}
        own |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
        # Many were trained on short texts and say so, but their positions are only rotary.
        own["max_position_embeddings"] = self._target.max_position_embeddings
        with failing_as(f"{self.name} has no usable config"):
            self.config = transformers.LlamaConfig.from_dict(settings | own)
        self.model_class = transformers.LlamaForCausalLM

    def _require_known(self) -> None:
        settings, target = self._settings, self._target
        known = {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "quantization_config": None,
            "vocab_size": target.vocab_size,
            "target_hidden_size": target.hidden_size,
        }
        for key, value in known.items():
            if settings.get(key) not in (None, value):
                raise UsageError(f"{self._refusal}: its {key} is {settings[key]!r}, not {value!r}.")
        if LAYER_IDS in (settings.get("eagle_config") or ()) and not settings.get(LAYER_IDS):
            raise UsageError(
                f"{self._refusal}: trainers count the layers in eagle_config in different ways. "
                f"List those whose inputs it reads as {LAYER_IDS}, at the top of its config.json."
            )
        count = target.num_hidden_layers
        self._layers = layers = settings.get(LAYER_IDS) or [2, count // 2, count - 3]
        is_valid = isinstance(layers, list) and all(each in range(count) for each in layers)
        if not is_valid or len(layers) < 2 or layers != sorted(layers):
            raise UsageError(f"{self._refusal}, which has {count} layers: it reads {layers}.")
        if getattr(target, "hc_count", None) or getattr(target, "hc_mult", None):
            raise UsageError(f"{self._refusal}, whose layers have several residual streams.")

    def _with_stand_ins(self, made: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Sets the wide matrices aside, and adds tensors that only an ordinary model needs."""
        for name in _WIDE:
            if (wide := made.get(usual := f"model.layers.0.{name}")) is not None:
                made[JOINING + name], made[usual] = wide, wide[..., : self.config.hidden_size]
        if "lm_head.weight" in made:
            made["model.embed_tokens.weight"] = made["lm_head.weight"].detach()
        return made

    def _make_head(self, model: Any, joining: dict[str, torch.Tensor]) -> None:
        target, config = self._target, model.config
        state_size, table = len(self._layers) * target.hidden_size, None
        own_table = joining.pop("embed_tokens.weight", None)
        with torch.device("meta"):
            layer = EagleLayer(model.model.layers[0], config, state_size, self._settings)
            if config.hidden_size != target.hidden_size:
                table = nn.Embedding(target.vocab_size, config.hidden_size)
        fill(layer, joining, model.dtype, self.name)
        if table:
            fill(table, {} if own_table is None else {"weight": own_table}, model.dtype, self.name)
        taps = partial(_find_taps, self._layers)
        make_head(
            model, layer, "norm", Link(taps, state_size, target.vocab_size, False, self._ids())
        )
        model.embeddings = table

    def _ids(self) -> tuple[int, ...] | None:
        """Returns the target's token for each logit."""
        count, vocabulary = self.config.vocab_size, self._target.vocab_size
        if (stored := self._token_table) is None and count == vocabulary:
            return None
        if not stored or (stored.encoding, stored.shape) != (torch.int64, (count,)):
            raise CheckpointError(f"{self.name} needs the tensor d2t, of {count} 64-bit integers.")
        entries = read_extent(stored.extent).view("i8").tolist()
        ids = tuple(map(self._token_of, range(count), entries))
        if min(ids) < 0 or max(ids) >= vocabulary or len(set(ids)) < count:
            raise CheckpointError(f"{self._refusal}: its d2t does not fit the vocabulary.")
        return ids


def _find_taps(layers: list[int], target: Any) -> list[Callable[[Sink], object]]:
    if not (blocks := getattr(target.get_decoder(), "layers", None)):
        raise UsageError(f"offload cannot find the layers of {type(target).__name__} for EAGLE-3.")
    return [partial(tap_input, blocks[index]) for index in layers]
