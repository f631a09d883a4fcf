"""A benchmark: each engine at each memory setting, in turn, several times over."""

import importlib.util
import random
import re
import shutil
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, cast

import torch

from offload.api import close
from offload.base.errors import CheckpointError, OffloadError, UsageError
from offload.base.folders import cache_folder
from offload.base.sizes import ProcessSize, format_size, parse_size
from offload.benchmarking import engines, equal_memory, llama_gguf
from offload.benchmarking.job import Job, Measurement
from offload.benchmarking.synthetic import write_synthetic
from offload.config import Options
from offload.engine.bounds import Use, Verdict, judge
from offload.engine.runtime import runtime_of
from offload.loading.budgets import budget_for
from offload.loading.inspection import Inspection, inspect_model
from offload.loading.loader import download, load_model
from offload.loading.planning import LoadPlan, Purpose, plan_load
from offload.loading.source import GgufSource
from offload.machine.cpu import cpu_name
from offload.machine.load import BUSY_CORES
from offload.machine.system import system_memory

PEERS = ("llama.cpp", "accelerate", "transformers")

_TEXT = (
    "The lighthouse keeper kept a notebook of the weather. Each morning she wrote down the wind, "
    "the height of the waves and the colour of the sky, and each evening she compared what had "
    "happened with what she had expected. After some years she noticed that a red dawn was often "
    "followed by rain, that the gulls came inland before a gale, and that fog arrived when warm "
    "air crossed cold water. The fishermen began to ask her advice before they sailed, and she "
    "explained to them, as simply as she could, why each of these signs could be trusted. "
)


@dataclass(frozen=True)
class Benchmark:
    """What to measure: a model, its memory settings, the peers and the lengths."""

    model: str | None = None  # None makes a synthetic one
    synthetic_size: str = "1GB"
    budgets: list[str] = field(default_factory=list)
    free: list[str] = field(default_factory=list)
    gpu: str | None = None
    peers: list[str] = field(default_factory=list)
    prompt_tokens: int = 512
    context: int = 32
    new_tokens: int = 48
    most_seconds: float | None = None  # ends a slow engine's decoding early
    repeats: int = 3
    gguf: Path | None = None
    llama_bench: list[str] | None = None
    loading: dict[str, Any] = field(default_factory=dict)  # load options, sent to workers as JSON
    trace: Path | None = None


@dataclass(frozen=True)
class _Setting:
    ram: str | None = None
    free: int | None = None

    def label(self, engine: str) -> str:
        if self.free:
            return f"{format_size(self.free)} free"
        return f"--ram {self.ram}" if self.bytes_for(engine) else "no limit"

    def bytes_for(self, engine: str) -> int | None:
        if self.ram and engine in ("offload", "accelerate"):
            return parse_size(self.ram, "--ram", system_memory().total)
        return self.free


def run_benchmark(benchmark: Benchmark, on_run: Callable[[str], object]) -> dict[str, Any]:
    """Returns the medians, with every run beside them. `on_run` is told of each stage."""
    _check_peers(benchmark)
    if benchmark.trace and not benchmark.trace.expanduser().parent.is_dir():
        raise UsageError(f"--trace {benchmark.trace}: there is no such folder.")
    total = system_memory().total
    settings = [_Setting(ram=size) for size in benchmark.budgets]
    settings += [_Setting(free=parse_size(size, "--free", total)) for size in benchmark.free]
    for setting in settings:
        if setting.free is not None:
            equal_memory.check_possible(setting.free)
    with ExitStack() as stack:

        def scratch() -> Path:
            cache_folder().mkdir(parents=True, exist_ok=True)
            return Path(stack.enter_context(tempfile.TemporaryDirectory(dir=cache_folder())))

        if (model := benchmark.model) is None:
            on_run("Writing a synthetic model")
            model = str(scratch())
            write_synthetic(Path(model), parse_size(benchmark.synthetic_size, "--synthetic"))
        load_plan, prompt = _prepare(model, benchmark)
        inspection = load_plan.inspection
        if not settings and benchmark.model is None:
            plan = load_plan.report()
            half = format_size(plan.least_budget_bytes + plan.weight_bytes / 2)
            settings = [_Setting(), _Setting(ram=half)]
        gguf = benchmark.gguf or _gguf_of(inspection)
        if "llama.cpp" in benchmark.peers and not gguf:
            on_run("Copying the model to GGUF")
            gguf = scratch() / "model.gguf"
            llama_gguf.write_gguf(
                gguf, inspection.config, inspection.checkpoint, inspection.hardware.isa
            )
        stack.enter_context(equal_memory.holding_most([each.free for each in settings]))
        rows = _alternate(benchmark, settings or [_Setting()], load_plan, prompt, gguf, on_run)
    return {
        "model": benchmark.model or "synthetic",
        "weight_bytes": load_plan.needs.weight_bytes,
        "dtype": load_plan.needs.dtype,
        "cpu": cpu_name(),
        "gpu_budget": benchmark.gpu,
        "kernels": inspection.hardware.isa.name,
        "threads": torch.get_num_threads(),
        "prompt_tokens": len(prompt),
        "context": min(benchmark.context, len(prompt)),
        "new_tokens": benchmark.new_tokens,
        "repeats": benchmark.repeats,
        "has_false_routing": bool(load_plan.needs.experts and benchmark.llama_bench and gguf),
        "was_busy": any(row["busy_runs"] for row in rows),
        "results": rows,
    }


