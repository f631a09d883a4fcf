"""Has llama.cpp's own converter write Qwen4's files in samples/: the whole model with a layer that
predicts further tokens, and then the model and its table apart.

PYTHONPATH=tests python tests/loading/gguf/make_qwen4_samples.py LLAMA_CPP
"""

import json
import lzma
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from make_samples import CONVERT, write_tokenizer
from safetensors.torch import load_file, save_file
from support.gguf_models import SAMPLES
from support.qwen4 import tiny_qwen4

FLAGS = {"qwen4exp": [], "no-ple-qwen4exp": ["--no-ple"], "ple-qwen4exp": ["--ple-only"]}


def add_a_predictor(folder, config):
    """Publishers store it beside the model, and transformers leaves it out."""
    tensors, hidden = load_file(folder / "model.safetensors"), config.hidden_size
    for name, tensor in list(tensors.items()):
        for own, theirs in (("layers.1.", "layers.0."), ("hyper_connection_mixer.",) * 2):
            if own in name:
                tensors[f"mtp.{theirs}{name.partition(own)[2]}"] = tensor.clone()
    for name, width in (("embedding", hidden), ("hidden", config.hc_count * hidden)):
        tensors[f"mtp.fc_{name}.weight"] = torch.eye(hidden)
        tensors[f"mtp.pre_fc_norm_{name}.weight"] = torch.zeros(width)
    save_file(tensors, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    settings["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(settings))


def main(source):
    with tempfile.TemporaryDirectory() as temporary:
        folder, model = Path(temporary) / "qwen4", tiny_qwen4()
        model.save_pretrained(folder)
        write_tokenizer(folder, "qwen4")
        add_a_predictor(folder, model.config)
        for name, flags in FLAGS.items():
            out = folder / "model.gguf"
            options = ["--outtype", "f32", "--outfile", out, *flags]
            subprocess.run([sys.executable, "-c", CONVERT, source, folder, *options], check=True)
            (SAMPLES / f"{name}-F32.gguf.xz").write_bytes(lzma.compress(out.read_bytes()))


if __name__ == "__main__":
    main(*sys.argv[1:])
