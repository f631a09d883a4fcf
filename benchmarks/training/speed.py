"""Times training steps beside DeepSpeed, PEFT, or the machine's matmul rate.

    python -m benchmarks.training.speed deepspeed SMALL_MODEL    # needs deepspeed and libaio-dev
    python -m benchmarks.training.speed full MODEL
    python -m benchmarks.training.speed lora MODEL

Each run is a fresh process that trains on --text. Its first steps, in which the optimizer makes
its state, are not timed. Every engine gets torch's huge pages, as `offload finetune` does.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import offload
from benchmarks import module_command
from benchmarks.common.targets import target
from offload.base.folders import cache_folder
from offload.engine.runtime import runtime_of
from offload.kernels.isa import choose_isa
from offload.machine.probes.training import measure_matmuls
from offload.machine.system import peak_process_bytes
from offload.training.methods import Method, apply_method


class Setting(NamedTuple):
    engines: list[str]
    batch_size: int
    sequence_length: int
    ram: str
    untimed_steps: int
    timed_steps: int
    runs: int


SETTINGS = {
    "deepspeed": Setting(["offload", "deepspeed"], 4, 256, "1.2GB", 2, 2, 3),
    "full": Setting(["offload"], 8, 512, "3GB", 1, 1, 1),
    "lora": Setting(["offload", "torch"], 2, 256, "2GB", 1, 1, 3),
}
LR = 2e-5

Step = Callable[[torch.Tensor], float]


def fastest_dtype() -> torch.dtype:
    return torch.bfloat16 if choose_isa().has_bf16 else torch.float32


def stepper(model: Any, optimizer: Any, clips: bool) -> Step:
    def step(ids: torch.Tensor) -> float:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def with_offload(options: Any, scratch: str) -> tuple[Step, Any]:
    from offload.api import start
    from offload.cli.training_request import open_for_training
    from offload.config import Options
    from offload.loading.planning import Purpose, Workload, plan_load

    method = Method("lora" if options.setting == "lora" else "full")
    ram = SETTINGS[options.setting].ram
    inspection = open_for_training(options.model, Options(ram=ram, gpu=0, scratch=scratch), method)
    base = start(plan_load(inspection, Purpose.LOAD_AT_ONCE, Workload(has_gradients=True)))
    model = apply_method(base, method, runtime_of(base).settings.trainable).train()
    return stepper(model, offload.AdamW(model, LR, max_grad_norm=1.0), clips=False), model


def in_ram(options: Any) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=fastest_dtype())
    model.gradient_checkpointing_enable()
    return model.train()


def with_torch(options: Any, scratch: str) -> tuple[Step, Any]:
    model = in_ram(options)
    if options.setting == "lora":
        import peft

        config = peft.LoraConfig(
            r=Method.rank, lora_alpha=2 * Method.rank, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, config)
    trained = [each for each in model.parameters() if each.requires_grad]
    return stepper(model, torch.optim.AdamW(trained, LR, fused=True), clips=True), model


def with_deepspeed(options: Any, scratch: str) -> tuple[Step, Any]:
    one_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "29611"}
    os.environ.update(
        one_rank, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu"
    )
    import deepspeed

    on_disk = {"device": "nvme", "nvme_path": scratch}
    config = {
        "train_micro_batch_size_per_gpu": SETTINGS[options.setting].batch_size,
        "optimizer": {"type": "AdamW", "params": {"lr": LR}},
        "gradient_clipping": 1.0,
        "bf16": {"enabled": fastest_dtype() is torch.bfloat16},
        "zero_optimization": {"stage": 3, "sub_group_size": 2e7, "offload_optimizer": on_disk},
    }
    model = in_ram(options)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step(ids: torch.Tensor) -> float:
        loss = engine(input_ids=ids, labels=ids, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        return loss.item()

    return step, model


ENGINES = {"offload": with_offload, "torch": with_torch, "deepspeed": with_deepspeed}


def run(options: Any) -> None:
    """Times one engine. offload defers an update to the next step, so each step holds one."""
    setting = SETTINGS[options.setting]
    size, length = setting.batch_size, setting.sequence_length
    untimed, steps = setting.untimed_steps, setting.timed_steps
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer(options.text.read_text(), verbose=False)["input_ids"])
    batches = ids[: (untimed + steps) * size * length].view(-1, size, length)
    del tokenizer
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        step, model = ENGINES[options.engine](options, scratch)
        limits = [measure_matmuls(fastest_dtype(), 2048)] if options.setting == "full" else []
        # A shorter first step leaves the same update to do.
        losses = [step(e[:1] if options.setting == "full" else e) for e in batches[:untimed]]
        start = time.perf_counter()
        losses += map(step, batches[untimed:])
        rate = steps * size * length / (time.perf_counter() - start)
        found = {"tokens_per_second": rate, "peak_rss": peak_process_bytes(), "losses": losses}
        if limits:
            limits.append(measure_matmuls(fastest_dtype(), 2048))
            found |= {"flops": 8 * model.num_parameters() * rate, "limits": limits}
        if options.engine == "offload":
            found["stall_seconds"] = offload.stats(model).stall_seconds
    print("\n" + json.dumps(found))


def compare(options: Any) -> None:
    setting = SETTINGS[options.setting]
    engines = setting.engines
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    runs: dict[str, list[dict[str, Any]]] = {engine: [] for engine in engines}
    for _ in range(setting.runs):
        for engine in engines:
            command = [*module_command("training.speed"), *sys.argv[1:], "--engine", engine]
            printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            line = next(each for each in printed.splitlines() if each.startswith('{"tokens'))
            runs[engine].append(json.loads(line))
            print(engine, line, flush=True)
    rates = {name: statistics.median(r["tokens_per_second"] for r in runs[name]) for name in runs}
    peak = max(each["peak_rss"] for each in runs["offload"])
    target("peak RSS / budget", peak / (float(setting.ram.removesuffix("GB")) * 1e9), 0, 1)
    if options.setting == "full":
        own = runs["offload"][0]
        target("share of the matrix-product rate", own["flops"] / max(own["limits"]), 0.65)
    else:
        peer, least = engines[1], 0.9 if options.setting == "lora" else 1.6
        target(f"offload / {peer}", rates["offload"] / rates[peer], least)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True, help="a .txt of at least 8,192 tokens")
    parser.add_argument("--engine", choices=ENGINES, help="makes one run of this engine")
    options = parser.parse_args()
    if options.engine:
        run(options)
    else:
        compare(options)


if __name__ == "__main__":
    main()
