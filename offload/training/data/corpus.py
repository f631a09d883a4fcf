"""Tokenized examples in a scratch file, and batches of them in a seeded order."""

import array
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch

from offload.base.errors import UsageError
from offload.chat.start_tokens import start_tokens
from offload.storage.scratch import write_scratch
from offload.training.data.examples import Encoder, Example
from offload.training.data.reader import RowReader, SampleReader
from offload.training.data.samples import Document

IGNORED = -100
_HELD_OUT_PART = 20
_MOST_HELD_OUT = 100
_MOST_NAMES = 20
_LONGEST_STRETCH = 1200  # characters in the preview
OPEN = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}"
CLOSE = "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"


class Corpus:
    """A tokenized data set. Each token is stored as twice its id, plus one if it is scored."""

    _READER: type[RowReader[Any]] = SampleReader
    _TITLES: tuple[str, ...] = ("The first example",)  # one for each sequence of an example
    _EXAMPLES = "examples"
    _WHY_DROPPED = "they are empty, or have no answer"

    def __init__(
        self,
        source: str,
        encoder: Encoder,
        scratch: Path,
        columns: Mapping[str, str] | None = None,
        encoding: str | None = None,
    ) -> None:
        self._samples = self._READER(source, columns, encoding)
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self.source, self.length = source, encoder.length
        self.rows = self.cut = self.dropped = self.longest = self.scored = 0
        self._padding = self._tokenizer.pad_token_id or 0
        self._starts = array.array("q", [0])
        self._digest = hashlib.sha256()
        self._groups = array.array("q")  # the first example of each row, and each window of a text
        self._file = write_scratch(scratch, self._encode())
        if not len(self):
            hint = f" Every row was dropped: {self._WHY_DROPPED} within {self.length} tokens."
            hint += " If the prompts fill those, raise --seq-len."
            raise UsageError(f"{source} has nothing to learn from.{hint if self.dropped else ''}")

    def __len__(self) -> int:
        return (len(self._starts) - 1) // len(self._TITLES)

    @property
    def fingerprint(self) -> str:
        return self._digest.hexdigest()[:16]

    @property
    def end_tokens(self) -> set[int]:
        """The ids with which the examples teach the model to end."""
        return self._encoder.end_tokens

    def counts(self) -> dict[str, int]:
        return {
            "examples": len(self),
            "tokens": self._starts[-1],
            "scored_tokens": self.scored,
            "rows_cut": self.cut,
            "rows_dropped": self.dropped,
        }

    def preview(self) -> str:
        """Returns the first example's text, with its scored tokens marked."""
        parts = []
        for index, title in enumerate(self._TITLES):
            stored = self._read(index)
            example = Example((stored >> 1).tolist(), (stored % 2 == 1).tolist())
            parts.append(
                f"{title} has {len(stored):,} tokens. The loss is on the "
                f"{sum(example.is_scored[1:]):,} between {OPEN} and {CLOSE}:\n"
                + marked(self._tokenizer, example, _LONGEST_STRETCH)
            )
        return "\n".join(parts)

    def __str__(self) -> str:
        text = f"{self.source}: {len(self):,} {self._EXAMPLES}, {self._starts[-1]:,} tokens, "
        text += f"{self.scored:,} of them scored."
        if self.cut:
            text += f" {self.cut:,} of {self.rows:,} rows were cut short at {self.length} tokens."
        if self.dropped:
            text += f" {self.dropped:,} of {self.rows:,} rows were dropped: {self._WHY_DROPPED}"
            text += f" within {self.length} tokens."
        if unused := self._samples.unused_columns:
            text += f" Not used: {', '.join(unused[:_MOST_NAMES])}."
        return text

    def split(self, seed: int) -> tuple[Sequence[int], Sequence[int]]:
        """Returns the indices of the examples to train on, and those of a few held-out rows."""
        order = numpy.random.RandomState(seed).permutation(len(self._groups))
        starts = numpy.array(self._groups)[order]
        sizes = numpy.diff(self._groups, append=len(self))[order]
        ends = sizes.cumsum()
        examples: Any = numpy.repeat(starts - (ends - sizes), sizes) + numpy.arange(len(self))
        count = sizes[: min(_MOST_HELD_OUT, len(order) // _HELD_OUT_PART)].sum()
        return examples[count:], examples[:count]

    def batch(self, indices: Sequence[int]) -> dict[str, torch.Tensor]:
        """Returns a padded row for each sequence of these examples."""
        count = len(self._TITLES)
        examples = [self._read(index * count + at) for index in indices for at in range(count)]
        stored = torch.nn.utils.rnn.pad_sequence(examples, batch_first=True, padding_value=-1)
        is_real = stored >= 0
        ids = torch.where(is_real, stored >> 1, self._padding)
        batch = {"input_ids": ids, "labels": torch.where(is_real & (stored % 2 == 1), ids, IGNORED)}
        return batch if is_real.all() else batch | {"attention_mask": is_real.long()}

    def _read(self, index: int) -> torch.Tensor:
        start, stop = self._starts[index : index + 2]
        data = bytearray(self._file.read(4 * start, 4 * (stop - start)))
        return torch.frombuffer(data, dtype=torch.int32).long()

    def _encode(self) -> Iterator[bytes]:
        for group in self._groups_of_sequences():
            self._groups.append(len(self))
            for ids, is_scored in group:
                data = (numpy.array(ids, "<i4") * 2 + numpy.array(is_scored, "<i4")).tobytes()
                self._starts.append(self._starts[-1] + len(ids))
                self.longest = max(self.longest, len(ids))
                self.scored += sum(is_scored[1:])
                self._digest.update(data + b"\xff" * 4)
                yield data

    def _groups_of_sequences(self) -> Iterator[list[Example]]:
        """Yields each row's examples. A long text is cut into windows, each with a start token."""
        length, rest = self.length, list[int]()
        start = start_tokens(self._tokenizer)
        step = length - len(start)
        for sample in self._samples:
            examples = self._encoder.encode(sample)
            if isinstance(sample, Document) and sample.continues:
                rest += [token for each in examples for token in each.ids]
                whole = len(rest) // step * step
                for at in range(0, whole, step):
                    yield [Example(start + rest[at : at + step], [True] * length)]
                del rest[:whole]
                continue
            self.rows += 1
            kept = [Example(ids[:length], is_scored[:length]) for ids, is_scored in examples]
            if kept := [each for each in kept if any(each.is_scored[1:])]:
                self.cut += any(len(each.ids) > length for each in examples)
                yield kept
            else:
                self.dropped += 1
        if len(start + rest) > 1:
            yield [Example(start + rest, [True] * len(start + rest))]


def marked(tokenizer: Any, example: Example, longest: int | None = None) -> str:
    """Returns the text with its scored stretches marked. One over `longest` loses its middle."""
    parts = []
    for is_scored, group in itertools.groupby(zip(*example, strict=True), lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in group], clean_up_tokenization_spaces=False)
        if longest and len(text) > longest:
            half = longest // 2
            text = f"{text[:half]} [{len(text) - 2 * half:,} more characters] {text[-half:]}"
        parts.append(f"{OPEN}{text}{CLOSE}" if is_scored else text)
    return "".join(parts)


def scored_tokens(batch: dict[str, torch.Tensor]) -> int:
    return int((batch["labels"][:, 1:] != IGNORED).sum())


def in_order(examples: Sequence[int], size: int, seed: int, first_step: int) -> Iterator[list[int]]:
    """Yields each step's examples, endlessly. An epoch's last step may have fewer."""
    epoch, step = divmod(first_step, -(-len(examples) // size))
    while True:
        # RandomState's stream is the same in every version of numpy.
        order = numpy.random.RandomState([seed, epoch]).permutation(examples)
        for start in range(step * size, len(order), size):
            yield order[start : start + size].tolist()
        epoch, step = epoch + 1, 0
