"""The public functions: the one place that wires the parts together."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from offload.base.errors import UsageError
from offload.base.sizes import Size
from offload.base.tracing import trace
from offload.decoding.speculation.speculator import make_speculator
from offload.engine.runtime import Extensions, find_runtimes, runtime_of, start_runtime
from offload.engine.settings import RunSettings
from offload.engine.stats import Stats
from offload.hybrid.planning.plan import Plan
from offload.loading.adapter_files import AdapterFiles
from offload.loading.budgets import budget_for, choose_use
from offload.loading.hardware import Hardware, prepare_kernels
from offload.loading.loader import Loader
from offload.loading.model_spec import ModelSpec
from offload.loading.options import gpu_request, require_count, sort_options
from offload.loading.source import open_source
from offload.loading.wrapping.spill import Spill
from offload.loading.wrapping.stale_parameters import watching_replacements
from offload.machine.description import read_machine
from offload.machine.system import trim_heap
from offload.memory.budget import check_size
from offload.memory.cxl.budget import CxlRequest
from offload.memory.paging.stripes import Folders, Scratch
from offload.tensor.operators import new_context
from offload.training.adapters import load_adapter, read_adapter_config
from offload.training.checkpoint.checkpoints import Checkpoints
from offload.training.optimizers.adamw import AdamW, AdamW8bit
from offload.training.optimizers.low_rank import APOLLO, GaLore
from offload.training.optimizers.zeroth_order import ZerothOrder
from offload.training.runner import TrainingRunner, allow_training

__all__ = [
    "APOLLO",
    "AdamW",
    "AdamW8bit",
    "Checkpoints",
    "GaLore",
    "Plan",
    "Stats",
    "ZerothOrder",
    "close",
    "load",
    "load_tokenizer",
    "plan",
    "stats",
    "trace",
    "wrap",
]

Device = str | int | torch.device
Module = TypeVar("Module", bound=torch.nn.Module)


def load(
    model: str | os.PathLike[str],
    *,
    ram: Size | None = None,
    gpu: Size | None = None,
    cxl: Size | None = None,
    cxl_nodes: Sequence[int] | None = None,
    device: Device | None = None,
    dtype: torch.dtype | str | None = None,
    ctx_size: int | None = None,
    threads: int | None = None,
    model_class: type | None = None,
    expert_profile: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    fuse: bool = True,
    kv_cache: str | None = None,
    draft: str | os.PathLike[str] | None = None,
    profile: str | os.PathLike[str] | None = None,
    sparsity: float | None = None,
    train: bool = False,
    scratch: Folders | None = None,
    mirror: Folders | None = None,
    **keywords: Any,
) -> PreTrainedModel:
    """Opens a checkpoint in place, as a model of its own transformers class.

    Args:
        model: A Hub id, a folder, a GGUF file, or "org/repo-GGUF:Q4_K_M".
        ram: The most that the model may add to the process, KV cache and activations included:
            bytes, "12GB", "11.5 GiB" or "60%". By default, what is free less a margin.
        gpu: The same for VRAM. 0 means the CPU only. By default, what is free on the GPU, if there
            is one that works.
        cxl: The same for CXL memory, which `ram` leaves out. 0 means none.
        cxl_nodes: The NUMA nodes of that tier. By default, those that CXL devices back.
        device: "cuda:1", "cuda" or "cpu". By default, the GPU if it has room for the activations.
        dtype: Of activations; weights stay as stored. By default, the fastest that is no coarser
            than the checkpoint. Only an explicit float32 keeps them from being rounded to 8 bits
            where they meet quantized weights.
        ctx_size: The longest prompt to accept. The budget must hold a context this long.
        threads: For torch and the kernels. By default, one for each physical core.
        model_class: A model class or Auto class to use instead of the one that the config names.
        expert_profile: For a mixture of experts, a small file that remembers which are used most.
            It is read if it exists, and written when the model is closed or the process ends.
        quantize: "fp12", "q8_0", "q4_k", "q2_k" or "nf4": packs the weights once, into offload's
            cache. "fp12" keeps the answers of a bfloat16 checkpoint, in three quarters of its size.
            In "q8_0+q4_k", the second is for experts that `expert_profile` shows to be rare.
        adapter: The folder or Hub id of a PEFT adapter to run with. The model is quantized as it
            was when the adapter was trained, and takes the adapter's added tokens and end tokens.
        fuse: False runs the model's own code for every token, with its own attention and sampling.
        kv_cache: "int8" rounds keys and values to 8 bits, and "inputs" keeps each layer's input
            instead where that is smaller; "inputs+int8" does both. "int8" changes answers.
        draft: A small model of the same vocabulary, or "ngram". `generate` then checks several of
            its guesses in each pass, and gives the same tokens. The budgets hold both models. With
            device="cpu" and a `gpu` budget, only the draft is on the GPU.
        profile: From `offload calibrate`. The most used neurons get the fastest memory, and those
            that a ReLU turns off are skipped. The answer is the same.
        sparsity: With a profile, the share of neurons to skip while decoding. It changes answers.
        train: Gives the model in training mode, with every weight trainable.
        scratch: A folder on a fast drive, for the KV cache and the training state that the budgets
            cannot hold. By default, offload's cache folder. Several share it by their rates.
        mirror: A folder on another drive with a copy of the checkpoint's weight files, or several.
            They share the reads.
        **keywords: Those of `from_pretrained`, such as `revision`, `token`, `trust_remote_code`,
            `gguf_file`, `quantization_config` and `config`, and settings of the model's config.
    """
    keywords |= {"ctx_size": ctx_size, "threads": threads, "model_class": model_class}
    keywords |= {"expert_profile": expert_profile, "quantize": quantize, "kv_cache": kv_cache}
    if "machine" in keywords:
        raise UsageError("Only offload.plan takes `machine`.")
    keywords |= {"fuse": fuse, "draft": draft, "train": train, "scratch": scratch, "mirror": mirror}
    keywords |= {"profile": profile, "sparsity": sparsity, "cxl": cxl, "cxl_nodes": cxl_nodes}
    if train and adapter:
        raise UsageError("To train an adapter further, use PEFT's PeftModel.from_pretrained.")
    keywords["adapter"] = adapter
    return start(Loader(model, ram=ram, gpu=gpu, device=device, dtype=dtype, **keywords))


def start(loader: Loader) -> Any:
    """Loads the model, with the opening's adapter and draft."""
    if files := loader.adapter:
        read_adapter_config(files)
    speculation = partial(make_speculator, loader) if loader.draft else None
    model = loader.load(extensions=Extensions(TrainingRunner, speculation))
    allow_training(model)
    if files:
        load_adapter(model, files)
    return model


