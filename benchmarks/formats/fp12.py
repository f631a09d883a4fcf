"""Times decoding with the weights as they are stored, and with the same values in FP12.

python -m benchmarks.formats.fp12 MODEL [--free 2.2GB]
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.common.answers import PROSE, encode, race, with_offload
from offload.base.folders import cache_folder
from offload.base.sizes import parse_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder")
    parser.add_argument("--free", help="without it, everything is in RAM")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    model = options.model
    free = parse_size(options.free, "--free") if options.free else None
    quantize = ["run", model, "Hello", "--quantize", "fp12", "--max-tokens", "1"]
    subprocess.run([sys.executable, "-m", "offload", *quantize], check=True, capture_output=True)
    prompts = encode(model, [PROSE])
    settings = {"stored": {}, "fp12": {"quantize": "fp12"}}
    engines = {name: (with_offload, model, prompts, 48, 15, e) for name, e in settings.items()}
    files = [*Path(model).glob("*.safetensors"), *cache_folder().glob("*/*.safetensors")]
    (stored,), (packed,) = race(engines, free, files, options.repeats).values()
    print(f"fp12 / stored: {packed:.3g} / {stored:.3g} tokens/s ({packed / stored:.2f}x)")


if __name__ == "__main__":
    main()
