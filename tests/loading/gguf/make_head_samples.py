"""Has llama.cpp's own converter write the files in samples/heads/: models with their MTP heads,
such heads in files of their own, and EAGLE-3 drafters.

PYTHONPATH=.:tests python tests/loading/gguf/make_head_samples.py LLAMA_CPP [NAME ...]
"""

import lzma
import subprocess
import sys
import tempfile
from pathlib import Path

from make_samples import CONVERT, write_tokenizer
from support import eagles
from support.deepseek4_head import write_deepseek4
from support.gguf_models import SAMPLES
from support.heads import write_sampled
from support.tiny import VOCABULARY

from benchmarks.formats.llama_cpp_source import write_ascii_tokenizer

MTP = ("qwen35moe", "glm4moe", "glm4_moe_lite", "qwen4exp", "mtp-qwen35moe", "mtp-deepseek4")


def write_mtp(folder, name):
    """Returns the file's type, and the converter's flags."""
    model = name.removeprefix("mtp-")
    if model == "deepseek4":
        write_deepseek4(folder, is_published=True)
        write_ascii_tokenizer(folder, VOCABULARY)
    else:
        write_sampled(folder, model)
        write_tokenizer(folder, "glm4moe" if model.startswith("glm") else model)
    return "f32", ["--mtp"] * name.startswith("mtp-")


def write_eagle(folder, name):
    layer, settings, kind = eagles.SAMPLED[name]
    eagles.write_eagle(folder, layer, **settings)
    write_ascii_tokenizer(target := eagles.write_target(folder / "target"), VOCABULARY)
    return kind, ["--target-model-dir", target]


def main(source, *names):
    (SAMPLES / "heads").mkdir(exist_ok=True)
    for name in names or (*MTP, *eagles.SAMPLED):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            kind, flags = (write_mtp if name in MTP else write_eagle)(folder, name)
            options = ["--outtype", kind, "--outfile", folder / "model.gguf", *flags]
            subprocess.run([sys.executable, "-c", CONVERT, source, folder, *options], check=True)
            packed = lzma.compress((folder / "model.gguf").read_bytes())
            (SAMPLES / "heads" / f"{name}-{kind.upper()}.gguf.xz").write_bytes(packed)


if __name__ == "__main__":
    main(*sys.argv[1:])
