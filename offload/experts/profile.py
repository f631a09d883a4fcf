"""Remembers how often each expert was used, so that the next run starts with the right ones."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy
from numpy.typing import NDArray

from offload.base.errors import first_line
from offload.base.folders import replace_text
from offload.base.sizes import MB
from offload.experts.layer import ExpertLayer
from offload.experts.policy import MOST_EVIDENCE, Usage

FORMAT_VERSION = 1

_KIND = "offload expert profile"
_MOST_BYTES = 16 * MB
_SAMPLED_BYTES = 4096


class Profile:
    """A file that cannot be used is never written over."""

    def __init__(self, path: Path, layers: Sequence[ExpertLayer], usage: Usage) -> None:
        self._path, self._layers, self._usage = path, layers, usage
        self._fingerprint = _fingerprint(layers)
        self._earlier: NDArray[numpy.float64] = numpy.zeros_like(usage.totals)
        self._is_ours = True
        try:
            self._earlier = self._read() if path.exists() else self._earlier
        except (OSError, ValueError, TypeError, RecursionError, OverflowError) as error:
            self._is_ours = False
            _note(f"{path} is ignored and left as it is: {first_line(error)}. Name a new file.")
        for layer in layers:
            if total := (counts := self._earlier[layer.numbers]).sum():
                usage.scores[layer.numbers] = counts / total * layer.top_k * MOST_EVIDENCE

    def save(self) -> None:
        """Earlier runs count half, so that the profile follows a change of subject."""
        if not (self._is_ours and self._usage.totals.any()):
            return
        counts = (self._earlier / 2 + self._usage.totals).round(1)
        stored = {"kind": _KIND, "version": FORMAT_VERSION, "fingerprint": self._fingerprint}
        uses = [counts[layer.numbers].tolist() for layer in self._layers]
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            replace_text(self._path, json.dumps(stored | {"uses": uses}))
        except OSError as error:
            _note(f"The expert profile {self._path} was not saved: {error.strerror}.")

    def _read(self) -> NDArray[numpy.float64]:
        if not self._path.is_file() or self._path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is not a file of at most 16 MB")
        if not (data := self._path.read_bytes()):  # as `touch` or `mktemp` leaves it
            return self._earlier
        stored = json.loads(data)
        if not isinstance(stored, dict) or stored.get("kind") != _KIND:
            raise ValueError("it is not an expert profile")
        if (version := stored.get("version")) != FORMAT_VERSION:
            raise ValueError(f"it has version {version!r}, and this offload reads {FORMAT_VERSION}")
        if stored.get("fingerprint") != self._fingerprint:
            raise ValueError("it was made with another model, or other weights")
        uses = [numpy.array(row, dtype=float) for row in stored.get("uses", ())]
        if [row.shape for row in uses] != [(len(layer.experts),) for layer in self._layers]:
            raise ValueError("it does not list this model's experts")
        if not ((counts := numpy.concatenate(uses)) >= 0).all() or not counts.sum() < 1e18:
            raise ValueError("a count in it is not a number of uses")
        return counts


def _fingerprint(layers: Sequence[ExpertLayer]) -> str:
    """Of the sizes and some of the weights, so that it survives moving the checkpoint."""
    digest = hashlib.sha256(repr([(len(e.experts), e.experts[0].length) for e in layers]).encode())
    for layer in layers:
        file, offset, length = layer.experts[0].units[0].extent
        digest.update(file.read(offset, min(length, _SAMPLED_BYTES)))
    return digest.hexdigest()


def _note(text: str) -> None:
    logging.getLogger("offload").warning(text)
