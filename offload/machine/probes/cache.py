"""Keeps measured rates from one run to the next, and decides when to measure them again.

A measurement that nothing disturbed is *trusted* until a real run disputes it. One that other
programs disturbed is *provisional*: it has a key of its own, so it never replaces a trusted one,
and it serves only until the machine is quiet. An entry of the first release, which did not watch
the load, is not trusted either.
"""

import math
import platform
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from offload.machine.probes.cache_file import Entries, Entry, changing_entries, read_entries
from offload.machine.probes.disturbance import Conditions, measure_with_load, report_disturbance

_PROVISIONAL = " (provisional)"
_PROVISIONAL_SECONDS = 24 * 3600
_RETRY_SECONDS = 60  # after a retry that was disturbed too; it doubles with each
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 300.0  # between looks at a busy machine
_NOISE = 1.1  # A run must beat a rate by this factor to raise it.
_FAR = 2.0  # Rates that differ by this factor contradict each other.

_DURATIONS = ("seconds", "latency")  # how the names of the fields end for which less is faster
_FINDINGS = {"same"}  # fields that hold the result of a check, which no load can change


class QuietCheck:
    """Checks for a quiet machine. That takes 0.2 s, so a busy one is checked ever less often."""

    def __init__(self) -> None:
        self._pause, self._next = _FIRST_PAUSE_SECONDS, -math.inf

    def is_quiet(self) -> bool:
        if time.monotonic() < self._next:
            return False
        if not Conditions().busy_cores:
            self._pause = _FIRST_PAUSE_SECONDS
            return True
        self._next = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return False


quiet_check = QuietCheck()  # shared by all probes, and so is its back-off


def cached(
    name: str,
    nbytes: int,
    measure: Callable[[int], dict[str, float]],
    fields: tuple[str, ...],
    refresh: bool,
) -> dict[str, float]:
    """Returns the best known values of these fields, from the cache or from `measure(nbytes)`. A
    result from a much smaller sample is measured again. Disturbances are reported."""
    key, is_timed = _key(name), not _FINDINGS.issuperset(fields)
    kept, provisional = _look_up(read_entries(), key, nbytes, fields)
    if kept and not refresh and (_is_trusted(kept) or not is_timed):
        return _best(fields, kept)
    if provisional and not refresh and not (_may_retry(provisional) and quiet_check.is_quiet()):
        report_disturbance(provisional.busy_cores or 0)
        return _best(fields, provisional, kept)

    rates, busy = measure_with_load(lambda: measure(nbytes)) if is_timed else (measure(nbytes), 0)
    if not rates:
        return rates
    retries = 0.0
    if provisional and busy:
        retries = provisional.retries if refresh else provisional.retries + 1
    new = Entry(rates, nbytes, busy, time.time(), retries)
    with changing_entries() as entries:
        if not busy:
            _keep_trusted(entries, key, new)
            return rates
        kept = _look_up(entries, key, nbytes, fields)[0]  # another process may have written it
        if kept and _is_trusted(kept):
            report_disturbance(busy, is_used=False)
            return _best(fields, kept)
        report_disturbance(busy)
        return _best(fields, _keep_provisional(entries, key, new), kept)


def correct(name: str, reached: Mapping[str, float], at_best: Mapping[str, float]) -> None:
    """Sets a real run's rates against an entry's, by field.

    The machine is at least as fast as what the run `reached`, so those rates raise the entry's.
    The rates `at_best` are from undisturbed work that is like the probe's. A run has too many other
    reasons to be slow for them to lower anything, but one far below has the probe repeated.
    """

    def corrections(entries: Entries) -> dict[str, Entry]:
        old = {key: entries.get(key) for key in (_key(name), _key(name) + _PROVISIONAL)}
        new = {key: _corrected(entry, reached, at_best) for key, entry in old.items() if entry}
        return {key: entry for key, entry in new.items() if entry != old[key]}

    if corrections(read_entries()):
        with changing_entries() as entries:
            for key, entry in corrections(entries).items():
                entries.put(key, entry)


def _corrected(entry: Entry, reached: Mapping[str, float], at_best: Mapping[str, float]) -> Entry:
    rates = entry.rates
    faster = {
        field: rate for field, rate in reached.items() if rate > _NOISE * rates.get(field, math.inf)
    }
    disputed = {
        field: rate
        for field, rate in {**at_best, **faster}.items()
        if field in rates
        and _are_far(rate, rates[field])
        and (field not in entry.dismissed or _are_far(rate, entry.dismissed[field]))
    }
    return replace(entry, rates=rates | faster, disputed=entry.disputed | disputed)


def _key(name: str) -> str:
    return f"{platform.node()}: {name}"


def _look_up(
    entries: Entries, key: str, nbytes: int, fields: tuple[str, ...]
) -> tuple[Entry | None, Entry | None]:
    """Returns the entry and the provisional one, if they have these fields and a fair sample."""
    kept, provisional = (
        entry if entry and _covers(entry, nbytes) and entry.rates.keys() >= {*fields} else None
        for entry in (entries.get(key), _provisional(entries, key))
    )
    return kept, provisional


def _provisional(entries: Entries, key: str) -> Entry | None:
    entry = entries.get(key + _PROVISIONAL)
    return entry if entry and _age(entry) < _PROVISIONAL_SECONDS else None


def _keep_trusted(entries: Entries, key: str, new: Entry) -> None:
    """Stores an entry, with the disputes that it refutes, so that they cost no further probe."""
    old, provisional = entries.get(key), _provisional(entries, key)
    claims = old.dismissed | old.disputed if old else {}
    dismissed = {
        field: rate for field, rate in claims.items() if _are_far(rate, new.rates.get(field, rate))
    }
    entries.put(key, replace(new, dismissed=dismissed))
    if not provisional or _covers(new, provisional.sample_bytes):
        entries.remove(key + _PROVISIONAL)


def _keep_provisional(entries: Entries, key: str, new: Entry) -> Entry:
    """Returns what is kept. Rates from a small sample, which may lie in the CPU's cache, are not
    mixed with those from a large one."""
    old = _provisional(entries, key)
    if old and old.rates.keys() == new.rates.keys() and _covers(old, new.sample_bytes):
        if _covers(new, old.sample_bytes):
            new = replace(new, rates=_best(tuple(new.rates), new, old))
        else:
            new = replace(new, rates=old.rates, sample_bytes=old.sample_bytes)
    entries.put(key + _PROVISIONAL, new)
    return new


def _best(fields: tuple[str, ...], *entries: Entry | None) -> dict[str, float]:
    """Returns the fastest figure for each field, since load only ever slows a measurement."""
    known = [entry.rates for entry in entries if entry]
    return {
        field: (min if field.endswith(_DURATIONS) else max)(rates[field] for rates in known)
        for field in fields
    }


def _is_trusted(entry: Entry) -> bool:
    return entry.busy_cores == 0 and not entry.disputed


def _may_retry(provisional: Entry) -> bool:
    """Whether the back-off has passed. Without one, bursts of load would cost many probes."""
    retries = min(provisional.retries, 32)
    return not retries or _age(provisional) >= _RETRY_SECONDS * 2 ** (retries - 1)


def _covers(entry: Entry, nbytes: float) -> bool:
    return 2 * entry.sample_bytes >= nbytes


def _age(entry: Entry) -> float:
    return abs(time.time() - entry.measured_at)  # the clock may have been set back


def _are_far(one: float, other: float) -> bool:
    return max(one, other) > _FAR * min(one, other)
