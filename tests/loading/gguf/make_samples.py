"""Has llama.cpp's own converter and quantizer write the files in samples/.

PYTHONPATH=tests python tests/loading/gguf/make_samples.py LLAMA_CPP LLAMA_QUANTIZE [NAME ...]
"""

import io
import json
import lzma
import subprocess
import sys
import tempfile
from pathlib import Path

import sentencepiece
from support.gguf_models import CONVERTED, FAMILIES, RELATIVES, SAMPLES, VOCABULARY, tiny_model
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer, Tokenizer
from transformers import GemmaTokenizer, PreTrainedTokenizerFast

TEXT = (Path(__file__).parents[3] / "LICENSE").read_text().splitlines()
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"

# The converter knows a byte-level vocabulary by its hash, and these are new to it.
CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion.base, conversion.hunyuan
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "qwen2"
conversion.hunyuan.HunYuanMoEModel.set_vocab = conversion.base.TextModel._set_vocab_gpt2
sys.argv = [sys.argv[1] + "/convert_hf_to_gguf.py", *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def write_tokenizer(folder, name):
    if name.startswith("gemma4"):
        specials = [
            "<pad>",
            "<eos>",
            "<bos>",
            "<unk>",
            "<mask>",
            *(f"<0x{n:02X}>" for n in range(256)),
        ]
        tokenizer = SentencePieceBPETokenizer()
        tokenizer.train_from_iterator(TEXT, VOCABULARY, special_tokens=specials, limit_alphabet=25)
        learned = json.loads(tokenizer.to_str())["model"]
        merges = list(map(tuple, learned["merges"]))
        GemmaTokenizer(learned["vocab"], merges, chat_template=TEMPLATE).save_pretrained(folder)
        return
    if name.startswith(("gemma", "phi3", "mistral", "mixtral", "ernie", "minicpm")):
        options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": VOCABULARY}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXT), model_writer=(model := io.BytesIO()), minloglevel=2,
            character_coverage=0.98, **options
        )  # fmt: skip
        (folder / "tokenizer.model").write_bytes(model.getvalue())
        (folder / "tokenizer_config.json").write_text(
            json.dumps({"chat_template": TEMPLATE, "tokenizer_class": "LlamaTokenizer"})
        )
        return
    specials = [
        "<pad>",
        "<s>",
        "</s>",
        "<|im_end|>",
        "<|endoftext|>",
        "<|user|>",
        "<|observation|>",
    ]
    if name == "glm4moe":
        specials.append("[gMASK]")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(TEXT, VOCABULARY, show_progress=False, special_tokens=specials)
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tokenizer.to_str()),
        eos_token="</s>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)


def convert(source, folder, name, model):
    model.save_pretrained(folder)
    write_tokenizer(folder, name)
    if name == "granite4":  # the converter knows this kind of layer only by its published name
        config = folder / "config.json"
        config.write_text(config.read_text().replace("full_attention", "attention"))
    flags = ["--fuse-qkv", "--fuse-gate-up-exps"] if name.endswith("_fused") else []
    flags += ["--no-mtp"] * name.startswith(("qwen35", "qwen3next"))
    out = folder / "model.gguf"
    command = [sys.executable, "-c", CONVERT, source, folder, "--outtype", "f32", "--outfile", out]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr[-2000:]
    return out


def main(source, quantizer, *names):
    SAMPLES.mkdir(exist_ok=True)
    for name in names or FAMILIES | RELATIVES | CONVERTED:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            plain = convert(source, Path(folder), name, tiny_model(name))
            (SAMPLES / f"{name}-F32.gguf.xz").write_bytes(lzma.compress(plain.read_bytes()))
            if name not in FAMILIES:
                continue
            packed = plain.with_name("packed.gguf")
            kind = "MXFP4_MOE" if name == "gpt_oss" else "Q4_K_M"
            # llama.cpp knows DeepSeek-V2-Lite, which has no such key, by its 27 layers.
            override = ["--override-kv", "deepseek2.attention.q_lora_rank=int:0"]
            lite = override if name == "deepseek_v2" else []
            subprocess.run([quantizer, *lite, plain, packed, kind], capture_output=True, check=True)
            (SAMPLES / f"{name}-{kind}.gguf.xz").write_bytes(lzma.compress(packed.read_bytes()))


if __name__ == "__main__":
    main(*sys.argv[1:])
