"""Has llama.cpp's converter write the samples of tests/support/vision.py.

Usage, from the repository's root: PYTHONPATH=.:tests python THIS_FILE LLAMA_CPP [NAME ...]
"""

import lzma
import multiprocessing
import sys
import tempfile
from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file
from support.gguf_cases import Case
from support.vision import CONVERTED, SAMPLES, write_pair

from benchmarks.formats import llama_cpp_source

# Settings of the published text configs that the converter reads, and transformers saves otherwise.
PUBLISHED = {
    "idefics3": {"architectures": ["VLlama3ForCausalLM"]},
    "qwen4_exp": {"layer_types": ["linear_attention", "full_attention"]},
    "gemma4": {"global_head_dim": 16},
}


def as_published(model_type, folder):
    """The converter knows the published tensors, some of which transformers now saves otherwise."""
    tensors = load_file(path := folder / "model.safetensors")
    if model_type == "gemma3":
        old, new = "vision_tower.", "vision_tower.vision_model."
        tensors = {name.replace(old, new): each for name, each in tensors.items()}
    if model_type == "qwen3_vl_moe":
        tensors = {k: e.mT.contiguous() if ".experts." in k else e for k, e in tensors.items()}
    save_file(tensors, path)


def convert(converter, name, flags, scratch):
    model, _ = write_pair(scratch / "model", name)
    llama_cpp_source.write_ascii_tokenizer = lambda *_: None  # The model has its own.
    kind = model.config.model_type
    text = model.config.text_config.to_dict() | PUBLISHED.get(kind, {})
    published = {"text_config": text} if kind in PUBLISHED else {}
    case = Case(name, flags=flags, publish=partial(as_published, kind), published=published)
    converter.convert(model, case, scratch / "model", scratch / "out.gguf")
    (written,) = scratch.glob("*.gguf")
    prefix = "mmproj-" if "--mmproj" in flags else ""
    (SAMPLES / f"{prefix}{name}.gguf.xz").write_bytes(lzma.compress(written.read_bytes()))


def main(source, *names):
    converter = llama_cpp_source.Converter(Path(source))
    SAMPLES.mkdir(exist_ok=True)
    for name in names or CONVERTED:
        of_text = ("--no-mtp",) if name.startswith(("qwen3_5", "qwen4")) else ()
        for flags in (of_text, ("--mmproj",)):
            with tempfile.TemporaryDirectory() as scratch:
                given = converter, name, flags, Path(scratch)
                child = multiprocessing.get_context("fork").Process(target=convert, args=given)
                child.start()
                child.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
