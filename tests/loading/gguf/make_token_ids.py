"""Records the ids that llama.cpp gives in samples/token-ids.json.xz.

The byte-level vocabulary is learned from these very texts, uncut, so that any word that is cut in
another place gets other ids.

    PYTHONPATH=.:tests python tests/loading/gguf/make_token_ids.py LLAMA_CPP LIBRARY_DIR
"""

import json
import lzma
import random
import sys
import tempfile
from pathlib import Path

from support.gguf_models import SAMPLES, SENTENCEPIECES, sentencepiece_sample, write_vocabulary
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from benchmarks.formats.llama_cpp_source import Library
from offload.loading.gguf.splitting import SPLITTINGS

PIECES = [
    *("é", "e\u0301", "Über", "naïve", "ñ", "Привет", "हिन्दी", "中文", "日本語の", "한국어", "١٢٣"),
    *(
        "🙂",
        "👩‍👩‍👧",
        " ",
        "  ",
        "\t",
        "\n",
        "\n\n",
        "\r\n",
        "1234567",
        "I'M",
        "don't",
        "camelCase",
    ),
    *("WORLD", " the", "...", "—", "/", "_x", "$", "`", "<s>", "</s>", "<think>"),
]


def main(folder, source, library):
    encode = Library(Path(source), Path(library), folder).token_ids
    rng = random.Random(0)
    texts = ["".join(rng.choices(PIECES, k=12)) for _ in range(60)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=800,
        special_tokens=["<s>", "</s>", "<think>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer.train_from_iterator([t.replace("<", "") for t in texts], trainer)
    learned = json.loads(tokenizer.to_str())["model"]
    tokens, merges = list(learned["vocab"]), [" ".join(pair) for pair in learned["merges"]]
    ids = {
        name: encode(write_vocabulary(folder / "vocabulary.gguf", name, tokens, merges), texts)
        for name in SPLITTINGS
    }
    ids |= {name: encode(sentencepiece_sample(folder, name), texts) for name in SENTENCEPIECES}
    recorded = {"texts": texts, "tokens": tokens, "merges": merges, "ids": ids}
    (SAMPLES / "token-ids.json.xz").write_bytes(lzma.compress(json.dumps(recorded).encode()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), *sys.argv[1:])
