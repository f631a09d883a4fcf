import gc
import json
import subprocess
import sys

import pytest
import torch
import transformers
from support.commands import invoke, python
from support.tiny import write_tiny, write_tokenizer

from offload.machine.system import trim_heap

EXACT = ("--dtype", "float32", "--max-tokens", 8)


@pytest.fixture(scope="module")
def answer(llama, reference):
    """What transformers generates for a text, as token ids."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)

    def generate(text):
        ids = torch.tensor([tokenizer.encode(text)])
        return reference.generate(ids, max_new_tokens=8)[0, ids.shape[1] :].tolist()

    return generate


def run_json(*arguments, **options):
    outcome = invoke(*arguments, "--json", **options)
    assert outcome.status == 0, outcome.err
    return [json.loads(line) for line in outcome.out.split("\n")[:-1]]


def test_text_goes_to_stdout_and_the_rest_to_stderr(llama, answer):
    [result] = run_json("run", llama, "Hello", *EXACT)
    assert result["token_ids"] == answer("[user]Hello[assistant]")
    outcome = invoke("run", llama, "Hello", *EXACT)
    assert outcome.out == result["text"] + "\n"
    assert "Predicted" in outcome.err
    assert "Answer: 8 tokens" in outcome.err


@pytest.mark.parametrize(
    ("switch", "said"), [("--fuse", "Fused: LlamaForCausalLM."), ("--no-fuse", "fuse is off")]
)
def test_verbose_says_what_was_fused(llama, answer, switch, said):
    assert said in invoke("run", llama, "Hello", switch, "--verbose", *EXACT).err
    [result] = run_json("run", llama, "Hello", switch, *EXACT)
    assert result["token_ids"] == answer("[user]Hello[assistant]")


def test_raw_and_system_prompts(llama, answer):
    assert run_json("run", llama, "Hello", "--raw", *EXACT)[0]["token_ids"] == answer("Hello")
    [result] = run_json("run", llama, "Hello", "--system", "Be brief", *EXACT)
    assert result["token_ids"] == answer("[system]Be brief[user]Hello[assistant]")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_standard_input_as_editors_save_it(llama, answer, encoding):
    [result] = run_json("run", llama, *EXACT, stdin="a°\r\nb\r\n".encode(encoding))
    assert result["token_ids"] == answer("[user]a°\nb[assistant]")
    assert result["prompt_tokens"] == 21


def test_a_chat_keeps_its_cache(llama, answer):
    lines = b"One\n\nTwo\n/reset\nOne\n"
    first, second, again = run_json("run", llama, "--chat", *EXACT, stdin=lines)
    history = f"[user]One[assistant]{first['text']}[user]Two[assistant]"
    assert second["token_ids"] == answer(history)
    assert second["cached_tokens"] >= first["prompt_tokens"]
    assert (again["token_ids"], again["cached_tokens"]) == (first["token_ids"], 0)


def test_a_full_context_ends_an_answer_and_drops_old_turns(llama, answer):
    first, second = run_json("run", llama, "--chat", "-c", 24, *EXACT, stdin=b"One\nTwo\n")
    assert (len(first["token_ids"]), first["finish_reason"]) == (4, "context")
    assert second["token_ids"] == answer("[user]Two[assistant]")[:4]


def test_a_seed_repeats_a_sample(llama):
    def sample(seed):
        return run_json("run", llama, "Hi", "--temperature", 2, "--seed", seed, *EXACT)[0][
            "token_ids"
        ]

    assert sample(1) == sample(1) != sample(2)


def test_an_encoder_decoder(tmp_path):
    model_class = write_tiny(tmp_path, "bart", "Seq2SeqLM")
    write_tokenizer(tmp_path)
    ids = torch.tensor([[ord(character) + 4 for character in "Hello"]])
    expected = model_class.from_pretrained(tmp_path, dtype="float32").generate(
        ids, max_new_tokens=8
    )
    assert (
        run_json("run", tmp_path, "Hello", "--raw", *EXACT)[0]["token_ids"]
        == expected[0, 1:].tolist()
    )


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["Hi", "--ram", "2 gigs"], b"", "not a size"),
        (["Hi", "--ram", "50MB"], b"", "needs at least"),
        (["x" * 2000], b"", "the context holds 1024"),
        pytest.param([], b"x" * 5_000_000, "has over 4000 tokens", id="megabytes"),
        (["Hi", "--system", "\udcff"], b"", "not UTF-8"),
        ([], b" \n", "empty"),
        ([], "é".encode("latin-1"), "not UTF-8"),
    ],
)
def test_an_error_is_one_line(llama, arguments, stdin, cause):
    outcome = invoke("run", llama, *arguments, stdin=stdin)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert cause in outcome.err
    assert "Traceback" in invoke("run", llama, *arguments, "--verbose", stdin=stdin).err


def test_a_model_without_a_tokenizer(tmp_path):
    write_tiny(tmp_path)
    assert "tokenizer" in invoke("run", tmp_path, "Hi").err


def test_a_closed_pipe_ends_the_run_quietly(llama):
    command = [sys.executable, "-m", "offload", "run", llama, "Hi"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"rror" not in process.stderr.read()
    assert process.returncode == 0


@pytest.mark.parametrize("verb", [[], ["run"], ["bench"]])
def test_help_does_not_import_torch(verb):
    outcome = python("-X", "importtime", "-m", "offload", *verb, "--help")
    assert "Usage" in outcome.out
    assert "torch" not in outcome.err


def test_plan_accounts_for_every_weight_and_more_memory_is_faster(tmp_path):
    write_tiny(tmp_path, intermediate_size=20_000, num_hidden_layers=12)
    gc.collect()  # The plans count this process, which must not shrink between them.
    trim_heap()
    least = run_json("plan", tmp_path)[0]["least_budget_bytes"]
    plans = [run_json("plan", tmp_path, "--ram", least + extra)[0] for extra in (2 * 10**7, 10**9)]
    for plan in plans:
        placed = plan["resident_bytes"] + plan["streamed_bytes"] + plan["on_demand_bytes"]
        assert placed == plan["weight_bytes"]
    assert plans[0]["streamed_bytes"] > plans[1]["streamed_bytes"] == 0
    assert plans[0]["tokens_per_second"] <= plans[1]["tokens_per_second"]


def test_probe(tmp_path):
    [result] = run_json("probe", tmp_path)
    assert result["kernels"] in result["available_kernels"]
    assert result["drive_bytes_per_second"] > 0
    assert not list(tmp_path.iterdir())
