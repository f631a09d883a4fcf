"""What bounds a run's decoding, and what would help."""

from typing import NamedTuple

from offload.engine.stats import Stats
from offload.machine.rates import Rates

_SATURATED = 0.7  # of the time, or of a rate


class Use(NamedTuple):
    """The share of the time that each part is busy. Only the CPU's and host's cannot overlap."""

    drive_share: float
    link_share: float
    gpu_share: float
    cpu_share: float
    host_share: float
    cpu_share_of_ram_rate: float  # the share of RAM's rate that the kernels reach while they run
    limit_tokens_per_second: float | None  # if all parts ran at once at their probed rates


class Verdict(NamedTuple):
    """The part that bounds decoding, and a sentence that says what would help."""

    bound: str  # drive, link, memory, compute or Python
    verdict: str


def measure_use(first: Stats, last: Stats, seconds: float, tokens: int, rates: Rates) -> Use:
    """Returns how busy each part was between two `Stats`. The GPU's and the link's times are their
    bytes over their rates, since nothing waits for them alone."""

    def gained(name: str) -> float:
        return float(getattr(last, name) - getattr(first, name))

    link = gained("link_bytes") / rates.gpu.link if rates.gpu else 0
    gpu = gained("gpu_kernel_bytes") / rates.gpu.kernel if rates.gpu else 0
    ram = gained("kernel_bytes") / rates.ram
    drive = gained("bytes_read") / rates.drive if rates.drive else gained("read_seconds")
    cpu = gained("kernel_seconds") + gained("attention_seconds")
    host = max(0, seconds - cpu - gained("stall_seconds") - gained("sync_seconds"))
    shares = (min(1, each / seconds) for each in (gained("read_seconds"), link, gpu, cpu, host))
    least = max(drive, link, gpu, ram)
    return Use(*shares, ram / (gained("kernel_seconds") or 1), tokens / least if least else None)  # type: ignore[call-arg]


def judge(use: Use, is_packed: bool, has_draft: bool) -> Verdict:
    fewer_bytes = ["--quantize with fewer bits" if is_packed else "--quantize"]
    fewer_bytes += [] if has_draft else ["--draft"]
    busiest = max(use.drive_share, use.link_share, use.gpu_share, use.cpu_share)
    if busiest < min(_SATURATED, use.host_share):
        seen = f"which takes {use.host_share:.0%} of the time with torch's small operators"
        hints = ["a batch", "fusing whatever `run --verbose` lists as not fused"]
        return _say("Python", "Python", seen, hints)
    share = f"{busiest:.0%} of the time"
    if busiest == use.drive_share:
        hints = ["more RAM", *fewer_bytes, "a second drive (--mirror)"]
        return _say("drive", "the drive", f"which is busy {share}", hints)
    if busiest == use.link_share:
        return _say("link", "the PCIe link", f"which is busy {share}", ["more VRAM", *fewer_bytes])
    if busiest == use.gpu_share:
        return _say("memory", "memory", f"as the GPU reads VRAM {share}", fewer_bytes)
    seen = f"as the CPU's kernels run {share}, at {use.cpu_share_of_ram_rate:.0%} of RAM's rate"
    if use.cpu_share_of_ram_rate >= _SATURATED:
        return _say("memory", "memory", seen, [*fewer_bytes, "a GPU"])
    return _say("compute", "compute", seen, ["more cores (--threads)", "a GPU"])


def _say(bound: str, name: str, seen: str, hints: list[str]) -> Verdict:
    listed = " or ".join(filter(None, (", ".join(hints[:-1]), hints[-1])))
    return Verdict(bound, f"Decoding is bound by {name}, {seen}; {listed} would help.")
