"""Prepares a stored LoRA adapter to be trained further."""

import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from offload.base.errors import CheckpointError, UsageError
from offload.loading.adapter_files import WEIGHTS, AdapterFiles
from offload.training.adapters import (
    explained,
    read_adapter_config,
    require_peft,
    require_rows_for_tokens,
    with_usual_end_tokens,
)
from offload.training.lora.new import spell_out_targets
from offload.training.lora.targets import adaptable_matrices

# With these, an adapter holds more than LoRA's factors, or needs the weights to be made.
_REFUSED_SETTINGS = ("modules_to_save", "trainable_token_indices", "layer_replication", "use_dora")
# The other ways to start an adapter also change the weights under it.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_IN_PYTHON = "Train it in Python, with PEFT's PeftModel.from_pretrained"


def read_trainable_config(adapter: AdapterFiles) -> Any:
    """Returns PEFT's config, or refuses an adapter that `finetune` could not save whole again."""
    adapter.download()  # It refuses a GGUF.
    config = read_adapter_config(adapter)
    if config.peft_type != "LORA":
        raise UsageError(f"The adapter {adapter.name} is not LoRA. {_IN_PYTHON}.")
    refused = [name for name in _REFUSED_SETTINGS if getattr(config, name, None)]
    if config.bias != "none":
        refused.append(f"bias={config.bias}")
    if config.init_lora_weights not in _PLAIN_STARTS:
        refused.append(f"init_lora_weights={config.init_lora_weights}")
    if config.task_type not in (None, "CAUSAL_LM"):
        refused.append("a task_type other than CAUSAL_LM")
    if refused:
        raise UsageError(f"The adapter {adapter.name} has {refused[0]}. {_IN_PYTHON}.")
    config.inference_mode = False
    return config


def add_adapters_like(model: Any, adapter: AdapterFiles) -> Any:
    """Returns PEFT's wrapper, with untrained adapters of the stored one's shapes."""
    config, matrices = read_trainable_config(adapter), adaptable_matrices(model)
    with explained(adapter), warnings.catch_warnings(action="ignore"):
        adapted = require_peft().get_peft_model(model, config)
    spell_out_targets(adapted, matrices)
    return adapted


def take_over(adapted: Any, adapter: AdapterFiles) -> None:
    """Gives the result of `add_adapters_like` the stored adapter's values and end tokens."""
    model = adapted.get_base_model()
    require_rows_for_tokens(model, adapter)
    with explained(adapter):
        read_factors(adapted, adapter.download())
    if model.can_generate():
        model.generation_config = with_usual_end_tokens(model.generation_config, model, adapter)


def read_factors(adapted: Any, folder: Path) -> None:
    """Copies a saved adapter's tensors into PEFT's wrapper. A mixture's can outweigh the budget, so
    the file is mapped again for each, where PEFT would have all of it in memory."""
    peft, path = require_peft(), folder / WEIGHTS[0]
    own = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    stored = peft.load_peft_weights(str(folder), device="cpu")
    if whole := [name for name in stored if ".lora_" not in name]:
        raise UsageError(f"The adapter in {folder} holds all of {whole[0]}. {_IN_PYTHON}.")
    for name in sorted(own.keys() | stored.keys()):
        if name not in own or name not in stored or own[name].shape != stored[name].shape:
            raise CheckpointError(
                f"The adapter in {folder} does not fit the model: {name} differs."
            )
    with torch.no_grad():
        for name, tensor in own.items():
            if path.exists():
                with safe_open(path, "pt") as file:
                    tensor.copy_(file.get_tensor(name))
            else:
                tensor.copy_(stored[name])
