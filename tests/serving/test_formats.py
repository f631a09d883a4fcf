"""JSON answers and forced calls, from a real tokenizer and a model that would say anything."""

import json
from importlib.resources import files

import pytest
import torch
import transformers
from support.batches import finish, start
from support.commands import invoke
from support.tiny import write_tiny

from offload.chat.detokenizing import token_bytes
from offload.chat.template import ChatTemplate
from offload.decoding.replies.choosing import Sampler
from offload.serving.apis.completions import Completion
from offload.serving.errors import RequestError
from offload.serving.json_writing import json_pieces
from offload.serving.protocol import ChatBody
from offload.serving.service import Defaults, Service

SCHEMA = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "count": {"enum": [1, 22]}},
    "required": ["unit", "count"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["km", "<think>"]}},
}
FORMAT = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
}
TOOLS = [{"type": "function", "function": {"name": each, "parameters": SCHEMA}} for each in "fg"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
HARMONY = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>"]


def template(name):
    return (files("trl") / f"chat_templates/{name}.jinja").read_text()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, from_hub):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    )
    tokenizer.add_tokens(TAGS)
    tokenizer.add_tokens(HARMONY, special_tokens=True)
    tokenizer.chat_template = template("qwen3")
    tokenizer.save_pretrained(own := tmp_path_factory.mktemp("formats"))
    write_tiny(own, vocab_size=len(tokenizer), max_position_embeddings=2048)
    return own


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def loaded(folder, tokenizer):
    model, batcher = start(folder, chunk=512, gpu=0)
    return model, batcher


@pytest.fixture
def ask(loaded, tokenizer, monkeypatch):
    def run(wish="", name="qwen3", **fields):
        """The model is made to want the text of the `wish`."""
        (model, batcher), choose = loaded, Sampler.choose
        wanted = iter([*tokenizer.encode(wish), tokenizer.eos_token_id] if wish else [])

        def wishing(chooser, ids, logits, allowed):
            if (token := next(wanted, None)) is not None:
                logits = logits.index_fill(0, torch.tensor(token), 1000)
            return choose(chooser, ids, logits, allowed)

        with monkeypatch.context() as patch:
            patch.setattr(Sampler, "choose", wishing)
            patch.setattr(tokenizer, "chat_template", template(name))
            service = Service(
                model, ChatTemplate(tokenizer, [tokenizer.eos_token_id], 2048), Defaults()
            )
            body = ChatBody.of(
                {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 200} | fields
            )
            job = service.prepare(body, lambda *update: reply.take(*update))
            reply = Completion(body, job, "", tokenizer)
            finish(batcher, *job.requests)
        (choice,) = json.loads("".join(json_pieces(reply.whole())))["choices"]
        return choice["message"] | choice | {"prompt": tokenizer.decode(job.prompts[0].ids)}

    return run


def is_valid(text):
    value = json.loads(text)
    return value.keys() == {"unit", "count"} and value["count"] in (1, 22)


@pytest.mark.parametrize("seed", range(3))
def test_any_model_follows_a_schema(ask, seed):
    reply = ask(temperature=1, seed=seed, reasoning_effort="none", **FORMAT)
    assert (is_valid(reply["content"]), reply["finish_reason"]) == (True, "stop")


