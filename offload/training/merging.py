"""Adds a PEFT adapter to the weights of its offloaded model."""

import warnings
from collections import Counter
from typing import Any

import torch
from torch import nn

from offload.base.errors import UsageError
from offload.base.sizes import MIB
from offload.engine.runtime import runtime_of
from offload.integrations.peft_patches import lora_factors
from offload.machine.system import trim_heap
from offload.tensor.offloaded import OffloadedTensor
from offload.training.adapters import require_peft

_MERGED_BYTES = 4 * MIB  # the size of the rows that are merged at a time
_MERGING_COPIES = 12  # copies of those rows, with the page that is read from the checkpoint


def spilled_by_merging(adapted: Any) -> int:
    """Returns the bytes of changed weights that RAM would not hold."""
    bases = _adapted_modules(adapted)
    changed = sum(4 * each.numel() for base in bases for each in base.parameters(recurse=False))
    return max(0, changed - runtime_of(adapted).parts.governor.room_for_pages)


def merged_bytes(adapted: Any, dtype: torch.dtype | None) -> int:
    """Returns the most bytes that the merged weights take when saved, in `dtype` if given."""
    changed = _adapted_modules(adapted)
    untouched, total = set(), 0
    for module in adapted.modules():
        for parameter in module.parameters(recurse=False):
            is_offloaded = isinstance(parameter, OffloadedTensor)
            weight = parameter.offloaded_storage.weight if is_offloaded else None
            saved = torch.float32
            if module not in changed:
                if id(parameter) in untouched:
                    continue
                untouched.add(id(parameter))
                saved = weight.dtype if weight and not weight.is_packed else saved
            total += parameter.numel() * (dtype or saved).itemsize
    return total


def merge_adapter(adapted: Any) -> Any:
    """Does `merge_and_unload`, with tied weights kept right and LoRA added a few rows at a time."""
    model = adapted.get_base_model()
    configs: list[Any] = [getattr(module, "config", None) for module in model.modules()]
    configs = [each for each in configs if getattr(each, "tie_word_embeddings", False)]
    _untie(adapted)
    _add_plain_lora(adapted)
    # While the config says that they are tied, PEFT would bring the embeddings into memory.
    for config in configs:
        config.tie_word_embeddings = False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        merged = adapted.merge_and_unload()
    if _tie_again(merged):
        for config in configs:
            config.tie_word_embeddings = True
    elif merged.config.is_encoder_decoder:
        raise UsageError(
            f"The adapter changes one of the tied embeddings of {type(merged).__name__}, which "
            "cannot be saved apart. Use the adapter without merging it."
        )
    else:
        merged.all_tied_weights_keys = {}
    return merged


def _adapted_modules(adapted: Any) -> set[Any]:
    """Returns the modules whose weights a merge changes."""
    layer = require_peft().tuners.tuners_utils.BaseTunerLayer
    return {each.get_base_layer() for each in adapted.modules() if isinstance(each, layer)}


def _untie(adapted: Any) -> None:
    """Gives each adapted module its own copy of the weights that it shares with another. The
    adapter acts on that module alone, so merging must not change the other."""
    owners = Counter(id(e) for each in adapted.modules() for e in each.parameters(recurse=False))
    for module in _adapted_modules(adapted):
        for name, shared in [*module.named_parameters(recurse=False)]:
            if owners[id(shared)] > 1:
                is_offloaded = isinstance(shared, OffloadedTensor)
                copy = shared.lazy_copy() if is_offloaded else shared.detach().clone()
                setattr(module, name, nn.Parameter(copy, requires_grad=False))


def _tie_again(model: Any) -> bool:
    """Ties the model's tied weights again if each pair is still equal. Returns whether it did."""
    tensors = model.state_dict(keep_vars=True)
    pairs = [
        (target, tensors[source])
        for target, source in model.all_tied_weights_keys.items()
        if target in tensors and source in tensors and tensors[target] is not tensors[source]
    ]
    if not all(torch.equal(tensors[target], source) for target, source in pairs):
        return False
    for target, source in pairs:
        path, _, name = target.rpartition(".")
        setattr(model.get_submodule(path), name, source)
    return True


def _add_plain_lora(adapted: Any) -> None:
    lora = require_peft().tuners.lora.layer
    ledger = runtime_of(adapted).parts.activation_budget.ledger
    ledger.claim(adapted, _MERGING_COPIES * _MERGED_BYTES, "Merging")
    with torch.no_grad():
        for module in adapted.modules():
            is_matrix = type(module) is lora.Linear and not module.lora_variant
            if not (is_matrix or isinstance(module, lora.ParamWrapper)):
                continue
            for name in module.active_adapters:
                if name not in module.lora_A or module.lora_bias.get(name):
                    continue
                if is_matrix:
                    weight = module.get_base_layer().weight
                    left, right = module.lora_B[name].weight, module.lora_A[name].weight
                    left, right = (right.t(), left.t()) if module.fan_in_fan_out else (left, right)
                    _add_matmul(weight, left * module.scaling[name], right)
                else:
                    _add_matmul(module.get_param(), *lora_factors(module, name))
                module.merged_adapters.append(name)
                trim_heap()
    ledger.disclaim(adapted)


def _add_matmul(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if weight.ndim == 3:
        for index in range(len(weight)):
            _add_matmul(weight[index], left[index], right[index])
    elif weight.stride(0) < weight.stride(1):
        _add_matmul(weight.t(), right.t(), left.t())
    else:
        step = max(1, _MERGED_BYTES // (4 * weight.shape[1]))
        for start in range(0, len(weight), step):
            weight[start : start + step].add_(left[start : start + step] @ right)
