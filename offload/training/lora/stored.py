"""Prepares a stored LoRA adapter to be trained further."""

import warnings
from typing import Any

from offload.base.errors import UsageError
from offload.loading.adapter_files import AdapterFiles
from offload.training.adapters import explained, load_adapter, read_adapter_config, require_peft
from offload.training.lora.new import spell_out_targets
from offload.training.lora.targets import adaptable_matrices

# With these, an adapter holds more than LoRA's factors, or needs the weights to be made.
_REFUSED_SETTINGS = ("modules_to_save", "trainable_token_indices", "layer_replication", "use_dora")
# The other ways to start an adapter also change the weights under it.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_IN_PYTHON = "Train it in Python, with PEFT's PeftModel.from_pretrained"


def read_trainable_config(adapter: AdapterFiles) -> Any:
    """Returns PEFT's config, or refuses an adapter that `finetune` could not save whole again."""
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
    """Returns PEFT's wrapper, with untrained adapters of the stored one's shapes, for a plan."""
    config = read_trainable_config(adapter)
    with explained(adapter), warnings.catch_warnings(action="ignore"):
        return require_peft().get_peft_model(model, config)


def load_for_training(model: Any, adapter: AdapterFiles) -> Any:
    """Returns PEFT's wrapper, with the stored values ready to be trained."""
    with explained(adapter):
        names = [*require_peft().load_peft_weights(str(adapter.download()), device="cpu")]
    if whole := [name for name in names if ".lora_" not in name]:
        raise UsageError(f"The adapter {adapter.name} holds all of {whole[0]}. {_IN_PYTHON}.")
    matrices = adaptable_matrices(model)
    adapted = load_adapter(model, adapter, is_trainable=True)
    spell_out_targets(adapted, matrices)
    return adapted
