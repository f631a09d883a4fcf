"""Remembers how often each expert was used, so that the next run starts with the right ones."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy
from numpy.typing import NDArray

from offload.base.errors import UsageError, one_line
from offload.base.folders import cache_folder, keep_newest, private_cache, replace_text
from offload.base.sizes import MB
from offload.experts.layer import ExpertLayer
from offload.experts.policy import MOST_EVIDENCE, Usage

FORMAT_VERSION = 1

_KIND = "offload expert profile"
_FOLDER, _MOST_CACHED = "experts", 32
_MOST_BYTES = 16 * MB
_SAMPLED_BYTES = 4096
_RARE_USES = 0.2
_UNUSABLE = (OSError, ValueError, TypeError, RecursionError, OverflowError)
_log = logging.getLogger("offload")


class Profile:
    """Starts `usage` from a file, and saves it there.

    A file that the user named and that cannot be used is left alone. Without a `path`, the file is
    in the cache folder, where it is replaced if need be and no failure is worth a warning.
    """

    def __init__(
        self, path: Path | None, layers: Sequence[ExpertLayer], usage: Usage, fingerprint: str
    ) -> None:
        self._is_named = path is not None
        path = path or cache_folder() / _FOLDER / f"{fingerprint[:32]}.json"
        self._path, self._layers, self._usage = path, layers, usage
        self._fingerprint = fingerprint
        self._earlier: NDArray[numpy.float64] = numpy.zeros_like(usage.totals)
        self._is_ours = True
        try:
            self._earlier = _read(path, layers, fingerprint) if path.exists() else self._earlier
        except _UNUSABLE as error:
            if self._is_named:
                self._is_ours = False
                _log.warning(
                    f"{path} is ignored and left as it is: {one_line(error)}. Name a new file."
                )
        for layer in layers:
            if total := (counts := self._earlier[layer.numbers]).sum():
                usage.scores[layer.numbers] = counts / total * layer.top_k * MOST_EVIDENCE

    def save(self) -> None:
        """Writes the uses. Earlier runs count half, so that it follows a change of subject."""
        if not (self._is_ours and self._usage.totals.any()):
            return
        counts = (self._earlier / 2 + self._usage.totals).round(1)
        stored = {"kind": _KIND, "version": FORMAT_VERSION, "fingerprint": self._fingerprint}
        uses = [counts[layer.numbers].tolist() for layer in self._layers]
        try:
            if self._is_named:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            elif self._path.parent == cache_folder() / _FOLDER:
                keep_newest(private_cache(_FOLDER), _MOST_CACHED - 1)
            replace_text(self._path, json.dumps(stored | {"uses": uses}), is_private=True)
        except OSError as error:
            level = logging.WARNING if self._is_named else logging.DEBUG
            _log.log(level, f"The expert profile {self._path} was not saved: {error.strerror}.")


def find_rare(path: Path | None, layers: Sequence[ExpertLayer]) -> NDArray[numpy.bool_]:
    """Returns a mask of the least used experts, which together have a fifth of the uses."""
    try:
        if path is None or not (counts := _read(path, layers, fingerprint_of(layers))).any():
            raise ValueError("there is none yet")
    except _UNUSABLE as error:
        raise UsageError(
            f"A mixed `quantize` needs an expert profile of this model, and {one_line(error)}. "
            "Run some usual prompts with expert_profile= (--expert-profile), and name it here too."
        ) from None
    order, is_rare = counts.argsort(kind="stable"), numpy.zeros(len(counts), dtype=bool)
    is_rare[order] = counts[order].cumsum() <= _RARE_USES * counts.sum()
    return is_rare


def _read(path: Path, layers: Sequence[ExpertLayer], fingerprint: str) -> NDArray[numpy.float64]:
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise ValueError("it is not a file of at most 16 MB")
    if not (data := path.read_bytes()):  # as `touch` or `mktemp` leaves it
        return numpy.zeros(layers[-1].numbers.stop)
    stored = json.loads(data)
    if not isinstance(stored, dict) or stored.get("kind") != _KIND:
        raise ValueError("it is not an expert profile")
    if (version := stored.get("version")) != FORMAT_VERSION:
        raise ValueError(f"it has version {version!r}, and this offload reads {FORMAT_VERSION}")
    if stored.get("fingerprint") != fingerprint:
        raise ValueError("it was made with another model, or other weights")
    uses = [numpy.array(row, dtype=float) for row in stored.get("uses", ())]
    if [row.shape for row in uses] != [(len(layer.experts),) for layer in layers]:
        raise ValueError("it does not list this model's experts")
    if not ((counts := numpy.concatenate(uses)) >= 0).all() or not counts.sum() < 1e18:
        raise ValueError("a count in it is not a number of uses")
    return counts


def fingerprint_of(layers: Sequence[ExpertLayer]) -> str:
    """Hashes the sizes and some of the weights, so that it survives moving the checkpoint."""
    digest = hashlib.sha256(repr([(len(e.experts), e.experts[0].length) for e in layers]).encode())
    for layer in layers:
        file, offset, length = layer.experts[0].units[0].extent
        digest.update(file.read(offset, min(length, _SAMPLED_BYTES)))
    return digest.hexdigest()
