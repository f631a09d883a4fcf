import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from offload.base.errors import UsageError
from offload.base.sizes import parse_size
from offload.cli import flags
from offload.cli.groups import DecodingFlags, tracing_to, with_groups
from offload.cli.output import emit, emit_json, note
from offload.cli.perplexity import report_perplexity

_SYNTHETIC = "1GB"


@with_groups
def bench(
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help="As for run. Left out: a synthetic model.")
    ] = None,
    ram: Annotated[
        list[str] | None,
        flags.memory(metavar="SIZE", help="The most for the whole process. Several: 1GB,2GB."),
    ] = None,
    free: Annotated[
        list[str] | None,
        flags.memory(
            metavar="SIZE",
            help="Occupy all but this much memory, so that every engine has the same.",
        ),
    ] = None,
    gpu: Annotated[
        str | None,
        flags.memory(metavar="SIZE", help="The most VRAM. By default none, as for the peers."),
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
    synthetic: Annotated[
        str | None, Option(metavar="SIZE", help=f"Without a MODEL. By default, {_SYNTHETIC}.")
    ] = None,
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
    encoding: flags.Encoding = None,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw speed against memory, as .png, .svg or .pdf."),
    ] = None,
    *,
    loading: DecodingFlags,
    trace: flags.Trace = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Measure speed at one or more budgets, alone or beside other engines, or perplexity.

    \b
    Examples:
      offload bench HuggingFaceTB/SmolLM2-1.7B-Instruct --ram 2GB
      offload bench MODEL --free 1.5GB,2.2GB,3GB --against llama.cpp --plot speed.png
      offload bench MODEL --perplexity book.txt --quantize q4_k
    """
    budgets, frees, peers = _split(ram), _split(free), _split(against)
    for size in budgets:
        flags.check_size(size, "--ram")
    for size in frees:
        flags.check_size(size, "--free")
    flags.check_size(synthetic or None, "--synthetic")
    if llama_flags and not llama_bench:
        raise UsageError("--llama-flags are for the program of --llama-bench.")
    if (llama_bench or gguf) and "llama.cpp" not in peers:
        raise UsageError("--llama-bench and --gguf go with --against llama.cpp.")
    if synthetic and model:
        raise UsageError("--synthetic takes the place of a MODEL.")
    if chunks and not perplexity:
        raise UsageError("--chunks goes with --perplexity.")
    if encoding and not perplexity:
        raise UsageError("--encoding goes with --perplexity.")
    uses_gpu = gpu is not None and parse_size(gpu, "--gpu", whole=10**12) > 0
    if perplexity:
        if model is None or against or free or plot or len(budgets) > 1:
            raise UsageError(
                "--perplexity takes a MODEL and one --ram, without --against, --free or --plot."
            )
        loading = replace(loading, ram=next(iter(budgets), None), gpu=gpu or "0")
        with tracing_to(trace):
            report_perplexity(perplexity, encoding, prompt_tokens, chunks, as_json, model, loading)
        return
    from offload.benchmarking.plot import check_plot, write_plot

    plot = check_plot(plot) if plot else None
    from offload.benchmarking.report import format_report
    from offload.benchmarking.suite import Benchmark, run_benchmark

    program = [os.path.expanduser(llama_bench), *shlex.split(llama_flags)] if llama_bench else None
    benchmark = Benchmark(
        model=model,
        synthetic_size=synthetic or _SYNTHETIC,
        budgets=budgets,
        free=frees,
        gpu=gpu if uses_gpu else None,
        peers=peers,
        prompt_tokens=prompt_tokens,
        context=depth,
        new_tokens=max_tokens,
        repeats=repeats,
        loading={k: str(v) if isinstance(v, Path) else v for k, v in loading.given().items()},
        trace=trace,
        gguf=gguf,
        llama_bench=program,
    )
    result = run_benchmark(benchmark, note)
    if as_json:
        emit_json(result)
    else:
        emit(format_report(result))
    if plot:
        write_plot(result, plot)
    if any(row["error"] for row in result["results"]):
        raise Exit(1)


def _split(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",")]