def load_tokenizer(model: str | os.PathLike[str], **keywords: Any) -> Any:
    """The tokenizer of what `load` opens with these arguments. A GGUF's is built from the file,
    and an `adapter` that has a tokenizer or a chat template gives its own."""
    keywords.pop("threads", None)
    options = sort_options(**keywords)
    adapter, source = AdapterFiles.named_in(options), open_source(model, options)
    return adapter.tokenizer(source) if adapter else source.tokenizer()


def plan(
    model: str | os.PathLike[str],
    *,
    ram: Size | None = None,
    gpu: Size | None = None,
    device: Device | None = None,
    dtype: torch.dtype | str | None = None,
    ctx_size: int | None = None,
    threads: int | None = None,
    model_class: type | None = None,
    machine: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> Plan:
    """What `load` would do with these arguments, from the checkpoint's headers alone.

    `machine` is another one to plan for: a file from `offload probe --save`, or "rtx4090".
    """
    keywords["machine"] = None if machine is None else read_machine(machine)
    keywords |= {"ctx_size": ctx_size, "threads": threads, "model_class": model_class}
    return Loader(model, ram=ram, gpu=gpu, device=device, dtype=dtype, **keywords).plan()


def wrap(
    module: Module,
    *,
    ram: Size | None = None,
    gpu: Size | None = None,
    cxl: Size | None = None,
    cxl_nodes: Sequence[int] | None = None,
    device: Device | None = None,
    scratch: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    fuse: bool = True,
) -> Module:
    """Brings a module that is already built under a budget, in place, and returns it.

    Its matrices move to a nameless file in `scratch` (by default offload's cache folder), which
    disappears with the module. All of its parameters are frozen, and the matrices are new objects,
    so make an optimizer afterwards: the step of an earlier one raises.

    A GPU is used only when asked for. With `gpu` it helps with the products; with `device` the
    module moves there, so its code must make no tensors on the CPU.
    """
    if not isinstance(module, torch.nn.Module):
        raise UsageError(
            "offload.wrap takes a torch.nn.Module. For a checkpoint, use offload.load."
        )
    if find_runtimes(module):
        raise UsageError("This module is offloaded already.")
    check_size(ram)
    require_count("threads", threads)
    context = new_context(prepare_kernels(threads))
    settings = RunSettings(Scratch.of(scratch), bool(fuse))
    request = gpu_request(0 if gpu is device is None else gpu, device)
    hardware = Hardware(context.isa, request, cxl=CxlRequest.of(cxl, cxl_nodes))
    card, is_named = hardware.find_card(), hardware.request.is_named
    name = getattr(module, "name_or_path", None) or type(module).__name__
    with watching_replacements(module):
        spill = Spill(module, context, settings.scratch.folders[0])
        try:
            spill.sketch()
            needs = ModelSpec.of(name, module, context, settings, card).needs
            use = choose_use(hardware, card, needs, ram, True, is_named) if card else None
            # The module's own weights are about to be freed.
            budget = budget_for(use.ram_needs if use else needs, ram, freed=needs.whole_bytes)
            budget = hardware.with_cxl(budget, needs, is_real=True)
            file = spill.write()
        except BaseException:
            spill.restore()
            raise
        del spill
        module.requires_grad_(False)
        trim_heap()
        spec = ModelSpec.of(name, module, context, settings, card)
        start_runtime(module, spec.assemble(hardware, budget, use, [file]), settings, Extensions())
    return module


def stats(model: torch.nn.Module) -> Stats:
    """Bytes moved, hit rate, stalls and peaks of a model from `load` or `wrap`."""
    return runtime_of(model).stats()


def close(model: torch.nn.Module) -> None:
    """Frees the model's weights and files now, rather than when it is garbage collected."""
    for runtime in find_runtimes(model) or [runtime_of(model)]:
        runtime.close()
