from dataclasses import replace

import pytest

from offload.engine.bounds import judge, measure_use
from offload.engine.stats import Stats
from offload.machine.rates import GpuRates, Rates

RATES = Rates(20e9, 20e9, 1e11, 0, 2e9, GpuRates(500e9, 0, 0, 10e9, 0, 0, 0))
IDLE = Stats(*[0] * 11, "avx2", True)


@pytest.mark.parametrize(
    ("bound", "limit", "counted"),
    [
        ("drive", 20, {"bytes_read": 1e9, "read_seconds": 0.98, "stall_seconds": 0.7}),
        ("memory", 12.5, {"kernel_bytes": 16e9, "kernel_seconds": 0.9}),
        ("compute", 50, {"kernel_bytes": 4e9, "kernel_seconds": 0.9}),
        ("Python", 50, {"kernel_bytes": 4e9, "kernel_seconds": 0.2}),
        # The host waits for these two in the model's own code, which looks like Python.
        ("link", 12.5, {"link_bytes": 8e9, "gpu_kernel_bytes": 50e9}),
        ("memory", 12.5, {"gpu_kernel_bytes": 400e9}),
        ("Python", 100, {"gpu_kernel_bytes": 50e9}),
    ],
)
def test_ten_tokens_in_a_second(bound, limit, counted):
    use = measure_use(IDLE, replace(IDLE, **counted), 1, 10, RATES)
    assert use.limit_tokens_per_second == pytest.approx(limit)
    verdict = judge(use, is_packed=False, has_draft=True)
    assert verdict.bound == bound
    assert bound in verdict.verdict
    assert "--draft" not in verdict.verdict
