"""Writes a sequence's files on a thread of its own, so that no pass waits for the drive.

Only the batch's thread may read KV blocks. It copies a few pieces out between passes, as far as the
writer has room for them.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from queue import SimpleQueue

from offload.base.errors import one_line
from offload.base.notices import say_once
from offload.kv_cache.prefix import Prefix
from offload.kv_cache.stored import contents
from offload.kv_cache.stored.contents import Contents
from offload.kv_cache.stored.file_format import PIECE_BYTES, Piece, pieces_of, write_piece
from offload.kv_cache.stored.folder import PromptFolder
from offload.kv_cache.stored.names import SEGMENT, STATE, Chain

QUEUED_BYTES = 2 * PIECE_BYTES  # The writer gets no further piece while it holds this many.
_HEADER_BYTES, _STREAM_BYTES = 6144, 512  # bounds on what a file holds beside its rows


class _CancelledError(Exception):
    """No more pieces will come."""


class Saving:
    """The saving of one prefix, as the batch's thread sees it."""

    def __init__(
        self, folder: PromptFolder, chain: Chain, prefix: Prefix, wake: threading.Event
    ) -> None:
        """`wake` is set whenever `feed` has something to do."""
        self._files = files = dict(_files_of(chain, prefix))
        self._writer = _Writer(folder, chain, _sizes(chain, prefix, files), wake)
        self._pieces: Iterator[Piece] | None = None
        self._queued_bytes = 0
        self._writer.start()

    def feed(self) -> bool:
        """Gives the writer a few pieces without waiting. Returns False once it has finished."""
        writer = self._writer
        if self._pieces is None and writer.missing is not None:
            self._pieces = _all_pieces({name: self._files[name] for name in writer.missing})
        most = writer.written_bytes + QUEUED_BYTES
        while self._pieces and self._queued_bytes < most:
            if (piece := next(self._pieces, None)) is None:
                break
            self._queued_bytes += sum(map(len, piece))
            writer.pieces.put(piece)
        return not writer.has_finished

    def cancel(self) -> None:
        """Lets go of the prefix. The files that are whole stay."""
        self._files, self._pieces = {}, iter(())
        self._writer.pieces.put(None)


class _Writer(threading.Thread):
    """Does all that touches the drive. It holds no KV block."""

    def __init__(
        self, folder: PromptFolder, chain: Chain, sizes: Mapping[str, int], wake: threading.Event
    ) -> None:
        super().__init__(name="offload-prompts", daemon=True)
        self._folder, self._chain, self._sizes, self._wake = folder, chain, sizes, wake
        self.missing: list[str] | None = None  # the files whose pieces it expects, once it knows
        # An empty piece ends a file, and None cancels the rest.
        self.pieces: SimpleQueue[Piece | None] = SimpleQueue()
        self.written_bytes, self.has_finished = 0, False

    def run(self) -> None:
        try:
            self._write_all()
        except _CancelledError:
            pass
        except Exception as error:  # Whatever it is, it costs only speed.
            why = getattr(error, "strerror", None) or one_line(error)
            say_once(f"Some prompts cannot be written to {self._folder.path}: {why}.")
        finally:
            self.has_finished = True
            self._wake.set()

    def _write_all(self) -> None:
        with self._folder.drafting() as drafts:
            self.missing = self._folder.make_room(self._sizes)
            self._wake.set()
            for name in self.missing:
                with self._folder.creating(drafts, name) as output:
                    checksum = 0
                    while piece := self.pieces.get():
                        checksum = write_piece(output, piece, checksum)
                        self.written_bytes += sum(map(len, piece))
                        self._wake.set()
                    if piece is None:
                        raise _CancelledError
        if self.missing:
            self._remove_outgrown()
            self._folder.make_room(self._sizes)  # Another process may have written meanwhile.

    def _remove_outgrown(self) -> None:
        """Removes the files of unfinished segments whose tokens a longer one now has."""
        chain = self._chain
        for segment, names in chain.neighbours(self._folder.files()):
            if (own := chain.name(segment.stop, SEGMENT)) in names:
                for each in names:
                    if each.kind == SEGMENT and each != own and chain.passes_through(segment, each):
                        self._folder.remove(str(each))


def _files_of(chain: Chain, prefix: Prefix) -> Iterator[tuple[str, Callable[[], Contents]]]:
    """Yields each file's name and what makes its contents. A state follows the keys it needs."""
    for segment in chain.segments:
        tokens = chain.ids[segment.start : segment.stop].tolist()
        make = partial(contents.of_segment, prefix, segment, tokens)
        yield str(chain.name(segment.stop, SEGMENT)), make
        for place in sorted(each for each in prefix.marks if each - 1 in segment):
            yield str(chain.name(place, STATE)), partial(contents.of_mark, prefix.marks[place])


def _sizes(
    chain: Chain, prefix: Prefix, files: Mapping[str, Callable[[], Contents]]
) -> dict[str, int]:
    """Returns a bound on each file's bytes. The first segment stands for the others, which may
    each have one more row of an indexer's, and the last mark for all marks."""

    def size(made: Contents) -> int:
        rows = (each.nbytes + each.nbytes // max(1, len(each.rows)) for each in made.streams)
        return _HEADER_BYTES + _STREAM_BYTES * len(made.streams) + sum(rows)

    of_segment = size(contents.of_segment(prefix, chain.segments[0], []))
    of_state = size(contents.of_mark(prefix.marks[max(prefix.marks)])) if prefix.marks else 0
    return {name: of_state if name.endswith(STATE) else of_segment for name in files}


def _all_pieces(files: Mapping[str, Callable[[], Contents]]) -> Iterator[Piece]:
    for name, make in files.items():
        yield from pieces_of(name, *make())
        yield ()
