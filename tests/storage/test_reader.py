import errno
import os
import random

import pytest

from offload import CheckpointError
from offload.base import native
from offload.base.sizes import MIB
from offload.machine.arena import Arena
from offload.storage.files import Extent, LocalFile
from offload.storage.reader import Priority, Reader, lead, room_for

DATA = random.Random(0).randbytes(9 * MIB + 123)


@pytest.fixture(params=["native", "python"])
def engine(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(native, "MISSING", "as if there were no compiler")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path / "data"


def refuse_direct(monkeypatch, when):
    real_open = os.open

    def open_file(path, flags, *rest):
        if not flags & os.O_DIRECT:
            return real_open(path, flags, *rest)
        if when == "open":
            raise OSError(errno.EINVAL, "refused")
        return real_open(path, os.O_WRONLY)

    monkeypatch.setattr(os, "open", open_file)


@pytest.mark.parametrize("refused", [None, "open", "read"])
def test_unaligned_extents_arrive_whole(engine, path, monkeypatch, refused):
    if refused:
        refuse_direct(monkeypatch, refused)
    file, reader, arena, rng = LocalFile(path), Reader(), Arena(64 * MIB), random.Random(1)
    assert not (refused and file.is_direct)
    extents = [Extent(file, 0, len(DATA)), Extent(file, len(DATA) - 1, 1)]
    for _ in range(40):
        offset = rng.randrange(len(DATA))
        extents.append(Extent(file, offset, rng.randint(1, min(MIB, len(DATA) - offset))))
    address, pending = arena.address, []
    for extent in extents:
        pending.append((reader.submit([extent], address, rng.choice(list(Priority))), address))
        address += room_for(extent)
    rng.shuffle(pending)
    for ticket, address in pending:
        reader.wait(ticket)
        _, offset, length = extent = ticket.extents[0]
        assert native.bytes_at(address + lead(extent), length) == DATA[offset : offset + length]
    assert reader.bytes_read == sum(lead(extent) + extent.length for extent in extents)


def test_an_urgent_read_overtakes_the_queue_and_cancelling_stops_it(engine, path):
    file, reader, arena = LocalFile(path), Reader(threads=1), Arena(16 * MIB)
    large = Extent(file, 0, 8 * MIB)
    for _ in range(500):
        reader.submit([large], arena.address, Priority.PREFETCH)
    reader.wait(reader.submit([Extent(file, 0, 10)], arena.address + 8 * MIB, Priority.BACKGROUND))
    reader.cancel_all()
    assert reader.bytes_read < 400 * large.length


def test_units_that_share_a_ticket_may_each_cancel_it(engine, path):
    reader, arena = Reader(), Arena(MIB)
    ticket = reader.submit([Extent(LocalFile(path), 0, 10)], arena.address, Priority.PREDICTED)
    reader.cancel(ticket)
    reader.cancel(ticket)
    reader.wait(reader.submit(ticket.extents, arena.address, Priority.PREDICTED))
    assert native.bytes_at(arena.address, 10) == DATA[:10]


@pytest.mark.parametrize("change", ["truncate", "overwrite"])
def test_a_file_that_changes_raises(engine, path, change):
    os.utime(path, (1, 1))
    file, reader, arena = LocalFile(path), Reader(), Arena(MIB)
    with path.open("r+b") as handle:
        handle.truncate(100) if change == "truncate" else handle.write(b"x")
    with pytest.raises(CheckpointError, match="changed while it was in use"):
        reader.wait(reader.submit([Extent(file, 8192, 100)], arena.address, Priority.DEMAND))


def test_of_several_files_the_one_that_was_cut_short_is_named(engine, path):
    (other := path.with_name("other")).write_bytes(DATA[:20_000])
    extents = [Extent(LocalFile(each), 8192, 100) for each in (path, other)]
    reader, arena = Reader(), Arena(MIB)
    os.truncate(other, 100)
    with pytest.raises(CheckpointError, match="other changed while it was in use"):
        reader.wait(reader.submit(extents, arena.address, Priority.DEMAND))


def test_a_failed_read_raises(engine, path):
    file, reader, arena = LocalFile(path), Reader(), Arena(MIB)
    with path.open("ab") as unreadable:
        os.dup2(unreadable.fileno(), file.descriptor)
    with pytest.raises(CheckpointError, match=r"Reading .*data failed"):
        reader.wait(reader.submit([Extent(file, 0, 100)], arena.address, Priority.DEMAND))


def test_a_file_stays_open_until_its_reader_has_stopped(tmp_path):
    (tmp_path / "data").write_bytes(bytes(8192))
    file, reader, arena = LocalFile(tmp_path / "data"), Reader(), Arena(8192)
    is_open = file.close
    reader.submit((Extent(file, 0, 8192),), arena.address, Priority.PREFETCH)
    del file
    assert is_open.alive
    reader.close()
    assert not is_open.alive
