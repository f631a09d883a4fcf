import json
import lzma

import pytest
import regex
import transformers
from support.gguf_models import (
    SAMPLES,
    SENTENCEPIECES,
    rewrite,
    sample,
    sentencepiece_sample,
    write_vocabulary,
)
from support.tiny import write_tokenizer
from tokenizers import Regex, pre_tokenizers

import offload
from offload.loading.gguf.metadata import Metadata
from offload.loading.gguf.splitting import SPLITTINGS
from offload.loading.gguf.tokenizer import tokenizer_of
from offload.storage.folder import Folder
from offload.storage.gguf_files import read_gguf

RECORDED = json.loads(lzma.decompress((SAMPLES / "token-ids.json.xz").read_bytes()))

# For these, llama.cpp does not follow the pattern that it lists: it takes any letter for both a
# capital and a small one, and leaves a number attached to the blanks before it.
APPROXIMATED = ("afmoe", "cohere2moe", "flint", "tiny_aya", "youtu")
WHERE_IT_SHOWS = regex.compile(r"[\p{L}\p{M}]\p{Lu}\p{Ll}|[^\P{L}\p{Lu}]\p{M}*\p{Lu}|\s\s\p{N}")


@pytest.mark.parametrize("name", [*SPLITTINGS, *SENTENCEPIECES])
def test_the_ids_are_llama_cpps(name, tmp_path):
    if name in SPLITTINGS:
        path = write_vocabulary(tmp_path / "own.gguf", name, RECORDED["tokens"], RECORDED["merges"])
    else:
        path = sentencepiece_sample(tmp_path, name)
    tokenizer = tokenizer_of(Metadata(read_gguf(Folder(name, tmp_path), path.name)))
    for text, ids in zip(RECORDED["texts"], RECORDED["ids"][name], strict=True):
        if name not in APPROXIMATED or not WHERE_IT_SHOWS.search(text):
            assert tokenizer(text)["input_ids"] == ids, text
        if "<" not in text and not (name == "domyn-small" and text.startswith(" ")):
            assert tokenizer.decode(ids, skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cohere2moe", ["camel", "Case", "  ", "1", "234"]),
        ("flint", ["camel", "Case", "  ", "123", "4"]),
        ("afmoe", ["camelCase", "  ", "1", "234"]),
    ],
)
def test_a_pattern_is_followed_where_llama_cpp_approximates_it(name, words):
    steps = [pre_tokenizers.Split(Regex(each), "isolated") for each in SPLITTINGS[name].patterns]
    pieces = pre_tokenizers.Sequence(steps).pre_tokenize_str("".join(words))
    assert [word for word, _ in pieces] == words


@pytest.mark.parametrize("name", ["mistral", "qwen3"])
def test_it_survives_saving(name, tmp_path):
    tokenizer, text = offload.load_tokenizer(sample(tmp_path, name)), "the License, é</s> 中"
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved(text)["input_ids"] == tokenizer(text)["input_ids"]
    assert saved.eos_token_id == tokenizer.eos_token_id == 2
    turn = [{"role": "user", "content": "Hi"}]
    assert saved.apply_chat_template(turn, tokenize=False) == "[user]Hi[assistant]"


def test_the_name_of_a_chat_template_is_not_taken_for_one(tmp_path):
    """The converter writes such a name for Mistral's own format."""
    keys = {"tokenizer.chat_template": "mistral-v7-tekken"}
    path = rewrite(sample(tmp_path, "qwen3"), tmp_path / "named.gguf", keys=keys)
    with pytest.raises(offload.CheckpointError, match=r"template 'mistral-v7-tekken'.*--config"):
        offload.load_tokenizer(path)


def test_accents_are_composed_if_the_file_says_so(tmp_path):
    """The converter writes this key for every Qwen."""
    plain, keys = sample(tmp_path, "qwen3"), {"tokenizer.ggml.normalizer.nfc": True}
    tokenizer = offload.load_tokenizer(rewrite(plain, tmp_path / "new.gguf", keys=keys))
    assert tokenizer.decode(tokenizer.encode("cafe\u0301")) == "caf\xe9"
    tokenizer = offload.load_tokenizer(plain)
    assert tokenizer.decode(tokenizer.encode("cafe\u0301")) == "cafe\u0301"


def test_a_scheme_for_spaces_changes_nothing_in_a_scored_vocabulary(tmp_path):
    plain, keys = sample(tmp_path, "mistral"), {"tokenizer.ggml.metaspace.prepend_scheme": "first"}
    tokenizer = offload.load_tokenizer(rewrite(plain, tmp_path / "new.gguf", keys=keys))
    assert tokenizer(RECORDED["texts"])["input_ids"] == RECORDED["ids"]["mistral"]


def test_a_file_that_does_not_say_how_to_split(tmp_path, caplog):
    keys = {"tokenizer.ggml.pre": None}
    offload.load_tokenizer(rewrite(sample(tmp_path, "qwen3"), tmp_path / "old.gguf", keys=keys))
    assert "does not say how its text is split" in caplog.text


def test_an_unknown_kind_is_refused_or_taken_from_the_base_model(tmp_path):
    path = rewrite(
        sample(tmp_path, "qwen3"), tmp_path / "new.gguf", keys={"tokenizer.ggml.pre": "novel"}
    )
    with pytest.raises(offload.CheckpointError, match=r"'novel'.*--config"):
        offload.load_tokenizer(path)
    offload.load(path).config.save_pretrained(tmp_path / "base")
    write_tokenizer(tmp_path / "base")
    assert len(offload.load_tokenizer(path, config=tmp_path / "base")) == 200
