"""Reads LoRA adapters within a loaded model's budget, and has its modules apply them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from offload.base.sizes import ProcessSize
from offload.engine.kv_inputs import find_attentions
from offload.engine.runtime import runtime_of
from offload.integrations.model_facts import output_head
from offload.integrations.patching import surround
from offload.kernels.lora import Factors, Lora
from offload.layers.adapters import AdaptedExperts, AdaptedLinear, Adapter, Adapters
from offload.layers.expert_forward import call_of
from offload.loading.inspection import Inspection
from offload.machine.arena import reserve
from offload.training.adapters import (
    explained,
    load_adapter,
    require_rows_for_tokens,
    with_usual_end_tokens,
)
from offload.training.lora_reading import StoredLora, Target, UnshareableError, find_lora

_LATENT = "kv_b_proj"  # Latent attention applies it to the whole context.
# Modules within these may get only some of a pass's tokens, or get them in another order.
_NOT_BY_TOKEN = {_LATENT, "experts", "gate", "router", "indexer", "compressor", "altup"}


def load_only_adapter(model: Any, inspection: Inspection) -> None:
    """Gives the model the adapter that has no name. A Python program gets PEFT's own modules, which
    it can switch. A command takes offload's where they can run it, since those prefetch experts in
    every pass. A GGUF always takes them."""
    files = inspection.adapter
    assert files
    if files.gguf:
        load_loras(model, {None: find_lora(inspection, files)})
        return
    is_command = isinstance(inspection.parsed.ram, ProcessSize)
    if is_command and model.can_generate() and model.device.type == "cpu":
        with suppress(UnshareableError):
            load_loras(model, {None: find_lora(inspection, files)})
            model.generation_config = with_usual_end_tokens(model.generation_config, model, files)
            return
    load_adapter(model, files)


def load_loras(model: Any, stored: Mapping[str | None, StoredLora]) -> int:
    """Gives the model these adapters by their names, and returns the bytes that they take. If one
    is unshareable, it changes nothing."""
    for each in stored.values():
        _require_fit(model, each)
        require_rows_for_tokens(model, each.files)
    by_name: dict[str | None, Adapter] = {}
    found = defaultdict[tuple[str, str | None], list[Factors | None]](
        lambda: [None] * (1 + len(stored))
    )
    read, rereading = _read_factors(model, stored.values()), _rereading_modules(model)
    for number, (name, each) in enumerate(stored.items(), 1):
        shares = all(_is_by_token(model, target, rereading) for target in each.targets)
        obstacles = (_obstacle(model, target.path) for target in each.targets)
        by_name[name] = Adapter(number, shares, next(filter(None, obstacles), None))
        for target, factors in zip(each.targets, read[number - 1], strict=True):
            found[target.path, target.stack][number] = factors
    adapters, head = Adapters(by_name), output_head(model)
    for path, stack in list(found):
        module = model.get_submodule(path)
        if stack:
            call = call_of(module)
            stacks = {name: _lora_of(found[path, name]) for name in call.stack_names}
            call.adapted = AdaptedExperts(adapters, stacks)
        else:
            lora, is_fusable = _lora_of(found[path, None]), not _obstacle(model, path)
            surround(module, "forward", AdaptedLinear(adapters, lora, module is head, is_fusable))
    adapters.give_to(model)
    return sum(each.a.nbytes + each.b.nbytes for own in read for each in own)


def _lora_of(by_adapter: list[Factors | None]) -> Lora:
    sizes = ((each.a.shape[-1], each.b.shape[-1]) for each in by_adapter if each)
    return Lora(*next(sizes, (0, 0)), by_adapter)


def _rereading_modules(model: Any) -> set[nn.Module]:
    """Returns the modules that kv_cache="inputs" runs on a sequence's whole past in every pass."""
    if not runtime_of(model).parts.activation_budget.footprint.input_size:
        return set()
    attentions = map(model.get_decoder().get_submodule, find_attentions(model))
    return {module for each in attentions for module in each.modules()}


def _is_by_token(model: nn.Module, target: Target, rereading: Collection[nn.Module]) -> bool:
    module = model.get_submodule(target.path)
    if target.stack:
        return bool(call_of(module).is_routed)
    return module not in rereading and _NOT_BY_TOKEN.isdisjoint(target.path.split("."))


def _obstacle(model: Any, path: str) -> str | None:
    if model.device.type != "cpu":
        return "it has an adapter, on a GPU"
    return f"{path} has an adapter" if path.endswith(_LATENT) else None


def _require_fit(model: Any, stored: StoredLora) -> None:
    name = stored.files.name
    for path, stack, *_ in stored.targets:
        if stack and stack not in getattr(call_of(model.get_submodule(path)), "stack_names", ()):
            raise UnshareableError(name, f"{path}.{stack} is no stack of experts that offload runs")
    stored.require_unchanged_copies(model)


def _read_factors(model: Any, stored: Collection[StoredLora]) -> list[list[Factors]]:
    """Returns those of each adapter's targets. It claims their memory first."""
    nbytes = largest = 0
    for each in stored:
        headers, itemsize = each.factor_headers, _dtype_of(model, each).itemsize
        nbytes += itemsize * sum(header.numel() for header in headers)
        largest = max([largest, *(header.nbytes for header in headers)])
    ledger, owner = runtime_of(model).parts.activation_budget.ledger, object()
    purpose = "The adapter" if len(stored) == 1 else "Holding the adapters"
    ledger.claim(owner, nbytes + 2 * largest, purpose)  # Two factors are mapped at a time.
    found = []
    for each in stored:
        with explained(each.files), torch.inference_mode(False):
            rooms = iter(_allocate(each.factor_headers, _dtype_of(model, each), model.device))
            found.append([_read_target(each, target, rooms) for target in each.targets])
    ledger.claim(owner, nbytes, purpose)
    return found


def _dtype_of(model: Any, stored: StoredLora) -> torch.dtype:
    """The factors take the model's dtype, unless they are stored in a narrower one."""
    dtypes = {each.dtype for each in stored.factor_headers}
    is_narrow = dtypes in ({torch.bfloat16}, {torch.float16}) and model.dtype.itemsize > 2
    return dtypes.pop() if is_narrow else model.dtype


def _allocate(
    headers: list[torch.Tensor], dtype: torch.dtype, device: torch.device
) -> Sequence[torch.Tensor]:
    """Returns flat room for each tensor. In RAM that is in huge pages, since a token reads a little
    of each of hundreds of tensors."""
    counts = [each.numel() for each in headers]
    if device.type != "cpu":
        return torch.empty(sum(counts), dtype=dtype, device=device).split(counts)
    memory = reserve(sum(counts) * dtype.itemsize, huge_pages=True)
    return torch.frombuffer(memory, dtype=dtype).split(counts)


def _read_target(stored: StoredLora, target: Target, rooms: Iterator[torch.Tensor]) -> Factors:
    a, b, scale = stored.factors(target)
    first, second = next(rooms), next(rooms)
    for_a, for_b = (second, first) if target.is_reversed else (first, second)
    return Factors(for_a.view(a.shape).copy_(a), for_b.view(b.shape).copy_(b), scale)
