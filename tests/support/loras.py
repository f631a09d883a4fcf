"""LoRA adapters with random factors, as PEFT writes them, and PEFT's own model for each."""

import warnings

import peft
import torch
from support.batches import editing, error_of, request, tokens
from support.decoding import write_decoder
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
    return adapt(model, folder, seed, dtype, **targets | settings)


def adapt(model, folder, seed, dtype=torch.float32, **settings):
    """Gives the model a LoRA with these settings, saves that, and returns PEFT's model."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4} | settings))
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


def open_mixed(folder, name, **options):
    """One adapter is on everything. The other is on less, with other ranks, and is in 16 bits."""
    base, folders = folder / "base", {"all": folder / "all", "some": folder / "some"}
    references = {None: write_decoder(base, name).from_pretrained(base, dtype=torch.float32)}
    # PEFT refuses these in models that have Mamba's mixers.
    skipped = ("out_proj",) if name in ("granitemoehybrid", "falcon_h1", "nemotron_h") else ()
    references["all"] = write_lora(base, folders["all"], 1, lambda e: not e.endswith(skipped))
    skipped += ("lm_head", "k_proj", "gate_up_proj", "kv_b_proj")
    settings = {"r": 9, "use_rslora": True, "rank_pattern": {"v_proj": 2}}
    references["some"] = write_lora(
        base, folders["some"], 2, lambda e: not e.endswith(skipped), torch.bfloat16, **settings
    )
    return references, *start_with_loras(base, folders, **options)


def using(adapter, made):
    made.adapter = made.scope = adapter
    return made


def mixed_requests():
    """Their prompts end at different times, and two of them have draft tokens."""
    made = editing(1, 30, (11, 19)), editing(2), request(tokens(9, 3), 20), request(tokens(5, 4), 9)
    return [using(*each) for each in zip(("all", "some", None, "all"), made, strict=True)]


def require_pefts_logits(done, references):
    for each in done:
        assert error_of(each, references[each.adapter]) < 1e-4, each.adapter
        other = "all" if each.adapter is None else None
        assert error_of(each, references[other]) > 1e-2
