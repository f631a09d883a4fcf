"""Each flag that several verbs have is declared here, once."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from offload.base.errors import UsageError
from offload.base.sizes import parse_size
from offload.devices.registry import device_choices

# Each is a heading of --help.
memory: Callable[..., Any] = partial(Option, rich_help_panel="Memory")
loading: Callable[..., Any] = partial(Option, rich_help_panel="Model")
templating: Callable[..., Any] = partial(Option, rich_help_panel="Chat template")
speed: Callable[..., Any] = partial(Option, rich_help_panel="Speed")
answering: Callable[..., Any] = partial(Option, rich_help_panel="Answers")
training: Callable[..., Any] = partial(Option, rich_help_panel="Training")

Model = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A Hub id, a folder, a GGUF file, or REPO:Q4_K_M.", show_default=False
    ),
]
Ram = Annotated[
    str | None,
    memory(
        metavar="SIZE",
        help="The most for the whole process: 2GB, 1.5GiB, 60%. By default, what is free.",
    ),
]
Gpu = Annotated[
    str | None,
    memory(
        metavar="SIZE", help="The most VRAM: 8GB, 60%; 0 is the CPU only. By default, what is free."
    ),
]
Cxl = Annotated[
    str | None,
    memory(metavar="SIZE", help="The most CXL memory; 0 is none. By default, what is free."),
]
CxlNodes = Annotated[
    str | None,
    memory(metavar="LIST", help="The NUMA nodes of that tier, such as 2,3. By default, CXL's."),
]
Scratch = Annotated[
    list[Path] | None,
    memory(
        metavar="DIR",
        help="A fast drive for what RAM cannot hold, or several. By default, the cache.",
    ),
]
Mirror = Annotated[
    list[Path] | None,
    memory(metavar="DIR", help="A copy of the model on another drive, which shares the reads."),
]
Device = Annotated[str, memory(metavar="NAME", help=f"{device_choices('or')}.")]
CtxSize = Annotated[
    int | None, memory("--ctx-size", "-c", min=1, help="A context that the budget must hold.")
]
KvCache = Annotated[
    str | None,
    memory(metavar="NAME", help="A smaller one: int8, which changes answers; inputs; inputs+int8."),
]

Adapter = Annotated[str | None, loading(metavar="DIR", help="A PEFT adapter's folder or Hub id.")]
Dtype = Annotated[
    str, loading(metavar="NAME", help="Of activations: auto, float32, bfloat16 or float16.")
]
Config = Annotated[
    str | None, loading(metavar="MODEL", help="For a GGUF: the model whose config it needs.")
]
Revision = Annotated[str | None, loading(help="A branch, tag or commit on the Hub.")]
TrustRemoteCode = Annotated[
    bool, loading("--trust-remote-code", help="Run Python code that comes with the model.")
]

Threads = Annotated[
    int | None, speed("--threads", "-t", min=1, max=1024, help="By default, the physical cores.")
]
Quantize = Annotated[
    str | None,
    speed(
        metavar="NAME",
        help="fp12, which keeps bfloat16's answers; q8_0, q4_k, q2_k or nf4. With A+B, rarely "
        "used experts get B.",
    ),
]
ExpertProfile = Annotated[
    Path | None,
    speed(metavar="FILE", help="Remembers a mixture's most used experts, for a warm start."),
]
Fuse = Annotated[
    bool, speed("--fuse/--no-fuse", help="--no-fuse decodes with the model's own code alone.")
]
Draft = Annotated[
    str | None,
    speed(
        metavar="MODEL", help="A small model that guesses ahead, or ngram. The text is the same."
    ),
]
Profile = Annotated[
    Path | None,
    speed(metavar="FILE", help="From `offload calibrate`: places neurons by their use."),
]
Sparsity = Annotated[
    float | None,
    speed(metavar="SHARE", help="With --profile, of the neurons to skip. It changes answers."),
]

Method = Annotated[str, training(metavar="NAME", help="full, lora or qlora.")]
Optimizer = Annotated[
    str,
    training(
        metavar="NAME", help="adamw; with less state adamw8bit, galore or apollo; with none, zo."
    ),
]
OptimizerRank = Annotated[int, training(min=1, max=4096, help="For galore and apollo.")]
Steps = Annotated[int | None, training(min=1, max=2**31, help="Updates of the weights.")]
BatchSize = Annotated[int, training(min=1, help="Sequences in a pass.")]
Accumulate = Annotated[int, training(min=1, help="Passes in a step.")]
SeqLen = Annotated[int, training(min=2, help="The most tokens of an example.")]
LoraRank = Annotated[int, training(min=1, max=4096, help="For lora and qlora.")]

Trace = Annotated[
    Path | None, Option(metavar="FILE", help="Write a timeline, for ui.perfetto.dev.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
# `main` looks for this flag itself, since it applies to errors in any verb.
Verbose = Annotated[
    bool, Option("--verbose", "-v", help="Say more, and show a traceback with an error.")
]


def check_size(size: str | None, flag: str) -> None:
    """Before the seconds that importing torch takes."""
    if size is not None:
        parse_size(size, flag, whole=100)


def parse_object(text: str | None, flag: str) -> dict[str, Any]:
    try:
        value = json.loads("{}" if text is None else text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{flag} takes a JSON object, and this is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UsageError(f'{flag} takes a JSON object, such as {{"name": false}}.')
    return value


def parse_nodes(nodes: str | None) -> list[int] | None:
    if nodes is None:
        return None
    if not re.fullmatch(r" *[0-9]{1,4}( *, *[0-9]{1,4})* *", nodes):
        raise UsageError(f"--cxl-nodes takes node numbers, such as 2,3, not {nodes!r}.")
    return [*map(int, nodes.split(","))]
