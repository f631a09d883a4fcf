"""Decides, pass by pass, how much of each matrix crosses the link, and learns the real rates."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from offload.hybrid.planning.cost import MatrixWork, Setting, Share, simulate
from offload.hybrid.planning.placement import Fractions, choose_fractions, shares_of

EXCHANGED_TOKENS = 64  # With more, the CPU's share would not be worth fetching the activations.

_FIRST_REVIEW = 4  # the passes before the rates are first reviewed; the wait then doubles
_LONGEST_REVIEW = 64
_TOLERATED = 0.1  # a smaller error is not worth new routes


@dataclass(frozen=True)
class Observed:
    """The seconds of one pass, and what it showed of two rates."""

    python: float
    cpu: float
    link_rate: float | None = None
    drive_rate: float | None = None


def size_class(tokens: int) -> int:
    """Passes whose tokens round up to the same power of two share a schedule."""
    return 1 << (tokens - 1).bit_length()


class Scheduler:
    """Chooses the share of each matrix to stream to the GPU, by rates that it keeps correcting."""

    def __init__(self, setting: Setting, planned: Fractions | None = None) -> None:
        """`planned` is where the search for decoding's fractions starts."""
        self.setting, self._planned = setting, planned
        self._probed = setting.rates
        self.version = 0  # changes whenever an answer may have
        self._resident: Sequence[int] = [0] * len(setting.matrices)
        self._fractions: dict[int, Fractions] = {}
        self._alone: dict[tuple[int, int, float, int], float] = {}
        self._can_stream_ahead = True
        self._observed: list[Observed] = []
        self._observed_tokens = 0
        self._review_after = _FIRST_REVIEW

    def update(
        self, resident: Sequence[int], drive_share: float, read_ahead: int, is_pinned: bool
    ) -> None:
        """Notes where the weights lie now."""
        setting = self.setting
        is_same = abs(drive_share - setting.drive_share) < 0.02 and resident == self._resident
        if is_same and is_pinned == self._can_stream_ahead:
            return
        self.setting = replace(setting, drive_share=drive_share, read_ahead_bytes=read_ahead)
        self._resident, self._can_stream_ahead = resident, is_pinned
        self._planned = self._fractions.get(1, self._planned)
        self._fractions.clear()
        self._observed.clear()
        self._changed()

    def streamed_share(self, kind: int, tokens: int) -> float:
        """Returns the share to stream of the bytes outside VRAM, for a matrix of the cycle."""
        if self.setting.is_on_gpu and tokens > EXCHANGED_TOKENS:
            return 1
        if not self._can_stream_ahead:
            example = next(matrix for matrix in self.setting.matrices if matrix.kind == kind)
            return self.streamed_share_alone(example, 0, tokens)
        if tokens not in self._fractions:
            setting = replace(self.setting, tokens=tokens)
            start = self._planned if tokens == 1 else None
            self._fractions[tokens] = choose_fractions(setting, self._resident, start)
        return self._fractions[tokens][kind]

    def streamed_share_alone(self, matrix: MatrixWork, resident: int, tokens: int) -> float:
        """Returns that share for a matmul that is not foreseen, so that nothing is sent ahead."""
        if self.setting.is_on_gpu and tokens > EXCHANGED_TOKENS:
            return 1
        key = matrix.length, resident, matrix.itemsize, tokens
        if key not in self._alone:
            rates, gpu = self.setting.rates, self.setting.rates.gpu
            absent = matrix.length - resident
            assert gpu is not None
            cpu = absent * matrix.cpu_seconds(rates, tokens)
            # An unpinned copy is slower, and keeps the CPU from its own share.
            link = absent / gpu.link * (1 if self._can_stream_ahead else 2)
            both = max(cpu * link / (cpu + link), absent / gpu.shared)
            chunk = 10 * gpu.launch_seconds
            options = {0.0: cpu + gpu.sync_seconds, 1.0: link + chunk}
            if self._can_stream_ahead:
                options[cpu / (cpu + link)] = both + chunk + gpu.sync_seconds
            self._alone[key] = min(options, key=options.__getitem__)
        return self._alone[key]

    def shares(self, tokens: int) -> list[Share]:
        matrices = self.setting.matrices
        kinds = range(1 + max((matrix.kind for matrix in matrices), default=-1))
        fractions = tuple(self.streamed_share(kind, tokens) for kind in kinds)
        return shares_of(matrices, self._resident, fractions)

    def observe(self, tokens: int, observed: Observed) -> None:
        """Notes a pass that went once round the cycle."""
        if tokens != self._observed_tokens:
            self._observed, self._observed_tokens = [], tokens
        self._observed.append(observed)
        if len(self._observed) >= self._review_after:
            self._review(tokens)
            self._observed.clear()
            self._review_after = min(2 * self._review_after, _LONGEST_REVIEW)

    def _review(self, tokens: int) -> None:
        setting, rates = self.setting, self.setting.rates
        assert rates.gpu is not None
        expected = simulate(replace(setting, tokens=tokens), self.shares(tokens))

        def ratio(name: str, predicted: float | None) -> float:
            seen = [value for each in self._observed if (value := getattr(each, name))]
            return statistics.median(seen) / predicted if seen and predicted else 1

        python, cpu = ratio("python", expected.python), ratio("cpu", expected.cpu)
        link, drive = ratio("link_rate", rates.gpu.link), ratio("drive_rate", rates.drive)
        # A side that lost all its work in a busy moment shows no rate, and would never win it back.
        # So it returns halfway to the probe's. Without a CPU share, the host runs ahead until the
        # driver's queue is full, and its waiting there would pass for Python's time.
        if expected.link and not expected.cpu:
            python, cpu = setting.host_scale**-0.5, (rates.kernel / self._probed.kernel) ** 0.5
        elif expected.cpu and not expected.link and self._probed.gpu:
            link = (self._probed.gpu.link / rates.gpu.link) ** 0.5
        if all(abs(each - 1) < _TOLERATED for each in (python, cpu, link, drive)):
            return
        # What the CPU and the link take from each other keeps its proportion.
        lost = (rates.kernel + rates.gpu.link - rates.gpu.shared) / cpu
        kernel, link_rate = rates.kernel / cpu, rates.gpu.link * link
        gpu = replace(rates.gpu, link=link_rate, shared=max(kernel, kernel + link_rate - lost))
        drive_rate = rates.drive * drive if rates.drive else None
        rates = replace(rates, kernel=kernel, flops=rates.flops / cpu, drive=drive_rate, gpu=gpu)
        rates = replace(rates, unpacking=rates.unpacking / cpu if rates.unpacking else None)
        self.setting = replace(setting, rates=rates, host_scale=setting.host_scale * python)
        self._alone.clear()
        if (before := self._fractions.get(tokens)) is not None:
            setting = replace(self.setting, tokens=tokens)
            self._fractions[tokens] = choose_fractions(setting, self._resident, before)
        if before is None or before != self._fractions[tokens]:
            self._changed()

    def _changed(self) -> None:
        self._alone.clear()
        self.version += 1
