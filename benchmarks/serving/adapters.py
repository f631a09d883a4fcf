"""Times decoding with LoRA adapters beside decoding without, for one request and for four.

python -m benchmarks.serving.adapters MODEL [--rank 16] [--stored float32] [--ram SIZE] [--peft]

The adapters have random factors. One kind is on every matrix that `offload finetune` adapts, the
experts included, and the other leaves the experts out. The answers are made up, as in `packs`.
With --peft they run in PEFT's own modules, as `offload.load(adapter=)` gives them.
"""

import argparse
import operator
import random
import statistics
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file

import offload
from benchmarks.common.targets import target
from benchmarks.serving.packs import decode, made_up
from offload import api
from offload.config import Options
from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.reuse import ReuseSettings
from offload.loading.adapter_files import WEIGHTS, AdapterFiles
from offload.loading.inspection import Inspection, inspect_model
from offload.loading.planning import plan_load
from offload.storage.hub import HubOptions
from offload.training.lora_loading import load_loras
from offload.training.lora_reading import StoredLora, find_lora
from offload.training.methods import Method, apply_method

AS_LOADED = {"autocast_adapter_dtype": False}  # as offload.load does
# Each case has the adapter of each of its requests.
WITHOUT = {"one": (None,), "four": (None,) * 4}
WITH = {
    "one, base": (None,),
    "one, dense": ("dense",),
    "one, all": ("all",),
    "four, base": (None,) * 4,
    "four, mixed": ("all", "dense", "other", None),
    "four, all": ("all", "other") * 2,
}


def write_adapter(
    inspection: Inspection, folder: Path, rank: int, dtype: torch.dtype, has_experts: bool
) -> StoredLora:
    adapted = apply_method(inspection.build().model, Method("lora", rank), frozenset())
    config, tensors = adapted.peft_config["default"], {}
    for key, each in peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).items():
        if has_experts or ".experts." not in key:
            tensors[key] = each.uniform_(-0.01, 0.01).to(dtype)
    config.target_parameters = config.target_parameters if has_experts else None
    config.save_pretrained(folder)
    save_file(tensors, folder / WEIGHTS[0])
    return find_lora(inspection, AdapterFiles(str(folder), HubOptions()))


def time_cases(
    model: Any, batcher: Batcher, cases: dict[str, tuple[str | None, ...]], tokens: int, turns: int
) -> dict[str, list[float]]:
    """Returns each case's tokens/s in each turn, after one turn that sets the steps up."""
    rng, rates = random.Random(0), {case: list[float]() for case in cases}
    for _ in range(1 + turns):
        for case, adapters in cases.items():
            requests = made_up(rng, tokens)[: len(adapters)]
            for request, adapter in zip(requests, adapters, strict=True):
                request.adapter = adapter
            rates[case].append(decode(model, batcher, requests).tokens_per_second)
            if (fusion := offload.stats(model).fusion) and fusion.unfused:
                print(f"{case}: {fusion}")
    for case, (_, *own) in rates.items():
        print(f"{case}: {', '.join(f'{each:.1f}' for each in own)} tokens/s")
    return {case: own[1:] for case, own in rates.items()}


def time_peft(model: Any, batcher: Batcher, folders: dict[str, Path], options: Any) -> None:
    """PEFT has one active adapter at a time, so the cases switch it and then record a new step."""
    adapted = peft.PeftModel.from_pretrained(model, folders["all"], "all", **AS_LOADED)
    adapted.load_adapter(folders["dense"], "dense", **AS_LOADED)
    rng, rates = random.Random(0), {case: list[float]() for case in ("base", "dense", "all")}
    for _ in range(options.repeats):
        for case, own in rates.items():
            adapted.set_adapter("all" if case == "base" else case, inference_mode=True)
            with adapted.disable_adapter() if case == "base" else nullcontext():
                decode(model, batcher, made_up(rng, 4)[:1])
                run = decode(model, batcher, made_up(rng, options.tokens)[:1])
            own.append(run.tokens_per_second)
            if (fusion := offload.stats(model).fusion) and fusion.unfused:
                print(f"{case}: {fusion}")
    for case, own in rates.items():
        print(f"one, {case}: {', '.join(f'{each:.1f}' for each in own)} tokens/s")
    for case in ("dense", "all"):
        ratios = map(operator.truediv, rates[case], rates["base"])
        target(f"one, {case} / base, under PEFT", statistics.median(ratios), 0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--stored", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--dtype")
    parser.add_argument("--ram")
    parser.add_argument("--tokens", type=int, default=48, help="in each answer")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peft", action="store_true", help="in PEFT's own modules")
    options = parser.parse_args()
    given = {"gpu": 0, "ram": options.ram, "draft": "none", "dtype": options.dtype}
    inspection = inspect_model(options.model, Options.from_keywords(given))
    plan = plan_load(inspection)
    model = api.start(plan)

    def new_batcher() -> Batcher:
        return Batcher(model, plan.pass_seconds(), inspection.context, 4, ReuseSettings(0))

    def timed(cases: dict[str, tuple[str | None, ...]]) -> dict[str, list[float]]:
        return time_cases(model, new_batcher(), cases, options.tokens, options.repeats)

    print(f"The activations are {model.dtype}.")
    without = {} if options.peft else timed(WITHOUT)
    with tempfile.TemporaryDirectory() as folder:
        form = options.rank, getattr(torch, options.stored)
        whole = write_adapter(inspection, Path(folder, "all"), *form, has_experts=True)
        dense = write_adapter(inspection, Path(folder, "dense"), *form, has_experts=False)
        if options.peft:
            folders = {name: Path(folder, name) for name in ("all", "dense")}
            time_peft(model, new_batcher(), folders, options)
            return
        # Each name gets its own copy of the factors.
        load_loras(model, {"all": whole, "other": whole, "dense": dense})
    rates = timed(WITH)
    for case, own in rates.items():
        count, _, kind = case.partition(", ")
        if kind == "base":  # These two cannot take turns, so they show the machine's drift too.
            ratio = statistics.median(own) / statistics.median(without[count])
            target(f"{case} / before the adapters were loaded", ratio, 0.97)
        else:
            ratios = map(operator.truediv, own, rates[f"{count}, base"])
            target(f"{case} / base", statistics.median(ratios), 0.9)


if __name__ == "__main__":
    main()
