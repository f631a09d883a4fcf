"""Sets the cost model beside other runtimes' published measurements, as a check on its constants.

Each card is the shipped `rtx4090` with its vendor's peak figures in place of that one's, so it
takes the same share of each peak. docs/benchmarks.md has the sources.
"""

from dataclasses import replace
from typing import NamedTuple

from offload.base.sizes import MIB
from offload.hybrid.planning.cost import MatrixWork, Setting, Share, simulate
from offload.machine.description import read_machine
from offload.machine.rates import Rates
from offload.memory.gpu.staging_ring import RingShape


class Peaks(NamedTuple):
    vram: float  # GB/s
    arithmetic: float  # TFLOP/s in 16 bits, with sums in 32
    link: float  # GB/s


CARDS = {
    "RTX 4090": Peaks(1008, 165, 31.5),
    "RTX 4080": Peaks(717, 97.5, 31.5),
    "RTX 3090": Peaks(936, 71, 31.5),
    "Titan RTX": Peaks(672, 130, 15.75),
    "T4": Peaks(320, 65, 15.75),
}


def rates_of(card: str) -> Rates:
    rates = read_machine("rtx4090").rates
    assert rates.gpu is not None
    vram, arithmetic, link = (a / b for a, b in zip(CARDS[card], CARDS["RTX 4090"], strict=True))
    gpu = replace(
        rates.gpu,
        kernel=rates.gpu.kernel * vram,
        flops=rates.gpu.flops * arithmetic,
        link=rates.gpu.link * link,
    )
    return replace(rates, gpu=gpu)


def decoder(layers: int, width: int, others: list[int], vocabulary: int) -> list[MatrixWork]:
    """Returns a decoder's 16-bit matrices. `others` are their sides beside `width`, in a layer."""
    sides = others * layers + [vocabulary]
    return [MatrixWork(2 * width * side, 4 * MIB, 2, 0) for side in sides]


def plain_decoder(layers: int, width: int, vocabulary: int) -> list[MatrixWork]:
    return decoder(layers, width, [width] * 4 + [4 * width] * 2, vocabulary)


def seconds(matrices: list[MatrixWork], card: str, tokens: int, streams: bool = False) -> float:
    """Returns the simulated time of one pass. Only a prompt's last token needs the head."""
    matrices = matrices[:-1] if tokens >= 512 else matrices
    shares = [Share(0, each.length) if streams else Share(each.length) for each in matrices]
    setting = Setting(matrices, rates_of(card), tokens, is_on_gpu=True, ring=RingShape(4, 32 * MIB))
    return simulate(setting, shares).seconds


def streamed_rate(matrices: list[MatrixWork], batch: int) -> float:
    """Returns the tokens/s of 32 new tokens after a prompt of 512, whose time counts."""
    prompt, step = (seconds(matrices, "T4", batch * length, streams=True) for length in (512, 1))
    return 32 * batch / (prompt + 31 * step)


def comparisons() -> list[tuple[str, float, float]]:
    """Returns rows of a name, the published tokens/s and the simulated tokens/s."""
    llama = decoder(32, 4096, [4096, 1024, 1024, 4096, 14336, 14336, 14336], 128256)
    llama_cpp = {"RTX 4090": (54.84, 9382), "RTX 4080": (40.58, 7247), "RTX 3090": (47.40, 4445)}
    rows = [
        (f"llama.cpp, Llama 3 8B, {card}, {phase}", rate, tokens / seconds(llama, card, tokens))
        for card, rates in llama_cpp.items()
        for phase, tokens, rate in zip(("decode", "prefill"), (1, 512), rates, strict=True)
    ]
    gpt_j, opt_7, opt_30 = (
        plain_decoder(*sizes) for sizes in ((28, 4096, 50400), (32, 4096, 50272), (48, 7168, 50272))
    )
    return [
        *rows,
        ("accelerate, GPT-J 6B, Titan RTX, decode", 1 / 0.05, 1 / seconds(gpt_j, "Titan RTX", 1)),
        ("DeepSpeed, OPT 6.7B streamed to a T4, batch 16", 9.28, streamed_rate(opt_7, 16)),
        ("DeepSpeed, OPT 30B streamed to a T4, batch 4", 0.60, streamed_rate(opt_30, 4)),
    ]


if __name__ == "__main__":
    print("| Measurement | Published | Simulated | Ratio |\n|---|---|---|---|")
    for name, published, simulated in comparisons():
        print(f"| {name} | {published:.4g} | {simulated:.4g} | {simulated / published:.2f} |")
