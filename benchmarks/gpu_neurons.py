"""The GPU check's timing of the kernels that gather neurons, beside running all of them."""

from collections.abc import Callable
from functools import partial

import torch

from offload.kernels import on_device
from offload.kernels.gate import Gate
from offload.kernels.neurons import DeviceNeurons, Neurons


def time_gathering(
    device: torch.device,
    hidden: int,
    seconds: Callable[[Callable[[], object]], float],
    report: Callable[[str, object], None],
) -> None:
    width, kernels = 3 * hidden, "Triton" if on_device.triton_for_neurons(device) else "torch"
    rows = (torch.randn(width, 3 * hidden) / hidden**0.5).bfloat16().to(device)
    x, neurons = (
        torch.randn(1, hidden).bfloat16().to(device),
        Neurons(rows.dtype, hidden, width, Gate(True)),
    )
    for share in (0.5, 0.1):
        mask = torch.rand(1, width) < share
        gathered = DeviceNeurons(x, neurons, torch.Tensor)
        dense = DeviceNeurons(x, neurons._replace(mask=mask), torch.Tensor)
        ours = seconds(partial(gathered.gather, rows, mask.to(device)))
        theirs = seconds(partial(dense.multiply, rows, 0))
        report(
            f"{share:.0%} of a block's neurons, in {kernels}",
            f"{theirs / ours:.2f}x the speed of all",
        )
        found, expected = gathered.out.cpu(), dense.out.cpu()
        assert (found - expected).norm() < 0.02 * expected.norm(), "the gathered sum is wrong"