def _check_peers(benchmark: Benchmark) -> None:
    for peer in benchmark.peers:
        if peer not in PEERS:
            raise UsageError(f"--against {peer} is not one of {', '.join(PEERS)}.")
    if "llama.cpp" in benchmark.peers:
        if benchmark.gpu and not benchmark.llama_bench:
            raise UsageError(
                "With --gpu, llama.cpp needs a CUDA build's --llama-bench, and the layers that fit "
                "the same budget, as in --llama-flags '-ngl 12'."
            )
        if benchmark.llama_bench and not shutil.which(benchmark.llama_bench[0]):
            raise UsageError(f"{benchmark.llama_bench[0]} is not a program that can be run.")
        if not benchmark.llama_bench and not importlib.util.find_spec("llama_cpp"):
            raise UsageError(
                "--against llama.cpp needs --llama-bench PATH, or `pip install llama-cpp-python`."
            )
    if "accelerate" in benchmark.peers:
        _require_package("accelerate")


def _require_package(name: str) -> None:
    if not importlib.util.find_spec(name):
        raise UsageError(f"This comparison needs {name}: run `pip install {name}`.")


def _gguf_of(inspection: Inspection) -> Path | None:
    is_gguf = isinstance(inspection.source, GgufSource)
    return inspection.checkpoint.local_files[0].path if is_gguf else None