@pytest.mark.parametrize(
    ("name", "wish"),
    [
        ("qwen3", "<think>\nNo JSON here.\n</think>"),
        ("qwen3_5_think", "No JSON here.\n</think>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>No JSON here.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_reasoning_comes_freely_before_it(ask, name, wish):
    reply = ask(wish, name, **FORMAT)
    assert (reply["reasoning_content"], is_valid(reply["content"])) == ("No JSON here.", True)


def test_a_forced_call(ask):
    reply = ask(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "g"}})
    ((call,), reason) = reply["tool_calls"], reply["finish_reason"]
    assert (call["function"]["name"], reply["content"], reason) == ("g", None, "tool_calls")
    assert is_valid(call["function"]["arguments"])


def test_calls_that_the_model_makes(ask):
    call = '<tool_call>\n{"name": "f", "arguments": {"count": 1}}\n</tool_call>'
    reply = ask(f"So.\n{call}\n{call}", tools=TOOLS)
    assert (reply["content"], len(reply["tool_calls"])) == ("So.", 2)
    assert len(ask(call * 2, tools=TOOLS, parallel_tool_calls=False)["tool_calls"]) == 1
    assert len(ask(call, tools=TOOLS, **FORMAT)["tool_calls"]) == 1
    assert '"g"' not in ask("Hi", tools=TOOLS, tool_choice="none")["prompt"]


def test_reasoning_effort_and_template_arguments_reach_the_template(ask):
    assert "Reasoning: high" in ask("Hi", "gptoss", reasoning_effort="high")["prompt"]
    for fields in (
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ):
        assert ask("Hi", **fields)["prompt"].endswith("</think>\n\n")


def test_what_a_template_would_drop_is_added_or_refused(ask):
    assert '"name": "g"' in ask("Hi", "deepseekv3_v5", tools=TOOLS)["prompt"]
    assert "User: Go" in ask("Hi", "idefics3")["prompt"]
    assert '"name": "g"' in ask("Hi", "phi4_mini", tools=TOOLS)["prompt"]


@pytest.mark.parametrize(("name", "effort"), [("qwen3_thinking_2507", "none"), ("llama3", "high")])
def test_an_effort_that_the_template_lacks_is_ignored(ask, name, effort):
    assert ask("Hi", name, reasoning_effort=effort)["prompt"] == ask("Hi", name)["prompt"]


def test_a_forced_call_takes_the_schemas_of_real_tools(ask):
    properties = {
        "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
        "pattern": {"type": "string", "format": "glob", "pattern": r"^(?!\.)\b.+$"},
        "env": {"type": "object", "propertyNames": {"type": "string"}},
        "ratio": {"type": "number", "maximum": 1.7976931348623157e308},
        "code": {"type": "string", "pattern": "^x$"},
    }
    parameters = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": properties}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    wanted = {"tags": ["a"], "pattern": "b", "env": {}, "ratio": 1, "code": "y"}
    wish = json.dumps({"name": "f", "arguments": wanted})
    (call,) = ask(wish, tools=tools, tool_choice="required", reasoning_effort="none")["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == wanted | {"code": "x"}


def test_odd_calls_do_no_harm(ask):
    tools = [
        {
            "type": "function",
            "function": {"name": "f", "parameters": {"properties": {"a": {"anyOf": 1}}}},
        }
    ]
    reply = ask(
        '<tool_call><function=f><parameter=a>["\\ud83d"]</parameter></function>', tools=tools
    )
    assert json.loads(reply["tool_calls"][0]["function"]["arguments"].encode()) == {"a": ["\ud83d"]}


def test_a_schema_that_points_elsewhere_is_refused(ask):
    schema = {"name": "n", "schema": {"$ref": "other.json"}}
    with pytest.raises(RequestError, match="cannot be followed"):
        ask(response_format={"type": "json_schema", "json_schema": schema})


def test_tokens_bytes_make_up_the_text(tokenizer):
    text = " Naïve 🦜\n漢"
    assert (
        b"".join(token_bytes(tokenizer, each) for each in tokenizer.encode(text)) == text.encode()
    )


def test_run_shows_no_markup(folder, tokenizer, monkeypatch):
    def generate(model, input_ids, streamer, **_):
        streamer.put(input_ids)
        for token in tokenizer.encode("<think>\nHm.\n</think>\n\nYes.<|im_end|>"):
            streamer.put(torch.tensor([token]))
        streamer.end()
        return {}

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", generate)
    outcome = invoke("run", folder, "Hi")
    assert (outcome.out, "Hm." in outcome.err, "think>" in outcome.err) == ("Yes.\n", True, False)
