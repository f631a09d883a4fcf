"""The entry point: the verbs, and how errors are shown."""

import functools
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from offload.base.errors import OffloadError, one_line
from offload.base.platforms import require_supported_platform
from offload.cli import bench, cache, calibrate, export, finetune, merge, plan, probe, run, serve
from offload.cli.flags import Verbose
from offload.cli.output import note, printable


def _where_supported(verb: Callable[..., None]) -> Callable[..., None]:
    """Makes a command refuse an unsupported platform. Its `--help` works anywhere."""

    @functools.wraps(verb)
    def checked(**flags: object) -> None:
        require_supported_platform()
        verb(**flags)

    return checked


def _with_bare_switches(parameters: list[Any]) -> list[Any]:
    """Typer would list a switch with `<bool>`, as if it took a value."""
    for each in parameters:
        if isinstance(each, TyperOption) and each.is_flag:
            each.metavar = ""
    return parameters


class _Verb(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))


class _Program(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))


app = typer.Typer(
    cls=_Program, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for verb in (
    run.run,
    serve.serve,
    finetune.finetune,
    merge.merge,
    export.export,
    calibrate.calibrate,
    plan.plan,
    probe.probe,
    bench.bench,
    cache.cache,
):
    app.command(cls=_Verb)(_where_supported(verb))


@app.callback(invoke_without_command=True)
def options(
    shows_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    verbose: Verbose = False,
) -> None:
    """Run and fine-tune Hugging Face models that do not fit in memory."""
    if shows_version:
        print(version("offload"))
        raise typer.Exit


def main() -> None:
    is_verbose = not {"--verbose", "-v"}.isdisjoint(sys.argv[1:])
    if not is_verbose:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        # PEFT imports it, and it then warns about kernels that offload does not use.
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Leaving by an exception lets temporary folders and child processes be cleaned up.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="offload")
    except Exception as error:
        if is_verbose:
            traceback.print_exc()
        elif isinstance(error, OffloadError):
            note(printable(f"error: {error}", sys.stderr))
        else:
            text = f"error: {type(error).__name__}: {one_line(error)} (--verbose shows where)"
            note(printable(text, sys.stderr))
        sys.exit(1)
