"""Records llama.cpp's logits for the samples. Needs llama-cpp-python.

PYTHONPATH=tests python tests/loading/gguf/make_logits.py
"""

import tempfile
from pathlib import Path

import llama_cpp
import numpy
from support.gguf_models import SAMPLES, VARIANTS, variant
from support.tiny import token_ids


def last_logits(name):
    with tempfile.TemporaryDirectory() as folder:
        path, exact = variant(Path(folder), name), {"type_k": 0, "type_v": 0}
        model = llama_cpp.Llama(str(path), n_ctx=64, logits_all=True, verbose=False, **exact)
        model.eval(token_ids(1, 40)[0].tolist())
        return model.scores[39].copy()


if __name__ == "__main__":
    numpy.savez_compressed(SAMPLES / "logits.npz", **{name: last_logits(name) for name in VARIANTS})
