"""The measuring parts of gpu_check.py, which runs each as: gpu_parts.py NAME WORK_DIR OUT_DIR.

A part fails on a wrong answer or a broken budget. Speeds are only reported, beside their targets.
"""

import json
import os
import platform
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from gpu_neurons import time_gathering
from gpu_steps import experts_on_cpu, race_llama_cpp, time_paths
from gpu_training import time_training

import offload
from offload.base import cuda
from offload.base.encodings import PACKINGS
from offload.base.errors import NoGpuError
from offload.base.sizes import MB, MIB, format_size
from offload.benchmarking import worker
from offload.benchmarking.job import Job
from offload.benchmarking.report import describe_experts
from offload.benchmarking.synthetic import write_random
from offload.cli.probe import probe
from offload.experts import runner
from offload.hybrid.scheduler import Scheduler
from offload.kernels import on_device
from offload.kernels.device_product import DeviceProduct
from offload.kernels.levels import choose_level
from offload.kernels.product import Matrix
from offload.kernels.quantizing import pack
from offload.kernels.unpacking import unpack
from offload.memory.system import peak_process_bytes, process_bytes, system_memory
from offload.models import hardware
from offload.models.runtime import runtimes_of

LLAMA_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "max_position_embeddings": 8192,
}
LAYER_BYTES, LAYERS, VOCABULARY = 405 * MB, 32, 32000
TINY = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
TRAINED = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_hidden_layers": 8,
    "vocab_size": VOCABULARY,
}
MIXTURE = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 6,
    "head_dim": 128,
    "vocab_size": VOCABULARY,
}
TINY_MIXTURE = TINY | {
    "moe_intermediate_size": 128,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "vocab_size": 1000,
}


