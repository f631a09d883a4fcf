"""`--adapter NAME=PATH`, for the server and for files of prompts. PEFT is the reference."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import peft
import pytest
import transformers
from safetensors.torch import load_file, save_file
from support.commands import invoke
from support.decoding import write_decoder
from support.loras import start_with_loras, write_lora
from support.servers import serving
from support.tiny import write_tokenizer
from support.training import plain

import offload
from offload.base.errors import BudgetError, UsageError
from offload.cli.adapters import parse_adapters
from offload.engine.runtime import runtime_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

OWN_TEMPLATE = "{% for m in messages %}{{ m.content }}?{% endfor %}"
TEXT, TOKENS = "a long question, asked twice " * 3, 8


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    """Two adapters' flags, and what each of the three models answers to TEXT in a chat. The second
    has a template and a generation config of its own."""
    folder, tokenizer = tmp_path_factory.mktemp("tuned"), offload.load_tokenizer(llama)
    models = {name: write_lora(llama, folder / name, seed) for seed, name in enumerate("ab")}
    (folder / "b" / "chat_template.jinja").write_text(OWN_TEMPLATE)
    (folder / "b" / "generation_config.json").write_text('{"no_repeat_ngram_size": 1}')
    usual = f"[user]{TEXT}[assistant]"

    def answer(model, prompt, **settings):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        new = model.generate(input_ids=ids, max_new_tokens=TOKENS, **settings)[0, ids.shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True)

    answers = {str(llama): answer(plain(llama), usual), "a": answer(models["a"], usual)}
    answers["b"] = answer(models["b"], f"{TEXT}?", no_repeat_ngram_size=1)
    assert len({*answers.values(), answer(models["b"], f"{TEXT}?")}) == 4
    return [e for name in "ab" for e in ("--adapter", f"{name}={folder / name}")], answers


def run_rows(model, folder, rows, *flags):
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, rows)))
    files = "--prompts", source, "--output", output
    outcome = invoke("run", model, *files, "--dtype", "float32", "-n", TOKENS, "--json", *flags)
    lines = output.read_bytes().splitlines() if output.exists() else []
    return outcome, [*map(json.loads, lines)]


def test_a_requests_model_chooses_its_adapter(llama, tuned):
    flags, expected = tuned
    with serving(llama, *flags, "--dtype", "float32") as server:
        client = server.client

        def ask(name):
            messages = [{"role": "user", "content": TEXT}]
            return client.chat.completions.create(model=name, messages=messages, max_tokens=TOKENS)

        assert [each.id for each in client.models.list()] == [*expected]
        assert client.models.retrieve("b").parent == str(llama)
        # The base and "a" get the same tokens, and each computes them once for itself.
        for name in expected:
            assert not ask(name).usage.prompt_tokens_details.cached_tokens
        with ThreadPoolExecutor(6) as pool:
            for name, reply in zip([*expected] * 2, pool.map(ask, [*expected] * 2), strict=True):
                assert (reply.model, reply.choices[0].message.content) == (name, expected[name])
                assert reply.usage.prompt_tokens_details.cached_tokens
        with pytest.raises(openai.NotFoundError, match=f"one of {llama}, a, b"):
            ask("c")


def test_a_rows_model_chooses_its_adapter(llama, tuned, tmp_path):
    flags, expected = tuned
    rows = [{"prompt": TEXT, "model": name} for name in (*expected, None, "c")]
    outcome, found = run_rows(llama, tmp_path, rows, *flags)
    assert [each["text"] for each in found[:4]] == [*expected.values(), expected[str(llama)]]
    assert found[4]["error"]["code"] == "model_not_found"
    assert json.loads(outcome.out)["largest_batch"] > 2
    swapped = flags[0], "b" + flags[1][1:], flags[2], "a" + flags[3][1:]
    assert "adapter" in run_rows(llama, tmp_path, [*rows, rows[0]], *swapped)[0].err


def test_an_adapter_without_a_name_is_fused_and_answers_every_row(llama, tuned, tmp_path):
    flags, expected = tuned
    outcome, found = run_rows(
        llama, tmp_path, [{"prompt": TEXT, "model": "gpt"}], "--adapter", flags[3][2:]
    )
    assert found[0]["text"] == expected["b"]
    assert json.loads(outcome.out)["stats"]["fusion"]["fused"] == ["LlamaForCausalLM"]


@pytest.mark.slow
def test_what_finetune_writes_for_a_hybrid_mixture(tmp_path):
    base, adapter, data = tmp_path / "base", tmp_path / "tuned", tmp_path / "data.jsonl"
    kinds = ["linear_attention", "full_attention"] * 2
    write_decoder(base, "qwen3_next", num_hidden_layers=4, layer_types=kinds)
    write_tokenizer(base)
    data.write_text(json.dumps({"text": TEXT}))
    training = "--method", "lora", "--steps", 3, "--lr", 0.02, "--dtype", "float32"
    outcome = invoke("finetune", base, "--data", data, "-o", adapter, *training)
    assert outcome.status == 0, outcome.err
    rows = [{"prompt": TEXT, "model": name} for name in ("tuned", None)]
    _, found = run_rows(base, tmp_path, rows, "--raw", "--adapter", f"tuned={adapter}")
    tokenizer = offload.load_tokenizer(base)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    model = peft.PeftModel.from_pretrained(plain(base), adapter)
    new = model.generate(input_ids=ids, max_new_tokens=TOKENS)[0, ids.shape[1] :]
    assert found[0]["text"] == tokenizer.decode(new, skip_special_tokens=True) != found[1]["text"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "it sets use_dora"),
        ({"modules_to_save": ["norm"]}, "it sets modules_to_save"),
        ({"init_lora_weights": "olora"}, "olora, which changes the base"),
        ({"target_modules": ["embed_tokens"]}, "model.embed_tokens, of the class Embedding"),
        ({"target_modules": [], "target_parameters": ["o_proj.weight"]}, "the bare parameter"),
    ],
    ids=range(5),
)
def test_what_cannot_share_a_model_is_refused_by_name(settings, words, llama, tmp_path):
    write_lora(llama, tmp_path / "odd", 0, lambda path: "q_proj" in path, **settings)
    outcome, _ = run_rows(llama, tmp_path, [{"prompt": "a"}], "--adapter", f"x={tmp_path}/odd")
    assert outcome.status
    assert words in outcome.err
    assert "odd cannot share a model" in outcome.err


def test_without_a_name_such_an_adapter_runs_through_peft(llama, tmp_path):
    model = write_lora(llama, tmp_path / "dora", 0, lambda path: "proj" in path, use_dora=True)
    _, found = run_rows(llama, tmp_path, [{"prompt": "a"}], "--raw", "--adapter", tmp_path / "dora")
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    ids = tokenizer("a", return_tensors="pt").input_ids
    new = model.generate(input_ids=ids, max_new_tokens=TOKENS)[0, ids.shape[1] :]
    assert found[0]["text"] == tokenizer.decode(new, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("ending", "change", "words"),
    [
        ("lm_head.base_layer.weight", lambda each: each + 1, "replaces lm_head.weight"),
        ("q_proj.lora_B.weight", lambda each: each / 0, "not finite"),
        ("q_proj.lora_B.weight", lambda each: each[1:].clone(), "does not fit this model"),
        ("q_proj.lora_A.weight", None, "does not fit this model"),
    ],
    ids=range(4),
)
def test_tensors_that_do_not_fit(ending, change, words, llama, tuned, tmp_path):
    folder = shutil.copytree(tuned[0][1][2:], tmp_path / "changed")
    tensors = load_file(folder / "adapter_model.safetensors")
    key = next(each for each in tensors if each.endswith(ending))
    tensors = {k: change(v) if k == key else v for k, v in tensors.items() if change or k != key}
    save_file(tensors, folder / "adapter_model.safetensors")
    assert words in run_rows(llama, tmp_path, [{"prompt": "a"}], "--adapter", f"x={folder}")[0].err


def test_a_named_adapter_does_not_change_the_base_unasked(llama, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(offload.load(llama, quantize="q8_0"), config).save_pretrained(
        tmp_path / "q"
    )
    rows, flags = [{"prompt": "a", "model": "q"}], ("--adapter", f"q={tmp_path}/q")
    assert "Add --quantize q8_0" in run_rows(llama, tmp_path, rows, *flags)[0].err
    assert run_rows(llama, tmp_path, rows, *flags, "--quantize", "q8_0")[0].status == 0


def test_the_weights_of_adapters_count_in_the_budget(llama, tmp_path):
    write_lora(llama, tmp_path, 0, lambda path: "proj" in path, r=4096)
    nbytes = sum(each.nbytes for each in load_file(tmp_path / "adapter_model.safetensors").values())

    def room(names):
        model, _ = start_with_loras(
            llama, dict.fromkeys(names, tmp_path), ram=2 * nbytes + 50 * 10**6
        )
        return runtime_of(model).parts.governor.room_for(object())

    assert room("a") - room("ab") == nbytes
    with pytest.raises(BudgetError, match="Holding the adapters"):
        room("abc")


def test_names_and_paths(llama, tmp_path):
    (odd := tmp_path / "lr=1").mkdir()
    assert parse_adapters([str(odd)]) == str(odd)
    assert parse_adapters([f"a={odd}", "org/b=org/b"]) == {"a": str(odd), "org/b": "org/b"}
    for given in (["a", "b=c"], ["a=b", "a=c"], ["=b"], ["a="]):
        with pytest.raises(UsageError):
            parse_adapters(given)
    assert "only in serve" in invoke("run", llama, "Hi", "--adapter", "a=b").err
    assert "--alias" in invoke("serve", llama, "--alias", "a", "--adapter", "a=b").err
    with pytest.raises(UsageError, match="takes several"):
        offload.load(llama, adapter={"a": "b"})