def _prepare(model: str, benchmark: Benchmark) -> tuple[LoadPlan, list[int]]:
    """Checks the benchmark, and downloads and converts the weights. Returns a plan and a prompt."""
    options = Options.from_keywords(benchmark.loading | {"gpu": benchmark.gpu or 0})
    inspection = inspect_model(model, options, covers_process=True)
    inspection.require_text_model()
    longest = max(benchmark.prompt_tokens + 1, benchmark.context + benchmark.new_tokens + 1)
    if inspection.context and longest > inspection.context:
        raise UsageError(
            f"The benchmark needs {longest} tokens, and the context holds {inspection.context}. "
            "Lower --prompt-tokens or --max-tokens."
        )
    if isinstance(inspection.source, GgufSource):
        if others := set(benchmark.peers) - {"llama.cpp"}:
            raise UsageError(f"{min(others)} would expand a GGUF. Use --against llama.cpp.")
    elif "llama.cpp" in benchmark.peers and not benchmark.gguf:
        if inspection.quant_types or inspection.parsed.quantization:
            raise UsageError("llama.cpp needs a GGUF with as many bits. Pass one with --gguf.")
        llama_gguf.require_convertible(inspection.config)
    count = benchmark.prompt_tokens
    try:
        text = _TEXT * (count // len(_TEXT.split()) + 1)
        prompt = inspection.tokenizer(text, verbose=False)["input_ids"][:count]
    except CheckpointError:  # without a tokenizer, any tokens cost a dense model the same
        ids = range(inspection.config.get_text_config().vocab_size)
        prompt = random.Random(0).choices(ids, k=count)
    plan = plan_load(inspection, Purpose.SHOW)
    for size in benchmark.budgets:
        ram = replace(cast(ProcessSize, plan.ram), size=size)
        budget_for(inspection.hardware, plan.needs, None, ram, is_real=False)
    download(plan)
    # Weights are converted once, and not in the first timed run.
    if options.quantize or options.profile:
        loaded = load_model(plan)
        files = runtime_of(loaded).parts.files
        cached = tuple(each for each in files if each not in inspection.checkpoint.local_files)
        plan = replace(plan, cached_files=cached)
        close(loaded)
    return plan, prompt


def _alternate(
    benchmark: Benchmark,
    settings: list[_Setting],
    load_plan: LoadPlan,
    prompt: list[int],
    gguf: Path | None,
    on_run: Callable[[str], object],
) -> list[dict[str, Any]]:
    """Runs every case in turn, `repeats` times over, and returns a row of results for each."""
    own_path = _gguf_of(load_plan.inspection) or load_plan.inspection.source.folder.path
    # A peer that a budget does not bind is run once for all budgets.
    cases = {
        (engine, setting.label(engine)): setting
        for setting in settings
        for engine in ("offload", *benchmark.peers)
    }
    runs: dict[tuple[str, str], list[Measurement]] = {case: [] for case in cases}
    failures = {}
    files = [file.path for file in load_plan.files] + ([gguf] if gguf else [])
    for repeat in range(benchmark.repeats):
        for case, setting in cases.items():
            if case in failures:
                continue
            engine, label = case
            on_run(f"Run {repeat + 1} of {benchmark.repeats}: {engine}, {label}")
            job = Job(
                engine=engine,
                model=str(gguf if engine == "llama.cpp" else own_path),
                prompt=prompt,
                context=min(benchmark.context, len(prompt)),
                new_tokens=benchmark.new_tokens,
                ram=setting.ram,
                dtype=load_plan.needs.dtype,
                threads=torch.get_num_threads(),
                trust_remote_code=bool(benchmark.loading.get("trust_remote_code")),
                gpu=benchmark.gpu,
                most_seconds=benchmark.most_seconds,
                options=benchmark.loading | {"revision": None},  # it is a local folder by now
                trace=None if repeat else _trace_for(benchmark.trace, setting, settings),
            )
            with equal_memory.leaving_free(setting.free, files) if setting.free else nullcontext():
                try:
                    runs[case].append(engines.measure(job, benchmark.llama_bench))
                except OffloadError as error:
                    failures[case] = str(error)
    return [
        {"engine": case[0], "memory": case[1], "error": failures.get(case)}
        | {"memory_bytes": setting.bytes_for(case[0])}
        | _summary(runs[case], load_plan)
        for case, setting in cases.items()
    ]


def _trace_for(path: Path | None, setting: _Setting, settings: list[_Setting]) -> str | None:
    if path and len(settings) > 1:
        label = re.sub(r"[^\w.%]+", "-", setting.label("offload")).strip("-")
        path = path.with_name(f"{path.stem}-{label}{path.suffix}")
    return str(path) if path else None


def _summary(runs: list[Measurement], load_plan: LoadPlan) -> dict[str, Any]:
    """Returns the median of each figure, the verdict on them, and the runs themselves."""
    row: dict[str, Any] = {}
    for each in fields(Measurement):
        known = [value for run in runs if (value := getattr(run, each.name)) is not None]
        row[each.name] = statistics.median(known) if known else None
    if row["host_share"] is None:
        row |= dict.fromkeys(Verdict._fields)
    else:
        use = Use(*(row[name] for name in Use._fields))
        has_draft = load_plan.inspection.options.has_draft
        row |= judge(use, bool(load_plan.needs.quant_types), has_draft)._asdict()
    loads = [run.busy_cores or 0 for run in runs]
    row["busy_cores"] = max(loads, default=None)  # A median would hide the busiest run.
    row["busy_runs"] = sum(load > BUSY_CORES for load in loads)
    return row | {"runs": [asdict(run) for run in runs]}
