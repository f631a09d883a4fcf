import os
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from offload.base.errors import UsageError
from offload.base.sizes import parse_size
from offload.cli import common
from offload.cli.perplexity import report_perplexity


def bench(
    model: Annotated[
        str | None,
        Argument(metavar="[MODEL]", help="As for run. Left out: a synthetic model."),
    ] = None,
    ram: Annotated[
        list[str] | None,
        Option(metavar="SIZE", help="A budget for the whole process. Repeat it, or use 1GB,2GB."),
    ] = None,
    free: Annotated[
        list[str] | None,
        Option(
            metavar="SIZE",
            help="Occupy all but this much memory, so that every engine has the same.",
        ),
    ] = None,
    gpu: Annotated[
        str | None,
        Option(metavar="SIZE", help="VRAM for offload and accelerate. By default, the CPU only."),
    ] = None,
    against: Annotated[
        list[str] | None, Option(metavar="PEER", help="llama.cpp, accelerate or transformers.")
    ] = None,
    prompt_tokens: Annotated[
        int,
        Option("--prompt-tokens", "-p", min=1, help="For prefill, or in a chunk of --perplexity."),
    ] = 512,
    max_tokens: Annotated[int, Option("--max-tokens", "-n", min=1, help="For decode.")] = 48,
    depth: Annotated[int, Option(min=1, help="Prompt tokens that precede the decoding.")] = 32,
    repeats: Annotated[int, Option("--repeats", "-r", min=1, help="The median is shown.")] = 3,
    synthetic: Annotated[str, Option(metavar="SIZE", help="Of the synthetic model.")] = "1GB",
    llama_bench: Annotated[
        str | None,
        Option(
            metavar="PATH", help="llama.cpp's llama-bench. By default, llama-cpp-python is used."
        ),
    ] = None,
    llama_flags: Annotated[str, Option(help="More flags for llama-bench.")] = "",
    gguf: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="The model for llama.cpp. A Llama is converted."),
    ] = None,
    perplexity: Annotated[
        Path | None,
        Option(
            metavar="TEXT_FILE", exists=True, dir_okay=False, help="Measure quality, not speed."
        ),
    ] = None,
    chunks: Annotated[int | None, Option(min=1, help="The most that --perplexity scores.")] = None,
    quantize: common.Quantize = None,
    fuse: common.Fuse = True,
    draft: common.Draft = None,
    profile: common.Profile = None,
    sparsity: common.Sparsity = None,
    config: common.Config = None,
    expert_profile: common.ExpertProfile = None,
    dtype: common.Dtype = "auto",
    threads: common.Threads = None,
    revision: common.Revision = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Measure speed at one or more budgets, alone or beside other engines, or perplexity.

    Example: offload bench HuggingFaceTB/SmolLM2-1.7B-Instruct --free 2.2GB --against accelerate
    """
    for flag, sizes in (
        ("--ram", _split(ram)),
        ("--free", _split(free)),
        ("--synthetic", [synthetic]),
    ):
        for size in sizes:
            common.check_size(size, flag)
    uses_gpu = gpu is not None and parse_size(gpu, "--gpu", whole=10**12) > 0
    shared: dict[str, Any] = {
        "dtype": dtype,
        "threads": threads,
        "revision": revision,
        "fuse": fuse,
        "draft": draft,
        "profile": profile and str(profile),
        "sparsity": sparsity,
    }
    shared |= {"quantize": quantize, "config": config, "trust_remote_code": trust_remote_code}
    shared["expert_profile"] = expert_profile and str(expert_profile.expanduser())
    if perplexity:
        if model is None or against or free or len(_split(ram)) > 1:
            raise UsageError(
                "--perplexity takes a MODEL and one --ram, without --against or --free."
            )
        shared |= {"ram": next(iter(_split(ram)), None), "gpu": gpu or "0"}
        report_perplexity(perplexity, prompt_tokens, chunks, as_json, model, **shared)
        return
    from offload.benchmarking.report import format_report
    from offload.benchmarking.suite import Benchmark, run_benchmark

    benchmark = Benchmark(
        model=model,
        synthetic_size=synthetic,
        budgets=_split(ram),
        free=_split(free),
        gpu=gpu if uses_gpu else None,
        peers=_split(against),
        prompt_tokens=prompt_tokens,
        context=depth,
        new_tokens=max_tokens,
        repeats=repeats,
        **shared,
        gguf=gguf,
        llama_bench=[os.path.expanduser(llama_bench), *shlex.split(llama_flags)]
        if llama_bench
        else None,
    )
    result = run_benchmark(benchmark, common.note)
    if as_json:
        common.emit_json(result)
    else:
        common.emit(format_report(result))
    if any(row["error"] for row in result["results"]):
        raise Exit(1)


def _split(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",")]
