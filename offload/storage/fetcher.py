"""Describes reads to the native core in advance, so that it can make them within a token."""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import cast

from offload.base import native
from offload.storage.assembly import Assembly
from offload.storage.files import ALIGNMENT, Extent, LocalFile
from offload.storage.mirrors import Drive
from offload.storage.reader import Reader, Ticket, on_disk, room_for


def make_fetcher(reader: Reader, requests: Sequence[Sequence[Extent]]) -> "native.core.Fetcher":
    """Returns a fetcher whose request n reads `requests[n]` as `Reader.submit` would.

    The core checks that a file has not changed. It calls Python only for an error, for rows that
    must be assembled, and to drop the pages of a buffered read.
    """
    files: dict[tuple[LocalFile, bool], int] = {}  # Each is listed anew where it is assembled.
    ranges, firsts = array("q"), array("q", [0])
    for extents in requests:
        start = 0
        for extent in extents:
            target, is_assembled = start, isinstance(extent.file, Assembly)
            for part in on_disk(extent):
                number = files.setdefault((cast(LocalFile, part.file), is_assembled), len(files))
                skip, room = part.offset % ALIGNMENT, room_for(part)
                ranges.extend((number, part.offset - skip, room, skip + part.length, target))
                target += room
            start = start + room_for(extent) if is_assembled else target
        firsts.append(len(ranges) // 5)
    listed = [_copies_of(file) for file, _ in files]
    drives = {id(drive): drive.rate for copies in listed for _, drive in copies}
    numbers = {key: number for number, key in enumerate(drives)}
    return native.core.Fetcher(
        reader.queue,
        [[native.core.FileCopy(reader.hold(e), numbers[id(on)]) for e, on in c] for c in listed],
        [
            is_assembled or not all(each.is_direct for each, _ in copies)
            for (_, is_assembled), copies in zip(files, listed, strict=True)
        ],
        list(drives.values()),
        ranges,
        firsts,
        partial(_conclude, reader, requests),
        reader.require_threads,
    )


def _copies_of(file: LocalFile) -> Sequence[tuple[LocalFile, Drive]]:
    return file.mirrors.copies if file.mirrors else [(file, Drive(1))]


def _conclude(
    reader: Reader, requests: Sequence[Sequence[Extent]], number: int, address: int, status: int
) -> None:
    parts = [
        part._replace(file=copy)
        for extent in requests[number]
        for part in on_disk(extent)
        for copy, _ in _copies_of(cast(LocalFile, part.file))
    ]
    reader.conclude(Ticket(-1, requests[number], address, parts), status)
