"""The flags that several commands share. Those of loading are made from config.py."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from offload.base.errors import UsageError
from offload.base.sizes import parse_size
from offload.config import DECLARED

# Each is a heading of --help.
memory: Callable[..., Any] = partial(Option, rich_help_panel="Memory")
templating: Callable[..., Any] = partial(Option, rich_help_panel="Chat template")
answering: Callable[..., Any] = partial(Option, rich_help_panel="Answers")
training: Callable[..., Any] = partial(Option, rich_help_panel="Training")


def of_option(name: str) -> Any:
    """Returns typer's description of the flag that config.py declares for a load option."""
    flag = DECLARED[name].flag
    assert flag
    option: Callable[..., Any] = partial(Option, rich_help_panel=flag.heading, help=flag.help)
    return option(*flag.names, metavar=flag.metavar, min=flag.min, max=flag.max)


def name_of(keyword: str) -> str:
    """Returns the flag that stands for a keyword, as --ctx-size does for ctx_size."""
    return f"--{keyword.replace('_', '-')}"


Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A Hub id, a folder, a GGUF file, REPO:Q4_K_M, or ollama:NAME.",
        show_default=False,
    ),
]
# These load options are also flags of commands that take no whole group.
Ram = Annotated[str | None, of_option("ram")]
Scratch = Annotated[list[Path] | None, of_option("scratch")]
CxlNodes = Annotated[str | None, of_option("cxl_nodes")]
Device = Annotated[str, of_option("device")]
Threads = Annotated[int | None, of_option("threads")]

Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="Of text that is not Unicode, such as cp1252 or shift_jis."),
]
# `offload.training.data.columns.parse_columns` turns its value into a mapping.
Columns = Annotated[
    list[str] | None,
    Option(metavar="OURS=YOURS", help="Names the data's columns: prompt=Frage,completion=Antwort."),
]
Trace = Annotated[
    Path | None, Option(metavar="FILE", help="Write a timeline, for ui.perfetto.dev.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
# `main` looks for this flag itself, since it applies to errors in any verb.
Verbose = Annotated[
    bool, Option("--verbose", "-v", help="Say more, and show a traceback with an error.")
]


def check_size(size: str | None, flag: str) -> None:
    """Refuses a bad size before the seconds that importing torch takes."""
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
