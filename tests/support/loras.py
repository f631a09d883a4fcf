"""LoRA adapters with random factors, as PEFT writes them, and PEFT's own model for each."""

import warnings

import peft
import torch
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from offload import api
from offload.config import Options
from offload.decoding.batching.batcher import Batcher
from offload.loading.adapter_files import AdapterFiles
from offload.loading.inspection import inspect_model
from offload.loading.planning import plan_load
from offload.training.lora_loading import load_loras
from offload.training.lora_reading import find_lora


def write_lora(base, folder, seed, wanted=lambda path: True, dtype=torch.float32, **settings):
    """Adapts every linear module and stack of experts that is `wanted`, but for the routers, unless
    the settings name the targets. Returns PEFT's model."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    modules = [
        path
        for path, each in model.named_modules()
        if type(each) in (torch.nn.Linear, Conv1D) and not path.endswith((".gate", ".router"))
        if wanted(path)
    ]
    stacks = [e for e, p in model.named_parameters() if p.ndim == 3 and "expert" in e and wanted(e)]
    targets = {"target_modules": modules, "target_parameters": stacks or None}
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4} | targets | settings))
        for name, each in adapted.named_parameters():
            if "lora_" in name:
                each.data = (torch.randn_like(each) / 16).to(dtype)
        adapted.save_pretrained(folder)
    return adapted.float().eval()


def start_with_loras(base, folders, chunk=16, **options):
    """Returns a model that has these adapters by their names, and a batch for it."""
    given = Options.from_keywords({"dtype": torch.float32, "adapter": folders} | options)
    inspection = inspect_model(base, given)
    stored = {name: find_lora(inspection, e) for name, e in AdapterFiles.by_name_in(given).items()}
    plan = plan_load(inspection)
    costs = plan.pass_seconds()
    costs.chunk = lambda: chunk
    load_loras(model := api.start(plan), stored)
    return model, Batcher(model, costs, inspection.context, 8)
