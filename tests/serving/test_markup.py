"""What a model's own chat template writes for a turn must be read back as that turn. The templates
are the published ones, as TRL carries them."""

import json
import random
from importlib.resources import files

import pytest
import transformers

from offload.decoding.prompts import render
from offload.decoding.replies.calls import ToolCall
from offload.decoding.replies.markup import Harmony, Tags, Text, markup_for

PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "code": {"type": "string"},
        "lines": {"type": "array", "items": {"type": "integer"}},
        "force": {"type": "boolean"},
    },
}
ARGUMENTS = {"path": "007", "code": 'if a < b:\n    print("é>")', "lines": [1, 2], "force": True}
TOOLS = [
    {"type": "function", "function": {"name": "edit", "description": "", "parameters": PARAMETERS}}
]
CALL = {"type": "function", "function": {"name": "edit", "arguments": json.dumps(ARGUMENTS)}}
ASKED = [{"role": "user", "content": "Mend it."}]
ENDS = (
    "<|im_end|>",
    "<\N{FULLWIDTH VERTICAL LINE}end",
    "<|call|>",
    "<|return|>",
    "<|user|>",
    "<|observation|>",
)
REASONING = (
    *("qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_6", "gptoss", "glm4moe", "glm4_7"),
    *("glm5", "deepseekv4_1_flash"),
)
PLAIN = (
    "qwen2_5",
    "qwen3_coder",
    "deepseekv3_v2",
    "deepseekv3_v4",
    "deepseekv3_v5",
    "deepseekv3_v6",
)


def read(new_markup, text, is_whole=True):
    """Whole, letter by letter and in random pieces, which must all agree."""
    rng, results = random.Random(0), []
    for most in (len(text), 1, 5, 20):
        markup, whole, rest = new_markup(), Text(), text
        while rest:
            size = rng.randint(1, most) if most < len(text) else most
            whole.add(markup.feed(rest[:size]))
            rest = rest[size:]
        whole.add(markup.finish(is_whole))
        results.append(whole)
    assert all(each == results[0] for each in results)
    return results[0]


def written(llama, name, turn):
    """A maker of the reader, and the turn's text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = (files("trl") / f"chat_templates/{name}.jinja").read_text()
    switches = {"enable_thinking": True, "thinking": True} if name in REASONING else {}
    prompt = render(tokenizer, ASKED, TOOLS, switches)
    apply = tokenizer.apply_chat_template

    def without_opening(conversation, tools=None, **options):
        return apply(conversation, tools, **options | {"add_generation_prompt": False})

    tokenizer.apply_chat_template = without_opening
    whole = render(tokenizer, [*ASKED, {"role": "assistant", **turn}], TOOLS, switches)
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt)
    for end in (*ENDS, tokenizer.eos_token):
        text = text.partition(end)[0]
    return lambda: markup_for(tokenizer, prompt, {"edit": PARAMETERS}), text


@pytest.mark.parametrize("name", REASONING)
def test_reasoning_and_the_answer(llama, name):
    turn = {"content": "It is\n\ndone: a <b.", "reasoning_content": "Hm.\n\nYes."}
    turn["thinking"] = turn["reasoning_content"]
    text = read(*written(llama, name, turn))
    assert (text.reasoning, text.content.rstrip(), text.calls) == (
        "Hm.\n\nYes.",
        turn["content"],
        [],
    )


@pytest.mark.parametrize("name", [*REASONING, *PLAIN])
def test_tool_calls(llama, name):
    count, thought = 1 if name == "gptoss" else 2, "I will." * (name in REASONING)
    turn = {"content": "", "reasoning_content": thought, "tool_calls": [CALL] * count}
    text = read(*written(llama, name, turn))
    assert (text.reasoning, text.content) == (thought, "")
    assert [(e.name, json.loads(e.arguments)) for e in text.calls] == [("edit", ARGUMENTS)] * count


@pytest.mark.parametrize(
    "text",
    [
        "Use the <think> tag.  \n",
        "  <thi",
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call> so',
        "<tool_call>not a call at all</tool_call>",
        '<tool_call>{"name": "f", "argum',
        "<tool_call>" + '{"a":' * 3000,
    ],
    ids=range(6),
)
def test_what_is_no_markup_stays_text(text):
    assert read(lambda: Tags("", {}), text) == Text(content=text)


def test_calls_are_text_where_no_tool_is_offered():
    text = '<tool_call>{"name": "f"}</tool_call>'
    assert read(lambda: Tags("", None), text) == Text(content=text)
    assert read(lambda: Tags("", {}), text) == Text(calls=[ToolCall("f", "{}")])


def test_a_call_that_the_limit_cut_short_is_not_made():
    text = "<tool_call>remove_fi"
    assert read(lambda: Tags("", {}), text, is_whole=False) == Text(content=text)


def test_reasoning_that_never_ends():
    assert read(lambda: Tags("<think>\n", None), "So </thi", False) == Text(reasoning="So </thi")


def test_harmony_as_the_model_writes_it():
    text = (
        "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant<|channel|>commentary"
        "<|message|>One moment.<|end|><|start|>assistant<|channel|>commentary to=functions.f "
        '<|constrain|>json<|message|>{"a": 1}'
    )
    expected = Text("Look.", "One moment.", [ToolCall("f", '{"a": 1}')])
    assert read(lambda: Harmony({}), text) == expected
