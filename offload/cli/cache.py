from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from offload.base.errors import UsageError
from offload.base.sizes import format_size
from offload.cli import flags
from offload.cli.output import emit, emit_json, note

if TYPE_CHECKING:
    from offload.storage.downloads import Download
    from offload.storage.weight_cache import Listed


def cache(
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help="Only this model, or this entry, as listed.")
    ] = None,
    clear: Annotated[
        bool, Option("--clear", help="Delete converted weights. Downloads stay.")
    ] = False,
    remove: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Delete a download, as listed: a repository, or REPO:Q4_K_M. May be repeated.",
        ),
    ] = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """List or delete downloads, and the weights that --quantize and --profile have made.

    \b
    Examples:
      offload cache
      offload cache --remove unsloth/Qwen3-30B-A3B-GGUF:Q8_0
      offload cache --clear
    """
    if remove and (model or clear):
        raise UsageError("--remove takes the download's name, and goes without MODEL and --clear.")
    if remove:
        _remove(remove, as_json)
    elif clear:
        _clear(model, as_json)
    else:
        _list(model, as_json)


def _list(model: str | None, as_json: bool) -> None:
    from offload.storage import downloads, weight_cache

    entries, found = weight_cache.list_entries(model), downloads.list_downloads(model)
    if model and not (entries or found):
        raise UsageError(f"The cache has nothing of {model}. `offload cache` lists what it has.")
    if as_json:
        emit_json({"entries": _entries_as_json(entries), "downloads": _downloads_as_json(found)})
        return
    _show_entries(entries, "in")
    for each in found:
        emit(f"{format_size(each.size):>8}  {'' if each.is_whole else '  '}{each.name}")
    if repositories := [each for each in found if each.is_whole]:
        total = format_size(sum(each.size for each in repositories))
        note(f"{total} downloaded to {downloads.hub_folder()}, by offload or by other programs")


def _clear(model: str | None, as_json: bool) -> None:
    from offload.storage import downloads, weight_cache

    entries = weight_cache.clear(model)
    if model and not entries:
        hint = "`offload cache` lists what it has."
        if downloads.list_downloads(model):
            hint = f"`offload cache --remove {model}` deletes its download."
        raise UsageError(f"The cache has no converted weights of {model}. {hint}")
    if as_json:
        emit_json({"deleted": _entries_as_json(entries)})
    else:
        _show_entries(entries, "deleted from")


def _remove(names: list[str], as_json: bool) -> None:
    from offload.storage import downloads

    removed, freed = downloads.remove(names)
    if as_json:
        emit_json({"removed": _downloads_as_json(removed), "freed_bytes": freed})
        return
    for each in removed:
        emit(f"{format_size(each.size):>8}  {each.name}")
    note(f"{format_size(freed)} deleted from {downloads.hub_folder()}")


def _show_entries(entries: list["Listed"], relation: str) -> None:
    for path, size, name, method in entries:
        emit(f"{path.stem}  {format_size(size):>8}  {method:<10} {name}")
    if entries:
        total = format_size(sum(entry.size for entry in entries))
        note(f"{total} {relation} {entries[0].path.parent}")
    else:
        note("The cache holds no converted weights.")


def _entries_as_json(entries: list["Listed"]) -> list[dict[str, Any]]:
    return [entry._asdict() | {"path": str(entry.path)} for entry in entries]


def _downloads_as_json(found: list["Download"]) -> list[dict[str, Any]]:
    return [
        {"name": e.name, "repository": e.repository, "size": e.size, "path": str(e.folder)}
        for e in found
    ]
