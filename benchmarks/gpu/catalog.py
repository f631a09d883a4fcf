"""The check's parts, most important first."""

import os
import shutil
from typing import NamedTuple

PEER_VARIABLE = "OFFLOAD_CHECK_PEER"  # It holds the paths of llama-bench and its GGUF, as JSON.


class Part(NamedTuple):
    """One check, which runs in a process of its own for at most `cap_seconds`."""

    name: str
    cap_seconds: int
    function: str  # It is written "module:name", and takes a `Context`.
    summary: str
    packages: tuple[str, ...] = ()  # It needs these besides offload's own dependencies.
    uses_7b_model: bool = False
    uses_gpu: bool = True


# These two run when another part needs them.
BUILD = Part("build", 120, "", "Builds the native core, if it is not installed")
MODEL = Part("model", 120, "benchmarks.gpu.dense:write_7b_model", "Writes the 7B model")

# The caps of the build and the first four parts add up to eight minutes.
_PARTS = (
    Part(
        "kernels",
        90,
        "benchmarks.gpu.gpu_kernels:check_common_formats",
        "Kernels of the common quantized formats: against torch, and the card's bandwidth",
    ),
    Part(
        "graphs",
        70,
        "benchmarks.gpu.graphs:check_graphs",
        "A 1B model's decoding with and without CUDA graphs",
    ),
    Part(
        "bf16-training",
        60,
        "benchmarks.gpu.training:check_bfloat16",
        "Training steps in bfloat16, with and without padding, against plain torch",
    ),
    Part(
        "mixture",
        140,
        "benchmarks.gpu.mixtures:check_hybrid_gguf",
        "Eight layers of Qwen3.5-35B-A3B's shape in Q4_K, in three placements",
        packages=("gguf",),
    ),
    Part(
        "hybrid",
        360,
        "benchmarks.gpu.mixtures:check_whole_hybrid",
        "All 40 layers of that model in 10 GB of VRAM: decoding, and a prompt of 4,096",
        packages=("gguf",),
    ),
    Part(
        "lora",
        240,
        "benchmarks.gpu.tuning:check_lora",
        "LoRA on eight layers of that model under a GPU budget, against its prefill's rate",
        packages=("gguf", "peft"),
    ),
    Part(
        "full-tuning",
        120,
        "benchmarks.gpu.tuning:check_full_mixture",
        "Training all weights of a mixture with most of the state in RAM, beside plain torch",
    ),
    Part(
        "cpu",
        100,
        "benchmarks.gpu.cpu_kernels:check_scaling",
        "The CPU's kernels and a fused token on one core to all, against the RAM's bandwidth",
        uses_gpu=False,
        packages=("gguf",),
    ),
    Part(
        "mixers",
        90,
        "benchmarks.gpu.mixers:check_mixers",
        "Kernels of attention and recurrent layers: their values, and the card's bandwidth",
    ),
    Part("machine", 60, "benchmarks.gpu.machine:probe_machine", "The rates of RAM, drive and link"),
    Part(
        "tests",
        180,
        "benchmarks.gpu.machine:run_device_tests",
        "The tests in tests/gpu",
        packages=("pytest",),
    ),
    Part(
        "sanitizer",
        300,
        "benchmarks.gpu.machine:run_sanitized_tests",
        "Some of those tests under compute-sanitizer, if it is installed",
        packages=("pytest",),
    ),
    Part(
        "mixture-qwen3",
        140,
        "benchmarks.gpu.mixtures:check_attention_gguf",
        "Eight layers of Qwen3-30B-A3B's shape in Q4_K, in three placements",
        packages=("gguf",),
    ),
    Part(
        "formats",
        240,
        "benchmarks.gpu.gpu_kernels:check_other_formats",
        "Kernels of the other quantized formats",
    ),
    Part("neurons", 40, "benchmarks.gpu.gpu_kernels:check_neurons", "Kernels that skip neurons"),
    Part(
        "steps",
        90,
        "benchmarks.gpu.dense:check_steps",
        "A 7B model's decoding with and without CUDA graphs",
        uses_7b_model=True,
    ),
    Part(
        "placements",
        100,
        "benchmarks.gpu.dense:check_placements",
        "A third of the 7B model in VRAM: the link's rate, the scheduler and the budget",
        uses_7b_model=True,
    ),
    Part(
        "accelerate",
        170,
        "benchmarks.gpu.dense:check_beside_accelerate",
        "The same placement beside accelerate",
        packages=("accelerate",),
        uses_7b_model=True,
    ),
    Part(
        "drive",
        60,
        "benchmarks.gpu.dense:check_drive",
        "The 7B model in VRAM, in RAM and on the drive at once",
        uses_7b_model=True,
    ),
    Part(
        "experts",
        140,
        "benchmarks.gpu.mixtures:check_bfloat16_experts",
        "A bfloat16 mixture with a quarter of its experts in VRAM, beside accelerate",
        packages=("accelerate",),
    ),
    Part(
        "training",
        100,
        "benchmarks.gpu.training:check_divided_updates",
        "Training with half of the state in VRAM, and each way of dividing the update",
    ),
    Part(
        "llama",
        300,
        "benchmarks.gpu.peers:check_beside_llama_cpp",
        "Your GGUF beside llama.cpp's --n-cpu-moe, given --llama-bench and --gguf",
    ),
)
PARTS = {part.name: part for part in _PARTS}


def find_sanitizer() -> str | None:
    """Looks on PATH and then in CUDA's toolkit, whose programs are often not on it."""
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
