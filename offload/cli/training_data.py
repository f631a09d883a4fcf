"""Reads the data of `offload finetune`, and shows what will be learned from it."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from offload.base.errors import UsageError
from offload.cli.chat_flags import ChatFlags
from offload.cli.groups import open_model
from offload.cli.output import note, printable
from offload.config import Options
from offload.loading.inspection import Inspection
from offload.training.data.corpus import Corpus
from offload.training.data.examples import Encoder
from offload.training.data.first_rules import FirstRulesEncoder
from offload.training.data.preference_corpus import PreferenceCorpus


@dataclass(frozen=True)
class DataRequest:
    """The flags that say which data to train on, and how to read it."""

    data: str
    eval_data: str | None
    chat: ChatFlags
    is_raw: bool  # nothing goes through the chat template
    has_preferences: bool  # each row has a chosen and a rejected answer
    columns: Mapping[str, str]
    encoding: str | None
    seq_len: int
    seed: int


@dataclass(frozen=True)
class TrainingData:
    """The indices of the examples to train on and to hold out, each with their corpus."""

    corpus: Corpus
    examples: Sequence[int]
    held_out: tuple[Corpus, Sequence[int]]


def read_data(
    request: DataRequest, inspection: Inspection, now: datetime, resumed: str | None = None
) -> TrainingData:
    """Tokenizes and splits the data. `now` is the date that a chat template prints, and `resumed`
    the fingerprint of the data of a run that goes on."""
    template = request.chat.template(inspection, now)
    scratch = inspection.parsed.scratch.folders[0]
    length = min(request.seq_len, inspection.context or request.seq_len)
    rows = getattr(inspection.config.get_text_config(), "vocab_size", None)
    kind = PreferenceCorpus if request.has_preferences else Corpus

    def read(source: str, rules: type[Encoder]) -> Corpus:
        encoder = rules(template, length, request.is_raw, rows)
        return kind(source, encoder, scratch, request.columns, request.encoding)

    rules, corpus = Encoder, None
    if resumed:
        with suppress(UsageError):  # If today's rules refuse it too, that error is raised below.
            corpus = read(request.data, Encoder)
        if corpus is None or corpus.fingerprint != resumed:
            with suppress(UsageError):
                if (first := read(request.data, FirstRulesEncoder)).fingerprint == resumed:
                    rules, corpus = FirstRulesEncoder, first
                    note(
                        "This run goes on with the examples that an earlier release made for it. "
                        "A new run would score other tokens, which --dry-run shows."
                    )
    corpus = corpus or read(request.data, rules)
    note(printable(f"{corpus.preview()}\n{corpus}", sys.stderr))
    if request.eval_data:
        other = read(request.eval_data, rules)
        note(printable(str(other), sys.stderr))
        return TrainingData(corpus, range(len(corpus)), (other, range(len(other))))
    examples, held_out = corpus.split(request.seed)
    count = len(held_out)
    note(f"Held out: {count}." if count else "That is too few to hold any out.")
    return TrainingData(corpus, examples, (corpus, held_out))


def preview_data(model: str, request: DataRequest, loading: Options) -> dict[str, int]:
    """For `--dry-run`, which reads no weight and writes no output. Returns the counts."""
    inspection = open_model(model, loading)
    inspection.require_text_model()
    data = read_data(request, inspection, datetime.now())
    return data.corpus.counts() | {"held_out": len(data.held_out[1])}
