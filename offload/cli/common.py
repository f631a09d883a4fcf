"""The flags that the verbs share, and where their output goes."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from offload.base.errors import UsageError
from offload.base.sizes import ProcessSize, format_size, parse_size

if TYPE_CHECKING:
    from offload.models.opening import Opening
    from offload.models.stats import Stats

Model = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A Hub id, a folder, a GGUF file, or REPO:Q4_K_M.", show_default=False
    ),
]
Ram = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="The most for the whole process: 2GB, 1.5GiB, 60%. By default, what is free.",
    ),
]
Gpu = Annotated[
    str | None,
    Option(
        metavar="SIZE", help="The most VRAM: 8GB, 60%; 0 is the CPU only. By default, what is free."
    ),
]
Cxl = Annotated[
    str | None,
    Option(metavar="SIZE", help="The most CXL memory; 0 is none. By default, what is free."),
]
CxlNodes = Annotated[
    str | None,
    Option(metavar="LIST", help="The NUMA nodes of that tier, such as 2,3. By default, CXL's."),
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[
    str, Option(metavar="NAME", help="Of activations: auto, float32, bfloat16 or float16.")
]
CtxSize = Annotated[
    int | None, Option("--ctx-size", "-c", min=1, help="A context that the budget must hold.")
]
KvCache = Annotated[
    str | None,
    Option(metavar="NAME", help="A smaller one: int8, which changes answers; inputs; inputs+int8."),
]
Threads = Annotated[
    int | None, Option("--threads", "-t", min=1, max=1024, help="By default, the physical cores.")
]
Quantize = Annotated[
    str | None,
    Option(metavar="NAME", help="q8_0, q4_k, q2_k or nf4. With A+B, rarely used experts get B."),
]
Config = Annotated[
    str | None, Option(metavar="MODEL", help="For a GGUF: the model whose config it needs.")
]
ExpertProfile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Remembers a mixture's most used experts, for a warm start."),
]
Fuse = Annotated[
    bool, Option("--fuse/--no-fuse", help="--no-fuse decodes with the model's own code alone.")
]
Draft = Annotated[
    str | None,
    Option(
        metavar="MODEL", help="A small model that guesses ahead, or ngram. The text is the same."
    ),
]
Profile = Annotated[
    Path | None,
    Option(metavar="FILE", help="From `offload calibrate`: places neurons by their use."),
]
Sparsity = Annotated[
    float | None,
    Option(metavar="SHARE", help="With --profile, of the neurons to skip. It changes answers."),
]
Method = Annotated[str, Option(metavar="NAME", help="full, lora or qlora.")]
Optimizer = Annotated[
    str,
    Option(
        metavar="NAME", help="adamw; with less state adamw8bit, galore or apollo; with none, zo."
    ),
]
OptimizerRank = Annotated[int, Option(min=1, max=4096, help="For galore and apollo.")]
Scratch = Annotated[
    list[Path] | None,
    Option(
        metavar="DIR",
        help="A fast drive for what RAM cannot hold, or several. By default, the cache.",
    ),
]
Mirror = Annotated[
    list[Path] | None,
    Option(metavar="DIR", help="A copy of the model on another drive, which shares the reads."),
]
Steps = Annotated[int | None, Option(min=1, max=2**31, help="Updates of the weights.")]
BatchSize = Annotated[int, Option(min=1, help="Examples in one pass.")]
Accumulate = Annotated[int, Option(min=1, help="Passes in one step.")]
SeqLen = Annotated[int, Option(min=2, help="The most tokens of an example.")]
LoraRank = Annotated[int, Option(min=1, max=4096, help="For lora and qlora.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
# `main` looks for this flag itself, since it applies to errors in any verb.
Verbose = Annotated[
    bool, Option("--verbose", "-v", help="Say more, and show a traceback with an error.")
]

_is_quiet = ContextVar("is_quiet", default=False)


def check_size(size: str | None, flag: str = "--ram") -> None:
    """Before the seconds that importing torch takes."""
    if size is not None:
        parse_size(size, flag, whole=100)


def cxl_options(size: str | None, nodes: str | None) -> dict[str, Any]:
    check_size(size, "--cxl")
    if nodes is not None and not re.fullmatch(r" *[0-9]{1,4}( *, *[0-9]{1,4})* *", nodes):
        raise UsageError(f"--cxl-nodes takes node numbers, such as 2,3, not {nodes!r}.")
    return {"cxl": size, "cxl_nodes": nodes and [*map(int, nodes.split(","))]}


def open_model(model: str, ram: str | None, gpu: str | None, **keywords: Any) -> "Opening":
    check_size(ram)
    check_size(gpu, "--gpu")
    from offload.models.opening import Opening

    return Opening(model, ram=ProcessSize(ram), gpu=gpu, **keywords)


def peak_memory(resident: int, stats: "Stats") -> str:
    if not stats.cxl_peak_bytes:
        return f"Peak RAM: {format_size(resident)}."
    on_cxl = format_size(stats.cxl_peak_bytes)
    return f"Peak memory: {format_size(resident)}, up to {on_cxl} of it on CXL."


def silence(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def note(text: object, end: str = "\n") -> None:
    """The work goes on if the reader has left, as `tee` does on Ctrl-C."""
    try:
        if not _is_quiet.get():
            print(text, end=end, file=sys.stderr, flush=True)
    except OSError:
        silence(sys.stderr.fileno())


@contextmanager
def without_notes() -> Iterator[None]:
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def emit(text: object, end: str = "\n") -> None:
    """Writes to stdout. A reader that has left, such as `head`, ends the command quietly."""
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:
        silence(sys.stdout.fileno())
        raise Exit from None


def emit_json(value: dict[str, Any]) -> None:
    emit(json.dumps(value))
