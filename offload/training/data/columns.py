"""Maps a row's columns to their meanings, by the names that offload knows and by `--columns`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from offload.base.errors import UsageError
from offload.training.data.values import is_empty

Layout = tuple[str, ...]  # Names that together make a row usable.

_MOST_LISTED = 30


def parse_columns(values: Iterable[str] | None) -> dict[str, str]:
    """Maps our names to the file's, from each `--columns OURS=YOURS,...`.

    `OURS=` maps to no column, so that a column which has our name is ignored.
    """
    mapping: dict[str, str] = {}
    for value in values or ():
        # A comma may be part of the file's name for a column, unless `OURS=` follows it.
        for part in re.split(r",(?=\s*\w+\s*=)", value.rstrip(", ")):
            ours, equals, theirs = part.partition("=")
            if not equals or not (ours := normalize(ours)):
                raise UsageError(
                    "--columns takes OURS=YOURS, such as prompt=Frage,completion=Antwort, "
                    f"not {part!r}."
                )
            if mapping.setdefault(ours, theirs.strip()) != theirs.strip():
                raise UsageError(f"--columns names {ours} twice.")
    return mapping


def normalize(name: str) -> str:
    return name.lstrip("\ufeff").strip().lower()


def listed(names: Iterable[str]) -> str:
    shown = [name.strip()[:40] for name in names if name.strip()]
    more = ", ..." if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + more


@dataclass(frozen=True)
class Columns:
    """The sets of columns that a command can use, and the user's names for them."""

    layouts: Sequence[Layout]  # The first that fits is taken.
    mapping: Mapping[str, str]  # It maps our names to the file's.
    advice: str  # It says what a row needs, and shows `--columns`.

    def check_mapping(self, known: Collection[str]) -> None:
        for ours, theirs in self.mapping.items():
            if theirs and ours not in known:
                raise UsageError(
                    f"--columns takes offload's name and then the file's, and {ours} is not one "
                    f"of offload's. {self.advice}."
                )

    def rename(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the fields under our names, which are in lower case."""
        fields = {normalize(name): value for name, value in given.items()}
        fields |= {name: value for name, value in given.items() if name in fields}
        mapped = {ours: normalize(theirs) for ours, theirs in self.mapping.items() if theirs}
        replaced = {*self.mapping, *mapped.values()}
        kept = {name: value for name, value in fields.items() if name not in replaced}
        return kept | {ours: fields[theirs] for ours, theirs in mapped.items() if theirs in fields}

    def absent(self, names: Iterable[str]) -> set[str]:
        """Returns the columns that the user mapped, and that are not among these names."""
        present = {normalize(name) for name in names}
        return {e for e in self.mapping.values() if e and normalize(e) not in present}

    def layout(self, fields: Mapping[str, Any]) -> Layout | None:
        """Returns the layout that renamed fields fit, preferring a mapped or a filled one."""
        fitting = [each for each in self.layouts if all(name in fields for name in each)]

        def merit(layout: Layout) -> tuple[int, bool]:
            mapped = sum(name in self.mapping for name in layout)
            return mapped, not all(is_empty(fields[name]) for name in layout)

        return max(fitting, key=merit, default=None)

    def matches(self, names: Iterable[str]) -> int:
        """Returns the size of the largest layout that these columns of the file fill, or 0."""
        own = self.rename(dict.fromkeys(names)).keys()
        return max((len(each) for each in self.layouts if own >= set(each)), default=0)

    def complaint(self, names: Collection[str]) -> str:
        """Returns the reason why a row or a header with these names cannot be used."""
        has = f"it has {listed(names) or 'no fields'}"
        if absent := self.absent(names):
            return f"{has}, but not {listed(sorted(absent))}, which --columns names"
        return f"{has}. {self.advice}"
