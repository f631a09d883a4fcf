"""The figures that /status reports.

The batch's thread takes a snapshot between two steps, a few times a second whether or not anyone
asks. So the figures agree with one another, and a reader takes no lock and waits for no pass.
"""

import time
from collections import deque
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.counts import Counts
from offload.engine.bounds import judge, measure_use
from offload.engine.counters import collect_stats
from offload.engine.runtime import runtime_of
from offload.engine.stats import ExpertStats, Stats
from offload.serving.json_writing import Json
from offload.serving.tiers import Placement, TierReader

SNAPSHOT_SECONDS = 0.5
WINDOW_SECONDS = 5.0  # Decoding is judged over about this much of its latest work.


class _Snapshot(NamedTuple):
    time: float
    counts: Counts
    stats: Stats
    placement: Placement
    prefix_bytes: int


class Monitor:
    """Steps the batch, and keeps figures of it that any thread may `report`."""

    def __init__(self, model: Any, batcher: Batcher) -> None:
        runtime = runtime_of(model)
        self._batcher, self._parts = batcher, runtime.parts
        self._has_draft = runtime.runner.speculation is not None
        self._tiers = TierReader(runtime.parts)
        self._latest = self._take_snapshot()
        self._began = self._latest.time
        self._window = deque([self._latest])  # No prompt was read between these.
        self._decoding: tuple[_Snapshot, _Snapshot] | None = None  # the ends of the latest window
        self._reading = 0, 0.0  # the tokens and seconds of the latest steps in a row with prompts
        self._was_reading = False

    def step(self) -> None:
        batcher = self._batcher
        was_busy, tokens, start = batcher.is_busy, batcher.counts.prompt_tokens, time.perf_counter()
        batcher.step()
        now, tokens = time.perf_counter(), batcher.counts.prompt_tokens - tokens
        if tokens:
            earlier_tokens, earlier_seconds = self._reading if self._was_reading else (0, 0.0)
            self._reading = earlier_tokens + tokens, earlier_seconds + now - start
        self._was_reading = bool(tokens) and batcher.is_busy
        has_ended = was_busy and not batcher.is_busy
        if tokens or has_ended or now - self._latest.time >= SNAPSHOT_SECONDS:
            snapshot = self._take_snapshot()
            self._extend_window(snapshot, has_read_prompt=bool(tokens))
            self._latest = snapshot

    def report(self) -> Json:
        latest, decoding, (tokens, seconds) = self._latest, self._decoding, self._reading
        stats = latest.stats
        return {
            "seconds": latest.time - self._began,
            "age_seconds": time.perf_counter() - latest.time,
            "running_sequences": len(self._batcher.active),
            "waiting_sequences": len(self._batcher.waiting),
            "gpu": stats.gpu,
            "weight_bytes": stats.weight_bytes,
            "prefix_bytes": latest.prefix_bytes,
            "tiers": [each._asdict() for each in latest.placement.tiers],
            "experts": latest.placement.experts,
            "totals": asdict(latest.counts)
            | {
                "drive_read_bytes": stats.bytes_read,
                "weight_hit_rate": stats.hit_rate if latest.counts.passes else None,
                "expert_hit_rates": _hit_rates(stats.experts),
            },
            "prompt_tokens_per_second": tokens / seconds if tokens else None,
            "decoding": self._describe_decoding(*decoding) if decoding else None,
        }

    def _take_snapshot(self) -> _Snapshot:
        batcher = self._batcher
        with self._parts.governor.alone():  # Its own thread evicts weights when memory is short.
            stats = collect_stats(self._parts, fusion=None, speculation=None)
            placement = self._tiers.read(stats, batcher.cache_bytes)
        counts = replace(batcher.counts)
        return _Snapshot(time.perf_counter(), counts, stats, placement, batcher.reuse.held_bytes)

    def _extend_window(self, snapshot: _Snapshot, has_read_prompt: bool) -> None:
        window, counts = self._window, snapshot.counts
        if has_read_prompt or counts.decode_tokens == window[-1].counts.decode_tokens:
            window.clear()
        window.append(snapshot)
        while len(window) > 2 and (
            counts.decode_seconds - window[1].counts.decode_seconds >= WINDOW_SECONDS
        ):
            window.popleft()
        if len(window) > 1:
            self._decoding = window[0], snapshot

    def _describe_decoding(self, first: _Snapshot, last: _Snapshot) -> Json:
        tokens = last.counts.decode_tokens - first.counts.decode_tokens
        seconds = last.counts.decode_seconds - first.counts.decode_seconds
        before, after = first.stats, last.stats
        use = measure_use(before, after, seconds, tokens, self._batcher.rates)
        verdict = judge(use, bool(self._parts.needs.quant_types), self._has_draft)
        busy = {"Drive": use.drive_share, "CPU kernels": use.cpu_share, "Python": use.host_share}
        if after.gpu:
            busy |= {"GPU": use.gpu_share, "PCIe link": use.link_share}
        experts = after.experts - before.experts if after.experts and before.experts else None
        return verdict._asdict() | {
            "tokens": tokens,
            "seconds": seconds,
            "drive_read_bytes": after.bytes_read - before.bytes_read,
            "busy_shares": busy,
            "expert_hit_rates": _hit_rates(experts),
        }


def _hit_rates(experts: ExpertStats | None) -> Json | None:
    if not (experts and experts.uses):
        return None
    counts = {
        "vram": experts.vram_hits,
        "ram": experts.ram_hits,
        "prefetched": experts.prefetch_hits,
    }
    counts["missed"] = experts.uses - sum(counts.values())
    return {name: count / experts.uses for name, count in counts.items()}
