"""Reads how an embedding model turns its tokens' states into one vector.

sentence-transformers stores that as a list of modules in modules.json, each with a folder.
"""

import inspect
import json
from collections.abc import Callable
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, normalize
from transformers import AutoModel

from offload.base.errors import CheckpointError
from offload.loading.architecture import resolve_class
from offload.loading.failures import failing_as
from offload.loading.source import Source
from offload.storage.folder import Folder

Step = Callable[[torch.Tensor], torch.Tensor]

MODULES = "modules.json"


def _weighted_mean(states: torch.Tensor) -> torch.Tensor:
    weights = torch.arange(1, len(states) + 1, dtype=states.dtype)
    return weights @ states / weights.sum()


# Each mode has its name, the flag that older configs have for it, and its function. The vectors of
# several flags are joined in this order.
_MODES: dict[str, tuple[str, Step]] = {
    "cls": ("cls_token", lambda states: states[0]),
    "max": ("max_tokens", lambda states: states.amax(0)),
    "mean": ("mean_tokens", lambda states: states.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda e: e.sum(0) / len(e) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda states: states[-1]),
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


def network_class(source: Source) -> Any:
    """Returns the class of the model without any head. BERT's has a pooler of its own, which is not
    used here, and which a checkpoint that was saved with a head may lack."""
    trusts_code = bool(source.options.trust_remote_code)
    found, _ = resolve_class(source.folder, source.config, AutoModel, trusts_code)
    has_pooler = any("pooler." in name for name in source.checkpoint.tensors)
    if has_pooler or "add_pooling_layer" not in inspect.signature(found).parameters:
        return AutoModel
    without_pooler = partialmethod(found.__init__, add_pooling_layer=False)
    return type(
        found.__name__, (found,), {"__init__": without_pooler, "__module__": found.__module__}
    )


class Pooling:
    """An embedding model's settings for its input, and the steps that follow its network."""

    def __init__(self, folder: Folder) -> None:
        """Raises CheckpointError for a module that is not known."""
        self._folder = folder
        with failing_as(f"The embedding modules of {folder.name} cannot be read"):
            modules = self._read(MODULES)
            kinds = [each["type"].rpartition(".")[2] for each in modules]
            if kinds[:2] != ["Transformer", "Pooling"] or modules[0]["path"]:
                raise self._unsupported(f"the modules {', '.join(kinds)}")
            later = zip(kinds[1:], modules[1:], strict=True)
            own = self._read("sentence_bert_config.json", {})
            self.most_tokens: int | None = own.get("max_seq_length")
            self._lowers = bool(own.get("do_lower_case"))
            shared = self._read("config_sentence_transformers.json", {})
            self._prompt = shared.get("prompts", {}).get(shared.get("default_prompt_name"), "")
            self._steps = [self._step(kind, each["path"]) for kind, each in later]

    def prepare(self, text: str) -> str:
        """Returns a text as the model is to read it, after its default prompt."""
        text = f"{self._prompt}{text}"
        return text.lower() if self._lowers else text

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        """Returns the vector of one text, given the states of its tokens without any padding."""
        vector = states.float().cpu()
        for step in self._steps:
            vector = step(vector)
        return vector

    def _step(self, kind: str, path: str) -> Step:
        if kind == "Normalize":
            return partial(normalize, dim=0)
        if kind == "Pooling":
            return self._pool(self._read(f"{path}/config.json"))
        if kind == "Dense":
            return self._dense(path)
        raise self._unsupported(f"a module of the type {kind}")

    def _pool(self, config: dict[str, Any]) -> Step:
        flagged = [name for name, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
        names = config.get("pooling_mode") or flagged or "mean"
        names = [names] if isinstance(names, str) else names
        if unknown := set(names) - _MODES.keys():
            raise self._unsupported(f"the pooling mode {min(unknown)}")
        if self._prompt and not config.get("include_prompt", True):
            raise self._unsupported("a prompt that its pooling leaves out")
        return lambda states: torch.cat([_MODES[name][1](states) for name in names])

    def _dense(self, path: str) -> Step:
        config = self._read(f"{path}/config.json")
        name = config.get("activation_function", "Tanh").rpartition(".")[2]
        if name not in _ACTIVATIONS:
            raise self._unsupported(f"the activation {name}")
        weights = {
            k: e.float() for k, e in load_file(self._fetch(f"{path}/model.safetensors")).items()
        }
        is_plain = config.get("module_input_name", "sentence_embedding") == "sentence_embedding"
        if config.get("use_residual") or not is_plain:
            raise self._unsupported("a dense layer that is not a plain one")
        activation: Step = getattr(torch.nn, name)()
        weight, bias = weights["linear.weight"], weights.get("linear.bias")
        return lambda vector: activation(linear(vector, weight, bias))

    def _read(self, filename: str, default: Any = None) -> Any:
        if default is not None and self._folder.fetch(filename) is None:
            return default
        return json.loads(self._fetch(filename).read_bytes())

    def _fetch(self, filename: str) -> Path:
        if ".." in filename.split("/") or filename.startswith("/"):
            raise self._unsupported(f"a module outside its folder, at {filename}")
        if (path := self._folder.fetch(filename)) is None:
            raise self._folder.missing(filename)
        return path

    def _unsupported(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self._folder.name} has {what}, which offload cannot embed with.")
