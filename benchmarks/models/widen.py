"""Makes a large checkpoint out of a small trained one, without changing what it computes.

    python -m benchmarks.models.widen HuggingFaceTB/SmolLM2-1.7B-Instruct 4 OUT_DIR

Every feed-forward neuron is repeated FACTOR times and its output weight divided by FACTOR
(a power of two, so this is exact in bf16). Text, routing and activation statistics stay
those of the trained model, which random weights cannot give; only the bytes grow.
It knows the Llama and GraniteMoe checkpoint layouts.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file

SHARD_BYTES = 2 * 10**9


def widen(name: str, weight: torch.Tensor, factor: int) -> torch.Tensor:
    if name.endswith(("gate_proj.weight", "up_proj.weight")):
        return weight.repeat(factor, 1)
    if name.endswith("input_linear.weight"):  # [experts, gate rows then up rows, hidden]
        return torch.cat([half.repeat(1, factor, 1) for half in weight.chunk(2, dim=1)], dim=1)
    if name.endswith(("down_proj.weight", "output_linear.weight")):
        return torch.cat([weight / factor] * factor, dim=-1)
    return weight


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="Hub id")
    parser.add_argument("factor", type=int, choices=[2, 4, 8, 16, 32])
    parser.add_argument("out", type=Path)
    args = parser.parse_args()

    patterns = ["*.json", "*.txt", "*.jinja", "model*.safetensors"]
    source = Path(snapshot_download(args.model, allow_patterns=patterns, ignore_patterns="*/*"))
    args.out.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        if file.is_file() and "safetensors" not in file.name:
            shutil.copyfile(file, args.out / file.name)
    config = json.loads((source / "config.json").read_text())
    config["intermediate_size"] *= args.factor
    (args.out / "config.json").write_text(json.dumps(config, indent=2))

    weight_map: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}
    total = 0

    def flush() -> None:
        name = f"model-{len(set(weight_map.values())) + 1:05}.safetensors"
        save_file(shard, args.out / name, metadata={"format": "pt"})
        weight_map.update(dict.fromkeys(shard, name))
        shard.clear()

    for file in sorted(source.glob("*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                shard[name] = widen(name, tensors.get_tensor(name), args.factor)
                total += shard[name].nbytes
                if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
                    flush()
    if shard:
        flush()
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (args.out / "model.safetensors.index.json").write_text(json.dumps(index))
    print(f"{args.out}: {total / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
