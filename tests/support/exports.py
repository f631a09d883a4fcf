"""Adapters for the converter's samples, and GGUF files as the gguf package reads them."""

import warnings

import gguf
import peft
import torch
from support.gguf_cases import case_of, case_sample
from support.versions import require_type, skip_unless_recent
from torch import nn
from transformers.pytorch_utils import Conv1D

from offload.config import Options
from offload.loading.gguf.placing import usual_placement
from offload.loading.inspection import inspect_model
from offload.training.export.model import ModelExport
from offload.training.export.opening import open_file, placement_of, with_weights
from offload.training.lora_reading import find_lora


def opened_case(folder, name):
    skip_unless_recent("the shrunk configs are not those that the files were made from")
    require_type(case_of(name).model_type or name)
    return case_sample(folder, name)


def tensors_in(path):
    """Returns each tensor's values, in float32."""
    return {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)).float()
        if each.tensor_type is not gguf.GGMLQuantizationType.I32
        else torch.tensor(each.data).float()
        for each in gguf.GGUFReader(path).tensors
    }


def with_adapter_added(base, adapter):
    """Returns the base's tensors with the adapter's products, as llama.cpp scales them."""
    tensors, factors = tensors_in(base), tensors_in(adapter)
    alpha = gguf.GGUFReader(adapter).fields["adapter.lora.alpha"].contents()
    for name in {each.rpartition(".")[0] for each in factors}:
        a, b = factors[f"{name}.lora_a"], factors[f"{name}.lora_b"]
        added = b @ a * (alpha / b.shape[-1])
        assert added.squeeze().shape == tensors[name].squeeze().shape, name
        tensors[name] += added.view(tensors[name].shape)
    return tensors


def adaptable(model, has_routers=False):
    """Returns the paths of the text model's linear modules, and those of its stacks of experts."""
    inside = {id(each) for each in model.get_decoder().modules()}
    modules = [
        path
        for path, each in model.named_modules()
        if type(each) in (nn.Linear, Conv1D) and id(each) in inside
        if path != "lm_head" and (has_routers or not path.endswith((".gate", ".router")))
    ]
    stacks = [
        path
        for path, each in model.named_parameters()
        if each.ndim == 3 and "expert" in path and path.endswith("_proj")
    ]
    # PEFT refuses these in models that have Mamba's mixers.
    is_mamba = any("mamba" in f"{path} {type(e)}".lower() for path, e in model.named_modules())
    return [each for each in modules if not (is_mamba and each.endswith("out_proj"))], stacks


def random_lora(model, folder, modules, stacks=(), size=1 / 8, **settings):
    """Gives the model a LoRA on these, saves it, and returns PEFT's model."""
    targets = {"target_modules": "|".join(modules) or [], "target_parameters": stacks or None}
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | targets | settings)
        adapted = peft.get_peft_model(model, config)
        for name, each in adapted.named_parameters():
            if "lora_" in name:
                each.data = torch.randn_like(each) * size
        adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def export_model(folder, like, output, **options):
    """Does the same for `offload export` of a whole model."""
    inspection = inspect_model(folder, Options(gpu=0, **options))
    file, model = open_file(inspection, like), inspection.build(has_data=True).model
    export = ModelExport(file.checkpoint, placement_of(file, model), {})
    return with_weights(export, model).write(output, None, False)[0]


def open_lora(base, adapter, like=None, **options):
    inspection = inspect_model(base, Options(gpu=0, adapter=adapter, **options))
    stored, model = find_lora(inspection, inspection.adapter), inspection.build().model
    if file := open_file(inspection, like):
        return inspection, stored, placement_of(file, model)
    return inspection, stored, usual_placement(model, [e.parameter for e in stored.targets])
