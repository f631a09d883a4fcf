"""The program of the process that runs llguidance. It imports nothing of offload's.

A schema can make llguidance overflow its stack, or take any amount of memory or time. In a process
of its own that ends only the process, and the system enforces the limits of each call.

Messages are pickled tuples on the standard streams. A call is (method, bytes, seconds, arguments).
Its answer is ("result" or "error", value, bytes held). Before that, the worker may send
("tokenize", text, 0), which is answered with the tokens.
"""

import ctypes
import mmap
import pickle
import resource
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# A weak model would otherwise write blanks until it runs out of tokens.
_OPTIONS: Any = {"whitespace_pattern": r"[ ]?|\n[ \t]{0,40}", "coerce_one_of": True}
# Real tools' schemas have keywords that no grammar can follow, such as uniqueItems.
_OPTIONS["lenient"] = True
# The tokens that can stand in any string get a mask in advance. llguidance's further slices serve
# strings of limited length, and nearly double the memory of a large vocabulary.
_SLICES = [r'[^"\\\x00-\x1F\x7F]+']


class _Tokens(Sequence[bytes]):
    """The tokens' bytes as a sequence, which makes each object only when it is read."""

    def __init__(self, data: bytes, offsets: bytes) -> None:
        self._data, self._offsets = data, memoryview(offsets).cast("q")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        return self._data[self._offsets[index] : self._offsets[index + 1]]


class _Vocabulary(SimpleNamespace):
    """Stands in for a tokenizer to llguidance, and asks the parent process to tokenize."""

    def __call__(self, text: str) -> list[int]:
        _send("tokenize", text, 0)
        ids: list[int] = pickle.load(sys.stdin.buffer)
        table = self.table
        if table and (
            table.decode_bytes(ids) != text.encode() or any(map(table.is_special_token, ids))
        ):
            # The tokenizer has changed the text, or has taken some of it for a special token.
            return list(table.greedy_tokenize(text))
        return ids


class Worker:
    def __init__(self) -> None:
        self._table = LLTokenizer("byte")
        self._matchers: dict[int, LLMatcher] = {}

    def load(self, data: bytes, offsets: bytes, end_tokens: list[int], is_sliced: bool) -> None:
        vocabulary: Any = _Vocabulary(
            is_tokenizer_wrapper=True,
            tokens=_Tokens(data, offsets),
            eos_token_id=end_tokens[0],
            bos_token_id=None,
            special_token_ids=[],
            table=None,
        )
        self._table = LLTokenizer(
            vocabulary, eos_token=end_tokens, slices=_SLICES if is_sliced else []
        )
        vocabulary.table, vocabulary.tokens = self._table, []
        _trim_heap()

    def check(self, schema: str) -> int:
        """Returns the most bytes that the schema took."""
        self.start(0, "{}", [])  # This brings llguidance's code into memory.
        self.mask(0)
        before = _peak_bytes()
        self.start(0, schema, [])
        self.mask(0)
        return _peak_bytes() - before

    def start(self, key: int, schema: str, tokens: list[int]) -> None:
        grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_OPTIONS)
        limits = LLParserLimits(verbose_errors=False)
        self._matchers[key] = LLMatcher(self._table, grammar, log_level=0, limits=limits)
        self.consume(key, tokens)

    def mask(self, key: int) -> bytes:
        """Returns one bit for each token, which is set if the token may come next."""
        mask = self._matchers[key].compute_bitmask()
        self._require_sound(key)
        return mask

    def count_allowed(self, key: int, tokens: list[int]) -> int:
        """Returns how many of the tokens could be consumed, one after another."""
        count = self._matchers[key].validate_tokens(tokens)
        self._require_sound(key)
        return count

    def consume(self, key: int, tokens: list[int]) -> bool:
        """Returns whether the JSON is complete."""
        if tokens:
            self._matchers[key].consume_tokens(tokens)
        self._require_sound(key)
        return self._matchers[key].is_stopped()

    def drop(self, key: int) -> None:
        self._matchers.pop(key, None)
        _trim_heap()

    def _require_sound(self, key: int) -> None:
        if self._matchers[key].is_error():
            raise ValueError(self._matchers[key].get_error())


def _send(*message: object) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _peak_bytes() -> int:
    """Returns the peak RSS, from Linux's own count if possible: getrusage inherits the parent's."""
    with suppress(OSError), open("/proc/self/status") as lines:
        return next(int(each.split()[1]) * 1024 for each in lines if each.startswith("VmHWM"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _sizes() -> tuple[int, int]:
    """Returns the anonymous bytes in RAM, and the bytes that RLIMIT_DATA counts (0 if unknown)."""
    with suppress(OSError), open("/proc/self/statm") as file:
        _, resident, of_files, _, _, data, _ = map(int, file.read().split())
        return (resident - of_files) * mmap.PAGESIZE, data * mmap.PAGESIZE
    return _peak_bytes(), 0


def _trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _limit(more_bytes: int, seconds: float) -> None:
    """Limits growth and CPU time, so that a busy machine refuses no schema. 0 is no limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    if data := _sizes()[1]:
        most = resource.getrlimit(resource.RLIMIT_DATA)[1]
        with suppress(ValueError):  # The process already has a lower limit.
            limit = data + more_bytes if more_bytes else most
            resource.setrlimit(resource.RLIMIT_DATA, (limit, most))


def main() -> None:
    # The server finishes its requests after these signals. This ends when its input does.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    worker = Worker()
    with suppress(EOFError):
        while True:
            method, more_bytes, seconds, arguments = pickle.load(sys.stdin.buffer)
            _limit(more_bytes, seconds)
            try:
                answer = "result", getattr(worker, method)(*arguments)
            except ValueError as error:
                answer = "error", " ".join(str(error)[:300].split())
            _limit(0, 0)
            _send(*answer, _sizes()[0])


if __name__ == "__main__":
    main()
