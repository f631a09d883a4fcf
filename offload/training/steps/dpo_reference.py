"""The log-probabilities that DPO compares with: those of the model before its first update.

Every run, a resumed one too, starts from that model. It scores the pairs that the run will use and
that the stored file lacks, so no second model is ever held.
"""

import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy
import torch

from offload.base.errors import OffloadError, UsageError
from offload.base.folders import replacing
from offload.training.data.corpus import Corpus, in_order
from offload.training.ranks import Ranks
from offload.training.steps.batches import MicroBatch
from offload.training.steps.dpo import log_probabilities
from offload.training.steps.schedule import Schedule
from offload.training.steps.stopping import Stopped

FILENAME = "reference.npz"
_VERSION = 1

Group = tuple[Corpus, Sequence[int]]  # pairs that are scored together, as a step's are


class Reference:
    """Two log-probabilities for each pair. NaN marks a pair not yet scored."""

    def __init__(self, corpora: Iterable[Corpus], folder: Path, run: str, ranks: Ranks) -> None:
        """`corpora` are the trained one and the held-out one, which may be the same. `run`
        identifies the model and the settings. The first rank reads and writes the file."""
        self._path, self._run, self._ranks = folder / FILENAME, run, ranks
        self.tables = {each: torch.full((len(each), 2), torch.nan) for each in corpora}
        if ranks.is_first:
            self._read()
        for table in self.tables.values():
            if ranks.count > 1:
                ranks.broadcast(table, 0)()

    def missing(self, groups: Iterable[Group]) -> list[Group]:
        """Returns each group's pairs that are not yet scored, where it has any."""
        found = []
        for corpus, pairs in groups:
            are_missing = self.tables[corpus][list(pairs), 0].isnan().numpy()
            if are_missing.any():
                found.append((corpus, numpy.asarray(pairs)[are_missing].tolist()))
        return found

    def score(
        self, model: Any, group: Group, batches_of: Callable[..., Iterable[MicroBatch]]
    ) -> None:
        """Scores a group on all ranks together. `batches_of` gives this rank's part of it."""
        (corpus, pairs), stops = group, False
        rows = {pair: row for row, pair in enumerate(pairs)}
        found = torch.zeros(len(pairs), 2)
        model.eval()
        try:
            with torch.no_grad():
                for batch in batches_of(corpus, pairs):
                    own = [rows[each] for each in batch.examples]
                    found[own] = log_probabilities(model, batch, {})[0].cpu()
        except Stopped:  # The other ranks may not have seen the signal, and wait for this one.
            stops = True
        stopping, *sums = self._ranks.sum(stops, *found.view(-1).tolist())
        if stopping:
            raise Stopped
        found = torch.tensor(sums).view(-1, 2)
        if not found.isfinite().all():
            raise OffloadError(
                f"The model's log-probability of a pair in {corpus.source} is not finite, before "
                "any training. Try another --dtype."
            )
        self.tables[corpus][list(pairs)] = found

    def save(self) -> None:
        if self._ranks.is_first:
            tables: Any = {name: table.numpy() for name, table in self._named_tables().items()}
            with replacing(self._path, is_private=True) as output:
                numpy.savez(output, version=_VERSION, run=self._run, **tables)

    def _named_tables(self) -> dict[str, torch.Tensor]:
        """Two corpora of the same rows are scored in different batches, and so are rounded apart.
        Each therefore has its own name in the file."""
        uses = zip(("train", "eval"), self.tables.items(), strict=False)
        return {f"{use}-{corpus.fingerprint}": table for use, (corpus, table) in uses}

    def _read(self) -> None:
        """A file that is missing, damaged or of another run costs only the time to make it."""
        try:
            with self._path.open("rb") as file, numpy.load(file) as stored:
                if (version := int(stored["version"])) != _VERSION:
                    raise UsageError(
                        f"{self._path} has version {version} of the format. Upgrade offload."
                    )
                if str(stored["run"]) != self._run:
                    return
                for name, table in self._named_tables().items():
                    if name in stored:
                        table.copy_(torch.from_numpy(stored[name]))
        except UsageError:
            raise
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            return


def groups_of_run(schedule: Schedule, trained: Group, held_out: Group) -> Iterator[Group]:
    """Yields the pairs that are held out, and those of each step up to the end of the first epoch.
    A pair is thus scored in the batch in which it is first trained, and is rounded alike."""
    corpus, pairs = held_out
    for at in range(0, len(pairs), schedule.examples):
        yield corpus, pairs[at : at + schedule.examples]
    corpus, pairs = trained
    steps = min(schedule.steps, -(-len(pairs) // schedule.examples))
    for chosen in islice(in_order(pairs, schedule.examples, schedule.seed, 0), steps):
        yield corpus, chosen
