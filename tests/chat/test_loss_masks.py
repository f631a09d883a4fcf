"""Which tokens of a training row are scored. Brackets mark them in the expected texts."""

import pytest
import transformers
from support import templates
from support.templates import BOS, EOS
from tokenizers.processors import TemplateProcessing

from offload.base.errors import UsageError
from offload.chat.template import ChatTemplate
from offload.training.data.corpus import marked
from offload.training.data.examples import Encoder
from offload.training.data.samples import Chat, Document, Pair

TEMPLATES = templates.trl_templates()
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
WRITTEN_CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def chat(*turns, **variables):
    """A string is the user's turn, and a dictionary the assistant's unless it has a role."""
    messages = [
        {"role": "user", "content": each}
        if isinstance(each, str)
        else {"role": "assistant", "content": ""} | each
        for each in turns
    ]
    return Chat("row 3", messages, [e["role"] == "assistant" for e in messages], None, variables)


def shown(source, sample, tokenizer=None):
    tokenizer = tokenizer or templates.make_tokenizer(source)
    encoder = Encoder(ChatTemplate(tokenizer, templates.end_tokens(tokenizer)), 10**4)
    return [marked(tokenizer, each) for each in encoder.encode(sample)]


def test_an_earlier_call_is_scored_in_the_same_sequence():
    sample = chat("Q", {"tool_calls": [CALL]}, {"role": "tool", "content": "R"}, {"content": "A"})
    assert shown(TEMPLATES["qwen3"], sample) == [
        f"{ASKED}⟦{WRITTEN_CALL}<|im_end|>⟧\n<|im_start|>user\n<tool_response>\nR\n</tool_response>"
        "<|im_end|>\n<|im_start|>assistant\n⟦<think>\n\n</think>\n\nA<|im_end|>⟧\n"
    ]


@pytest.mark.parametrize(
    "first",
    [{"content": "A", "reasoning_content": "T"}, {"content": "<think>T</think>A"}],
    ids=["in its field", "written out"],
)
def test_reasoning_that_a_later_turn_would_drop_gets_a_sequence_of_its_own(first):
    assert shown(TEMPLATES["qwen3"], chat("Q", first, "Q", {"content": "B"})) == [
        f"{ASKED}⟦<think>\nT\n</think>\n\nA<|im_end|>⟧",
        f"{ASKED}A<|im_end|>\n{ASKED}⟦<think>\n\n</think>\n\nB<|im_end|>⟧\n",
    ]


def test_glm_ends_a_turn_with_the_next_roles_token():
    turns = ("Q", {"tool_calls": [CALL]}, {"role": "tool", "content": "R"}, {"content": "A"})
    text = "".join(shown(TEMPLATES["glm4moe"], chat(*turns)))
    assert "</tool_call><|observation|>⟧" in text
    assert text.endswith("A<|user|>⟧")


def test_a_template_that_strips_reasoning_is_given_it_back():
    sample = chat("Q", {"content": "A", "reasoning_content": "T"})
    (text,) = shown(TEMPLATES["deepseek_r1_distill"], sample)
    assert "<think>\n⟦T\n</think>\n\nA<" in text


def test_a_template_without_calls_learns_the_generic_format():
    assert shown(CHATML, chat("Q", {"tool_calls": [CALL]})) == [
        f"{ASKED}⟦{WRITTEN_CALL}<|im_end|>⟧\n"
    ]


def test_calls_that_a_data_set_wrote_out_keep_their_tokens():
    tokenizer = templates.make_tokenizer(TEMPLATES["qwen2_5"])
    encoder = Encoder(ChatTemplate(tokenizer, []), 10**4)
    ((ids, _),) = encoder.encode(chat("Q", {"content": WRITTEN_CALL}))
    assert tokenizer.convert_tokens_to_ids("<tool_call>") in ids
    assert encoder.end_tokens == {tokenizer.convert_tokens_to_ids("<|im_end|>")}


def test_a_template_without_an_end_token_learns_the_end_of_text():
    source = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
    assert shown(source, chat("Q", {"content": "A"})) == [f"[user]Q[assistant]⟦A{EOS}⟧"]


@pytest.mark.parametrize(
    ("name", "turn", "variables", "message"),
    [
        ("llama3_1", {"content": "A", "reasoning_content": "T"}, {}, "drop the assistant's reason"),
        ("llama3_1", {"tool_calls": [CALL, CALL]}, {}, "a turn of its own"),
        ("llama3_1", {"content": "A", "tool_calls": [CALL]}, {}, "the text beside a call"),
        ("qwen3", {"reasoning_content": "T"}, {"enable_thinking": False}, "thinking turned off"),
    ],
)
def test_what_a_template_would_drop_is_refused(name, turn, variables, message):
    with pytest.raises(UsageError, match=f"^row 3: .*{message}.*--chat-template"):
        shown(TEMPLATES[name], chat("Q", turn, **variables))


