"""A file's end tokens, special tokens and sampling keys, as llama.cpp takes them."""

import gguf
import pytest
import torch
import transformers
from support.gguf_models import rewrite, sample
from support.tiny import token_ids

import offload

NORMAL, CONTROL, ADDED = 1, 3, 4
FIRST = 300  # the id of the first token that `with_tokens` replaces


def with_tokens(folder, kinds, keys=None, name="qwen3"):
    """The sample's own special tokens get other texts, and its end token is id 2."""
    fields = gguf.GGUFReader(source := sample(folder, name)).fields
    tokens, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    tokens = [f"<own{n}>" if types[n] in (CONTROL, ADDED) else e for n, e in enumerate(tokens)]
    tokens[FIRST : FIRST + len(kinds)], types[FIRST : FIRST + len(kinds)] = kinds, kinds.values()
    lists = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    return rewrite(source, folder / "tokens.gguf", keys=lists | (keys or {}))


def sampling(folder, **keys):
    keys = {f"general.sampling.{key}": value for key, value in keys.items()}
    return rewrite(sample(folder, "qwen3"), folder / "sampling.gguf", keys=keys)


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        ("<|im_end|> </s> <|fim_pad|> <|repo_name|> <|file_sep|>", "<|im_start|> <|fim_prefix|>"),
        ("<|end|> <|endoftext|>", "<|assistant|>"),
        ("<|end|> <|return|>", ""),
        ("<|return|> <|call|>", "<|end|> <|start|>"),
        ("<|calls|> <|flush|>", "<|end|>"),
        ("<eos> <turn|> <|tool_response>", "<|turn>"),
        ("[EOS] [EOT] [PAD] [e~[ <EOT> <end_of_utterance> <\uff5cend▁of▁sentence\uff5c>", "[BOS]"),
    ],
)
def test_the_end_tokens(ends, others, tmp_path):
    path = with_tokens(tmp_path, dict.fromkeys(f"{ends} {others}".split(), CONTROL))
    first, *rest = offload.load(path).generation_config.eos_token_id
    assert (first, sorted(rest)) == (2, list(range(FIRST, FIRST + len(ends.split()))))


def test_the_end_tokens_that_keys_name(tmp_path):
    keys = {"eot_token_id": 10, "eom_token_id": 11, "fim_pad_token_id": 12, "eos_token_ids": [13]}
    keys |= {"fim_rep_token_id": 9999, "suppress_tokens": [5, 9999]}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    config = offload.load(with_tokens(tmp_path, {"<PAD>": CONTROL}, keys)).generation_config
    assert sorted(config.eos_token_id) == [2, 10, 11, 12, 13]
    assert config.suppress_tokens == [5]


@pytest.mark.parametrize(("splitting", "ends"), [("flint", [FIRST, FIRST + 1]), ("qwen2", [])])
def test_only_flint_ends_where_the_next_role_begins(splitting, ends, tmp_path):
    roles = dict.fromkeys(("<|user|>", "<|observation|>"), CONTROL)
    path = with_tokens(tmp_path, roles, {"tokenizer.ggml.pre": splitting})
    assert offload.load(path).generation_config.eos_token_id == [2, *ends]


def test_gemma4s_html_tag_is_text(tmp_path):
    path = with_tokens(tmp_path, {"</s>": ADDED, "<|tool_response>": ADDED})
    assert offload.load(path).generation_config.eos_token_id == [2, FIRST + 1]
    assert FIRST not in offload.load_tokenizer(path).added_tokens_decoder


def test_which_tokens_are_special(tmp_path):
    special = {"<|im_start|>": CONTROL, "<|im_end|>": ADDED, "<|fim_prefix|>": ADDED}
    special |= {"<|eot_id|>": NORMAL, "<|start|>": CONTROL, "<|tool_response>": ADDED}
    tokenizer = offload.load_tokenizer(with_tokens(tmp_path, special | {"<think>": ADDED}))
    ids = list(range(FIRST, FIRST + len(special) + 1))
    assert tokenizer.encode(text := "".join(special) + "<think>") == ids
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think>"
    assert set(tokenizer.encode(text, split_special_tokens=True)) & set(ids) == {ids[-1]}


def test_text_is_not_merged_into_a_special_token(tmp_path):
    kinds = {"{": NORMAL, "}": NORMAL, "{}": CONTROL}
    tokenizer = offload.load_tokenizer(with_tokens(tmp_path, kinds, name="mistral"))
    assert tokenizer.encode("{}", split_special_tokens=True)[-2:] == [FIRST, FIRST + 1]