class Part:
    def __init__(self, name: str, work: Path, out: Path) -> None:
        self.folder, self.out, self._path = work / "model", out, work / f"{name}.json"
        self._findings: dict[str, Any] = {}
        self.absence = _use_stand_in_without_gpu()
        self.is_real = not self.absence
        self.prompt = [index * 7919 % 1000 for index in range(512 if self.is_real else 80)]
        self.new_tokens, self.repeats = (48, 3) if self.is_real else (3, 1)

    def report(self, title: str, value: object) -> None:
        self._findings[title] = value
        self._path.write_text(json.dumps(self._findings))

    @property
    def third(self) -> int:
        """Of the model. A tiny one needs more than that for its activations."""
        size = (self.folder / "model.safetensors").stat().st_size // 3
        return size if self.is_real else size + offload.plan(self.folder).least_gpu_budget_bytes

    def machine(self) -> None:
        if self.absence:
            self.report("Stand-in", self.absence)
        versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
        self.report("Software", f"{versions}, Python {platform.python_version()}")
        with mock.patch("offload.cli.probe.emit") as emit:
            probe(self.folder.parent, save=self.out / "machine.json")
        self.report("Probe", "\n".join(call.args[0] for call in emit.call_args_list))

    def model(self) -> None:
        """Writes the one that the later parts use."""
        self.folder.mkdir()
        layers = max(4, min(LAYERS, (system_memory().available - 3000 * MB) // LAYER_BYTES))
        sizes = LLAMA_7B | {"num_hidden_layers": layers, "vocab_size": VOCABULARY}
        if not self.is_real:
            sizes = TINY | {"num_hidden_layers": 4, "vocab_size": 1000}
        names = {"architectures": ["LlamaForCausalLM"], "dtype": torch.bfloat16}
        write_random(self.folder, transformers.LlamaConfig(**sizes, **names))
        os.sync()  # or the later parts' reads would wait for the writing

    def placements(self) -> None:
        """The link's rate, the scheduler beside simpler ones, the budget, and the answer."""
        budget, before, start = self.third, process_bytes(), time.perf_counter()
        model = offload.load(self.folder, gpu=budget)
        self.report("Loading", f"{time.perf_counter() - start:.1f} s")
        self.report("Plan", str(offload.plan(self.folder, gpu=budget)))
        self._schedules(model)
        worker.generate(model, self.prompt, 1)
        besides = peak_process_bytes() - before - offload.stats(model).peak_bytes
        self.report("RAM beyond the model's own, for CUDA", format_size(max(0, besides)))
        self._check_vram(budget)
        self._streaming(model)
        try:
            self._count_calls(model)
        finally:
            self._compare(model)

    def steps(self) -> None:
        """With as much of the model in VRAM as the card takes."""
        model = offload.load(self.folder)
        for context in (32, 4096) if self.is_real else (32,):
            job = replace(self._job(None), prompt=self.prompt * 8, context=context)
            time_paths(model, job, self.repeats, "Decode", self.report)
        self._compare(model)

    def llama(self) -> None:
        binary, gguf = json.loads(os.environ["OFFLOAD_CHECK_PEER"])
        race_llama_cpp(binary, Path(gguf), self.prompt, self.new_tokens, self.report)

    def accelerate(self) -> None:
        self._race(self.third, {"Decode": 3, "Prefill": 1.5})

    def drive(self) -> None:
        """All four at once: a third of the model in VRAM, most of the rest in RAM."""
        plan = offload.plan(self.folder, gpu=(budget := self.third))
        ram = plan.least_budget_bytes + int(0.85 * plan.resident_bytes)
        plan = offload.plan(self.folder, gpu=budget, ram=ram)
        model = offload.load(self.folder, gpu=budget, ram=ram)
        worker.generate(model, self.prompt, 1)
        prefill = len(self.prompt) / worker.generate(model, self.prompt, 1).first_token_seconds
        seen: list[offload.Stats] = []
        count = min(12, self.new_tokens) + 1
        clock = worker.generate(
            model, self.prompt[:32], count, lambda: seen.append(offload.stats(model))
        )
        rate = (seen[-1].bytes_read - seen[0].bytes_read) / clock.decode_seconds
        self.report("Plan", str(plan))
        self.report("Prefill", f"{prefill:.0f} tokens/s")
        self.report(
            "Decode", f"{clock.tokens_per_second:.3g} tokens/s, reading {format_size(rate)}/s"
        )
        self._check_vram(budget)
        self._compare(model)

    def experts(self) -> None:
        """A few layers of Qwen3-30B-A3B's shape, with a quarter of their experts in VRAM."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder = self.folder.with_name("mixture")
        self.folder.mkdir()
        sizes = MIXTURE if self.is_real else TINY_MIXTURE
        names = {"architectures": ["Qwen3MoeForCausalLM"], "dtype": torch.bfloat16}
        write_random(self.folder, transformers.Qwen3MoeConfig(**sizes, **names), table_scale=256)
        os.sync()
        whole = offload.plan(self.folder)
        experts = whole.expert_bytes * sizes["num_experts"] // sizes["num_experts_per_tok"]
        budget = whole.least_gpu_budget_bytes + whole.weight_bytes - experts * 3 // 4
        self.report("Plan", str(offload.plan(self.folder, gpu=budget)))
        with experts_on_cpu():
            model, job = (
                offload.load(self.folder, gpu=budget),
                replace(self._job(None), samples=True),
            )
            time_paths(model, job, self.repeats, "With all experts on the CPU", self.report)
            offload.close(model)
        self._race(budget, {"Decode": 5}, is_mixture=True)

    def training(self) -> None:
        """Full AdamW with VRAM for half of its state, beside plain torch with all of it there."""
        (folder := self.folder.with_name("trained")).mkdir()
        sizes = TRAINED if self.is_real else TINY | {"num_hidden_layers": 2, "vocab_size": 1000}
        names = {"architectures": ["LlamaForCausalLM"], "dtype": torch.bfloat16}
        write_random(folder, transformers.LlamaConfig(**sizes, **names))
        ids = torch.tensor([self.prompt] * (8 if self.is_real else 1))
        budget = 8 * (folder / "model.safetensors").stat().st_size
        budget = budget // 2 if self.is_real else 24 * MB
        time_training(folder, ids, budget, self.is_real, self._check_vram, self.report)

    def _job(self, gpu: str | None) -> Job:
        sizes = str(self.folder), self.prompt, 32, self.new_tokens
        return Job("accelerate", *sizes, None, "auto", torch.get_num_threads(), gpu=gpu)

    def _race(self, budget: int, targets: dict[str, float], is_mixture: bool = False) -> None:
        """Each engine is loaded once, since taking turns would pass the check's time."""
        gpu = str(budget) if self.is_real else None  # accelerate cannot use the stand-in
        job = replace(self._job(gpu), most_seconds=14 if is_mixture else 21, samples=is_mixture)
        runs: dict[str, dict[str, list[float]]] = {}

        def measure(engine: str, model: Any) -> None:
            rates = runs[engine] = {"Decode": [], "Prefill": []}
            for _ in range(self.repeats):
                run = worker.time_model(model, job)
                rates["Decode"].append(run.tokens_per_second)
                rates["Prefill"].append(run.prefill_tokens_per_second)
                for phase, found in rates.items():
                    listed = ", ".join(f"{rate:.4g}" for rate in found)
                    self.report(f"{phase} by {engine}, in tokens/s", listed)
            if run.ram_hit_rate is not None:
                self.report("Experts, in the last run", describe_experts(asdict(run)))
            if run.peak_vram_bytes:
                self.report(f"Peak VRAM of {engine}", format_size(run.peak_vram_bytes))

        measure("offload", model := offload.load(self.folder, gpu=budget))
        self._check_vram(budget)
        if is_mixture:
            self._expert_schedules(model, job)
            self._compare(model)
        offload.close(model)
        if self.is_real:
            torch.cuda.reset_peak_memory_stats()
        with worker.open_with_transformers(job) as model:
            measure("accelerate", model)
        for phase, target in targets.items() if self.is_real else ():
            ours, theirs = (statistics.median(rates[phase]) for rates in runs.values())
            self.report(phase, f"{ours / theirs:.2f}x accelerate (target {target}x)")

    def _streaming(self, model: Any) -> None:
        """The limit is torch's own copy of large pinned tensors."""
        ours, limits = [], []
        for _ in range(2 * self.repeats - 1):
            sent = offload.stats(model).link_bytes
            seconds = worker.generate(model, self.prompt, 1).first_token_seconds
            ours.append((offload.stats(model).link_bytes - sent) / seconds)
            limits.append(_pinned_copy_rate() if self.is_real else ours[-1])
        rate, limit = statistics.median(ours), statistics.median(limits)
        share = f", {rate / limit:.0%} of the pinned copy's {format_size(limit)}/s (target 90%)"
        self.report(
            "Streaming over a whole prefill", f"{format_size(rate)}/s" + share * self.is_real
        )

    def _schedules(self, model: Any) -> None:
        scheduler = runtimes_of(model)[0].scheduler
        assert scheduler is not None
        rates: dict[str, list[float]] = {"chosen": [], "all on the CPU": [], "all streamed": []}
        worker.generate(model, self.prompt[:32], self.new_tokens)
        for _ in range(self.repeats):
            for share, found in zip((None, 0.0, 1.0), rates.values(), strict=True):
                choose = Scheduler.streamed_share if share is None else lambda *_, s=share: s
                observe = Scheduler.observe if share is None else lambda *_: None
                with mock.patch.multiple(Scheduler, streamed_share=choose, observe=observe):
                    scheduler.version += 1
                    clock = worker.generate(model, self.prompt[:32], self.new_tokens // 3 + 1)
                found.append(clock.tokens_per_second or 0)
        scheduler.version += 1
        medians = (f"{name} {statistics.median(found):.3g}" for name, found in rates.items())
        self.report("Decode in tokens/s, by what is not in VRAM", ", ".join(medians))

    def _expert_schedules(self, model: Any, job: Job) -> None:
        choices = {"run on the CPU": lambda *_: (0, 0), "are copied": lambda *a: (len(a[2]), 0)}
        for name, choose in choices.items():
            with mock.patch.object(runner, "count_to_copy", choose):
                run = worker.time_model(model, job)
            rates = f"{run.tokens_per_second:.3g}, prefill {run.prefill_tokens_per_second:.0f}"
            self.report(f"When all experts outside VRAM {name}", f"decode {rates}")

    def packed(self) -> None:
        """The kernels for quantized weights and for neurons, beside torch's whole products."""
        device, size = hardware.open_gpu(0).device, 8192 if self.is_real else 256
        scratch = torch.empty(32 * MIB if self.is_real else MIB, dtype=torch.uint8, device=device)
        values = torch.randn(256, size)
        for packing in (PACKINGS[name] for name in ("Q4_K", "Q8_0", "NF4")):
            rows = pack(packing, values)
            decoded = unpack(choose_level(), rows, packing, size).repeat(size // 256, 1)
            stored, plain = rows.repeat(size // 256, 1).to(device), decoded.bfloat16().to(device)
            kernels = "Triton" if on_device.triton_for(packing, device) else "torch"
            for tokens in (1, 512):
                x = torch.randn(tokens, size).bfloat16().to(device)
                matrix = Matrix(packing, size, size, transposed=False)
                product = DeviceProduct(x, matrix, size, lambda: scratch)
                ours = self._seconds(partial(product.multiply, stored, 0))
                theirs = self._seconds(partial(torch.mm, x, plain.t()))
                found, expected = product.out.cpu().float(), (x @ plain.t()).cpu().float()
                self.report(
                    f"{packing} by {tokens} tokens, in {kernels}",
                    f"{format_size(stored.nbytes / ours)}/s, {theirs / ours:.2f}x bfloat16's speed",
                )
                assert (found - expected).norm() < 0.02 * expected.norm(), "the product is wrong"
        time_gathering(device, size // 2, self._seconds, self.report)

    def _seconds(self, launch: Callable[[], object]) -> float:
        drain, repeats = hardware.open_gpu(0).drain, 20 if self.is_real else 1
        launch()
        drain()
        start = time.perf_counter()
        for _ in range(repeats):
            launch()
        drain()
        return (time.perf_counter() - start) / repeats

    def _check_vram(self, budget: int) -> None:
        peak = torch.cuda.max_memory_reserved() if self.is_real else hardware.open_gpu(0).peak
        self.report("Peak VRAM", f"{format_size(peak)} of {format_size(budget)}")
        assert peak <= budget, "the GPU budget was broken"

    def _count_calls(self, model: Any) -> None:
        """As the driver saw them, in the last of a few tokens."""
        if not self.is_real:
            return
        profile, tokens = (
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]),
            [],
        )

        def on_token() -> None:
            tokens.append(offload.stats(model))
            if len(tokens) in (4, 5):
                profile.start() if len(tokens) == 4 else profile.stop()

        worker.generate(model, self.prompt[:32], 6, on_token)
        names = [event.name for event in profile.events() if event.name.startswith("cu")]
        words = (
            "Launch",
            "Memcpy",
            "EventSynchronize",
            "StreamSynchronize",
            "DeviceSynchronize",
            "Malloc",
            "Free",
        )
        counts = ", ".join(f"{sum(word in name for name in names)} {word}" for word in words)
        self.report("CUDA calls in a token (the profiler adds a DeviceSynchronize)", counts)
        self.report("Waits that offload counted in it", tokens[4].syncs - tokens[3].syncs)

    def _compare(self, model: Any) -> None:
        """With the same model on the CPU alone, which the tests hold against transformers."""
        ids = torch.tensor([self.prompt[:24]])

        def logits(model: Any) -> torch.Tensor:
            with torch.no_grad():
                prompt = model(ids[:, :-1])
                name = "cache" if "cache" in prompt else "past_key_values"
                step = model(ids[:, -1:], **{name: prompt[name]})
            return torch.cat((prompt.logits, step.logits), dim=1).double()

        ours = logits(model)
        exact = logits(model.float())
        offload.close(model)
        if not (kept := self.folder.with_suffix(".logits")).exists():
            torch.save(logits(offload.load(self.folder, gpu=0, ram="1GB", dtype="float32")), kept)
        reference = torch.load(kept, weights_only=True)
        errors = [((each - reference).norm() / reference.norm()).item() for each in (exact, ours)]
        self.report(
            "Error against the CPU", f"{errors[0]:.1e} in float32, {errors[1]:.1e} as timed"
        )
        assert errors[0] < 1e-3, "the answer differs in float32"
        assert errors[1] < 0.25, "the answer differs by more than 16-bit rounding can explain"


def _pinned_copy_rate(length: int = 32 * MIB, copies: int = 64) -> float:
    source = torch.ones(8, length, dtype=torch.uint8).pin_memory()
    target = torch.empty(length, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    for index in range(copies):
        target.copy_(source[index % len(source)], non_blocking=True)
    torch.cuda.synchronize()
    return copies * length / (time.perf_counter() - start)


def _use_stand_in_without_gpu() -> str | None:
    try:
        cuda.choose_index(None)
    except NoGpuError as error:
        sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
        from support.standin.card import Card

        card = Card(capacity=40 * MB)
        hardware.find_gpu, hardware.open_gpu = lambda _: 0, lambda _: card
        return str(error)
    return None


if __name__ == "__main__":
    name, work, out = sys.argv[1:]
    getattr(Part(name, Path(work), Path(out)), name)()
