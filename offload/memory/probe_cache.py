"""Keeps measured rates from one run to the next."""

import contextlib
import json
import platform
from collections.abc import Callable

from offload.base.folders import cache_folder, replace_text

FORMAT_VERSION = 1


def cached(
    name: str,
    length: int,
    measure: Callable[[int], dict[str, float]],
    fields: tuple[str, ...],
    refresh: bool,
) -> dict[str, float]:
    """A result that was measured in a smaller sample than `length` allows is measured again."""
    path, key = cache_folder() / "probe.json", f"{platform.node()}: {name}"
    entries = {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(path.read_bytes())
        entries = dict(stored["entries"]) if stored["version"] == FORMAT_VERSION else {}
        known = {field: float(entries[key][field]) for field in fields}
        is_sane = all(0 < value < 1e18 for value in known.values())
        if is_sane and not refresh and 2 * entries[key]["sample_bytes"] >= length:
            return known
    if measured := measure(length):
        entries[key] = {**measured, "sample_bytes": length}
        with contextlib.suppress(OSError):  # without a writable cache, measure each time
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_text(path, json.dumps({"version": FORMAT_VERSION, "entries": entries}))
    return measured