@pytest.mark.parametrize("key", ["normalizer.lowercase", "never_seen"])
def test_a_key_of_the_tokenizer_that_is_not_followed(key, tmp_path):
    with pytest.raises(offload.CheckpointError, match=f"tokenizer.ggml.{key}"):
        offload.load_tokenizer(with_tokens(tmp_path, {}, {f"tokenizer.ggml.{key}": True}))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {}),
        ({"temp": 0.0, "top_k": 20}, {}),
        ({"mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.5, "xtc_threshold": 1.0}, {}),
        ({"penalty_repeat": 1.5, "penalty_last_n": 0}, {}),
        ({"penalty_repeat": 1.5, "penalty_last_n": -1}, {"repetition_penalty": 1.5}),
        ({"penalty_repeat": 1.5}, {"repetition_penalty": 1.5, "repetition_penalty_window": 64}),
        ({"penalty_present": 1.5}, {"penalty_present": 1.5, "repetition_penalty_window": 64}),
        ({"penalty_freq": 0.5, "penalty_last_n": 0}, {}),
        ({"top_k": 64, "top_p": 0.95}, {"do_sample": True, "top_k": 64, "top_p": 0.95}),
        ({"temp": 2, "top_k": -1, "min_p": 0.0}, {"do_sample": True, "temperature": 2, "top_k": 0}),
        (
            {"sequence": "dry;Min-P", "min_p": 0.1, "temp": 0.5, "penalty_repeat": 1.5},
            {"do_sample": True, "min_p": 0.1, "top_k": 0},
        ),
    ],
)
def test_the_sampling_settings(keys, expected, tmp_path):
    offload.load(sampling(tmp_path, **keys)).generation_config.save_pretrained(tmp_path / "saved")
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "saved").to_diff_dict()
    others = ("_token_id", "_version", "sampler_order", "_commit_hash")
    assert {key: value for key, value in saved.items() if not key.endswith(others)} == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("mirostat", 2),
        ("xtc_probability", 0.5),
        ("sequence", "top_k;infill"),
        ("dry_multiplier", 0.8),
        ("penalty_repeat", 0.0),
        ("temp", "warm"),
    ],
)
def test_a_sampler_that_transformers_lacks_is_refused(key, value, tmp_path, monkeypatch):
    path, name = sampling(tmp_path, **{key: value}), f"general.sampling.{key}"
    with pytest.raises(offload.CheckpointError, match=f"OFFLOAD_IGNORE_GGUF_KEYS={name}"):
        offload.load(path)
    assert offload.load(path, generation_config=transformers.GenerationConfig()).can_generate()
    monkeypatch.setenv("OFFLOAD_IGNORE_GGUF_KEYS", name)
    assert not offload.load(path).generation_config.do_sample


def llama_cpps_chain(logits, history, order):
    """The samplers of the test below, written from their definitions."""
    scores = logits.clone()
    for name in order.split(";"):
        if name == "penalties":
            for token in set(history[-4:].tolist()):
                scores[token] *= 1.5 if scores[token] <= 0 else 1 / 1.5
                scores[token] -= 0.1 + 0.05 * history[-4:].tolist().count(token)
        elif name == "top_k":
            scores[scores < scores.topk(100).values[-1]] = -torch.inf
        elif name == "top_p":
            probabilities, tokens = scores.softmax(-1).sort(descending=True)
            scores[tokens[probabilities.cumsum(0) - probabilities >= 0.8]] = -torch.inf
        elif name == "min_p":
            scores[(scores - scores.max()).exp() < 0.2] = -torch.inf
        else:
            scores /= 0.5
    return scores


SAMPLERS = {"penalty_repeat": 1.5, "penalty_last_n": 4, "top_k": 100, "top_p": 0.8, "min_p": 0.2}
SAMPLERS |= {"temp": 0.5, "penalty_present": 0.1, "penalty_freq": 0.05}
USUAL_ORDER = "penalties;top_k;top_p;min_p;temperature"


@pytest.mark.parametrize("sequence", [None, "temperature;min_p;top_p;top_k;penalties"])
def test_the_processors_are_llama_cpps_samplers(sequence, tmp_path):
    model = offload.load(sampling(tmp_path, sequence=sequence, **SAMPLERS))
    recorded = {"return_dict_in_generate": True, "output_scores": True}
    for seed in range(5):
        logits = torch.randn(320, generator=torch.Generator().manual_seed(seed))
        history = logits.topk(40).indices.flip(0)
        history[-2] = history[-1]

        def give_logits(module, inputs, output, logits=logits):
            output.logits = logits.expand_as(output.logits).clone()

        with model.register_forward_hook(give_logits):
            out = model.generate(history[None], max_new_tokens=1, **recorded)
        expected = llama_cpps_chain(logits, history, sequence or USUAL_ORDER)
        torch.testing.assert_close(out.scores[0][0], expected)


def test_generate_samples_as_llama_cpp_does(tmp_path):
    model, prompt = offload.load(sampling(tmp_path, **SAMPLERS)), token_ids(1, 40)
    recorded = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    out = model.generate(prompt, max_new_tokens=1, **recorded)
    expected = llama_cpps_chain(out.logits[0][0], prompt[0], USUAL_ORDER)
    torch.testing.assert_close(out.scores[0][0], expected)
