from typing import Annotated

from typer import Argument, Option

from offload.base.errors import UsageError
from offload.base.sizes import format_size
from offload.cli import flags
from offload.cli.output import emit, emit_json, note


def cache(
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help="Only this model, or this entry, as listed.")
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Delete the entries.")] = False,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """List or delete the weights that --quantize and --profile have made.

    \b
    Example:
      offload cache --clear
    """
    from offload.storage import weight_cache

    entries = (weight_cache.clear if clear else weight_cache.list_entries)(model)
    if model and not entries:
        raise UsageError(f"The cache has nothing of {model}. `offload cache` lists what it has.")
    if as_json:
        listed = [entry._asdict() | {"path": str(entry.path)} for entry in entries]
        emit_json({"deleted" if clear else "entries": listed})
        return
    for path, size, name, method in entries:
        emit(f"{path.stem}  {format_size(size):>8}  {method:<10} {name}")
    if not entries:
        note("The cache holds no converted weights.")
        return
    total = format_size(sum(entry.size for entry in entries))
    note(f"{total} {'deleted from' if clear else 'in'} {entries[0].path.parent}")
