import os
import subprocess
import sys

import pytest
import torch

SCRIPT = """
import psutil, torch, offload
weight, sizes = torch.ones(512, 16).bfloat16(), []
for length in range(100, 500):
    torch.ones(length, 512).bfloat16() @ weight
    sizes.append(psutil.Process().memory_info().rss)
print(sizes[-1] - sizes[200])
"""


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="nothing is compiled")
def test_ever_new_lengths_take_no_more_memory():
    environment = {name: each for name, each in os.environ.items() if "CACHE_CAPACITY" not in name}
    grown = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)
    assert int(grown) < 40e6  # It is over 100 MB with torch's own limits.