def test_text_that_has_been_through_the_template_does_not_go_through_again():
    tokenizer = templates.make_tokenizer(CHATML)
    start = [(BOS, tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{BOS} $A", None, start)
    for sample, expected in (
        (Pair("", ASKED, "A<|im_end|>"), f"{ASKED}⟦A<|im_end|>⟧"),
        (Pair("", ASKED.strip(), "A"), f"{ASKED}⟦A<|im_end|>⟧"),
        (Pair("", BOS + ASKED, "A"), f"{BOS}{ASKED}⟦A<|im_end|>⟧"),
        (Pair("", "Q", "A<|im_end|>"), f"{ASKED}⟦A<|im_end|>⟧\n"),
        (Document("", f"{BOS}{ASKED}A<|im_end|>\n"), f"⟦{BOS}{ASKED}A<|im_end|>\n⟧"),
        (Document("", f"{ASKED}A<|im_end|>"), f"⟦{ASKED}A<|im_end|>⟧"),
        (Document("", f"\n{BOS}Plain."), f"⟦{BOS}Plain.{EOS}⟧"),
        (Document("", "Plain."), f"⟦{BOS}Plain.{EOS}⟧"),
    ):
        assert shown(CHATML, sample, tokenizer) == [expected]
    with pytest.raises(UsageError, match="already been through"):
        shown(CHATML, chat(ASKED, {"content": "A"}), tokenizer)


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "llama3_1", "glm4moe", "deepseek_r1_distill", "gptoss"]
)
@pytest.mark.parametrize("earlier", [(), ("P", {"content": "B"})])
def test_a_rendered_prompt_gets_the_header_and_the_start_that_it_lacks(name, earlier):
    tokenizer = templates.make_tokenizer(TEMPLATES[name])
    sample = chat(*earlier, "Q", {"content": "A"})
    sample.is_scored[:-1] = [False] * (len(earlier) + 1)
    (wanted,) = shown(None, sample, tokenizer)
    prompt = tokenizer.apply_chat_template(sample.messages[:-1], tokenize=False)
    for given in (prompt, f"\n{prompt}", prompt.removeprefix(tokenizer.bos_token)):
        assert shown(None, Pair("", given, "A"), tokenizer) == [wanted]


@pytest.mark.parametrize(
    "prompt", ["<|im_start|>user\nQ", "<|im_start|>system\nS<|im_end|>\n", f"{ASKED}B<|im_end|>\n"]
)
def test_a_rendered_prompt_that_no_answer_can_follow_is_refused(prompt):
    with pytest.raises(UsageError, match="add_generation_prompt"):
        shown(CHATML, Pair("", prompt, "A"))


def test_results_that_have_their_tags_get_no_second_pair():
    def with_results(*results):
        turns = [{"role": "tool", "content": each} for each in results]
        sample = chat("Q", {"tool_calls": [CALL, CALL]}, *turns, {"content": "A"})
        return shown(TEMPLATES["qwen2_5"], sample)

    tagged = [f"<tool_response>\n{each}\n</tool_response>\n" for each in "RS"]
    assert with_results(*tagged) == with_results("".join(tagged)) == with_results("R", "S")


def test_a_turn_is_learned_after_one_whose_prompt_is_too_long():
    tokenizer = templates.make_tokenizer(TEMPLATES["qwen3"])
    calling = {"reasoning_content": "T " * 2000, "tool_calls": [CALL]}
    turns = ("Q", calling, {"role": "tool", "content": "R"}, {"content": "A"}, "Q")
    examples = Encoder(ChatTemplate(tokenizer, []), 400).encode(chat(*turns, {"content": "Last"}))
    assert any("Last<|im_end|>⟧" in marked(tokenizer, each) for each in examples)


def test_no_token_reaches_from_the_prompt_into_the_reply(from_hub):
    name = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = CHATML.replace("}}\n", "}}: ").replace("assistant\n", "assistant: ")
    template = ChatTemplate(tokenizer, [tokenizer.eos_token_id])
    sample = chat("Q", {"content": "Yes"}, "Q", {"content": "No"})
    ((ids, is_scored),) = Encoder(template, 100).encode(sample)
    assert ids[: is_scored.index(True)] == template.chat_prompt(sample.messages[:1]).ids
    scored = [token for token, flag in zip(ids, is_scored, strict=True) if flag]
    assert tokenizer.decode(scored) == "Yes<|im_end|>No<|im_end|>"


def test_a_template_may_list_its_tools_before_the_last_question():
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}{% if loop.last and tools %}"
        "[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}[INST]{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    service, messages = templates.make_service(source), templates.TRAINING_CHATS["calls"]
    templates.check_training(service, messages, templates.training_examples(service, messages))
