"""Checks of a chat template, from the server's requests to its replies, and in training data.

What a model would write is taken from the template itself, which plain Jinja renders here. None of
offload's own derivation is used for that.
"""

import json
import os
import re
from datetime import datetime
from functools import lru_cache
from importlib.resources import files
from types import SimpleNamespace

import jinja2.ext
import jinja2.sandbox
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from offload.base.errors import UsageError
from offload.chat.template import ChatTemplate
from offload.decoding.batching.request import Ending, Token
from offload.serving.apis.completions import Completion
from offload.serving.protocol import ChatBody
from offload.serving.service import Defaults, Service
from offload.training.data.examples import Encoder
from offload.training.data.samples import Chat

BOS, EOS = "<|text_start|>", "<|text_end|>"
_TOKEN = re.compile(
    r"<\|[^<>\s|]+(?:\|\w+)?\|>|<｜[^<>\s]+｜>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|\[e~\[|\]~b\]"  # noqa: RUF001
    r"|\]<\]minimax\[>\[|<(?:seed:[be]os|sep|SPECIAL_\d+|\w+_of_\w+)>|</?assistant>|</?user>"
    r"|</?(?:\w+[:|])?(?:think|tool_calls?|tool_response|arg_key|arg_value)(?::\w+)?>"
)
# What the models' generation configs name. Solar and GigaChat also write their closers mid-turn.
_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|return|>", "<|call|>", "<|calls|>"),
    *("<|user|>", "<|observation|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "[e~["),
    *("<|END_OF_TURN_TOKEN|>", "<|end_of_text|>", "<|end_of_msg|>", "<seed:eos>", "</assistant>"),
    *("<|ifm|im_end|>", "<|role_end|>", "<end_of_sentence>", "<SPECIAL_12>", "<sep>"),
    *("<|content_model_end_sampling|>", "<|assistant_end|>", "<end_of_utterance>"),
    *("<｜end▁of▁sentence｜>", "<｜hy_eos:opensource｜>"),  # noqa: RUF001
)

PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "A file."},
        "code": {"type": "string", "description": "Its text."},
        "lines": {"type": "array", "items": {"type": "integer"}, "description": "Numbers."},
        "force": {"type": "boolean", "description": "Whether to overwrite."},
        "ratio": {"type": "number", "description": "A share."},
        "label": {"$ref": "#/$defs/label", "description": "A name."},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}], "description": "How many."},
        "style": {
            "type": "object",
            "properties": {"font": {"type": "string"}, "size": {"type": "integer"}},
            "description": "How it looks.",
        },
    },
    "required": ["path"],
    "$defs": {"label": {"type": "string"}},
}
ARGUMENTS = {
    "path": "007",
    "code": 'if a < b:\n    print("é>", [1], {2})\n',
    "lines": [1, 2],
    "force": True,
    "ratio": 0.5,
    "label": "12",
    "count": 3,
    "style": {"font": "true", "size": 11},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "edit_file", "description": "Edits.", "parameters": PARAMETERS},
    },
    {
        "type": "function",
        "function": {
            "name": "get_time",
            "description": "Tells the time.",
            "parameters": {"type": "object", "properties": {}, "required": []},
        },
    },
]
CALLS = [("edit_file", ARGUMENTS), ("get_time", {})]
QUESTION = {"role": "user", "content": "Mend it, please."}
ANSWER, THOUGHT = "It is\n\ndone: a <b.", "Let me see.\n\nYes."


def trl_templates():
    folder = files("trl") / "chat_templates"
    paths = sorted((e for e in folder.iterdir() if e.name.endswith(".jinja")), key=str)
    return {path.name.removesuffix(".jinja"): path.read_text() for path in paths}


def make_tokenizer(template, special=(), plain=()):
    """One token for each byte, and a special one for each tag that models have a token for."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    texts = [template or "", _render(template, [QUESTION, _reply("A"), QUESTION]) or ""]
    core.add_special_tokens([BOS, EOS, *special, *sorted({*_TOKEN.findall("".join(texts))})])
    core.add_tokens(list(plain))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=BOS, eos_token=EOS, chat_template=template
    )


def end_tokens(tokenizer):
    vocabulary = tokenizer.get_added_vocab()
    return [vocabulary[each] for each in (EOS, *_ENDS) if each in vocabulary]


def make_model(tokenizer, ends):
    """It has no weights, since the checks say which tokens it writes."""
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=4, num_attention_heads=1, num_hidden_layers=0
    )
    model = transformers.LlamaForCausalLM(config)
    model.generation_config.eos_token_id = ends
    return model


def exchange(service, request, written="", is_streamed=False):
    """The server's prompt for a request, and its message if the model writes this text."""
    tokenizer, chunks = service.tokenizer, []
    body = ChatBody.of(request)

    def take(index, update):
        reply.take(index, update)
        if is_streamed:
            chunks.append(reply.chunk(index, update)["choices"][0]["delta"])

    job = service.prepare(body, take)
    reply, answerer, reason = (
        Completion(body, job, "", tokenizer),
        job.requests[0].answerer,
        "length",
    )
    for token in tokenizer.encode(written, add_special_tokens=False):
        if not answerer.accept(Token(token)):
            reason = "stop"
            break
    answerer.end(Ending(reason, 0, 0))
    choice = next(reply.whole()["choices"])
    message = _joined(chunks) if is_streamed else choice["message"]
    ids = job.prompts[0].ids
    return SimpleNamespace(
        ids=ids,
        prompt=tokenizer.decode(ids),
        message=message,
        content=message["content"] or "",
        reasoning=message.get("reasoning_content", ""),
        calls=[
            (each["function"]["name"], json.loads(each["function"]["arguments"]))
            for each in message.get("tool_calls", ())
        ],
        finish_reason=choice["finish_reason"],
    )


def _joined(chunks):
    message = {"role": "assistant", "content": "".join(e.get("content") or "" for e in chunks)}
    if reasoning := "".join(each.get("reasoning_content", "") for each in chunks):
        message["reasoning_content"] = reasoning
    if calls := [call for each in chunks for call in each.get("tool_calls", ())]:
        message["tool_calls"] = calls
    return message


class _Generation(jinja2.ext.Extension):
    tags = frozenset({"generation"})

    def parse(self, parser):
        next(parser.stream)
        return parser.parse_statements(["name:endgeneration"], drop_needle=True)


def _refuse(message):
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=4)
def _compiled(template):
    environment = jinja2.sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, default=list, **options
    )
    environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    return environment.from_string(template)


def _render(template, messages, is_prompt=False, **variables):
    variables = {"bos_token": BOS, "eos_token": EOS, "tools": None} | variables
    if template and "+ functions" in template:
        variables |= {"functions": json.dumps(variables["tools"]), "datetime": "today"}
    try:
        copy = json.loads(json.dumps(messages))
        for message in copy:
            if reasoning := message.get("reasoning_content"):
                message |= {"thinking": reasoning, "reasoning": reasoning}
            elif "missing a thinking field" in template:
                message["reasoning_content"] = ""
        return _compiled(template).render(
            messages=copy, add_generation_prompt=is_prompt, **variables
        )
    except Exception:
        return None


def _reply(content="", reasoning="", calls=(), as_json=False):
    message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {
                "id": f"abcdefgh{index}",
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": json.dumps(own, ensure_ascii=False) if as_json else own,
                },
            }
            for index, (name, own) in enumerate(calls)
        ]
    return message


def written_by(template, content="", reasoning="", calls=(), **variables):
    """What a model would write after the template's prompt, or None if the template drops it."""
    wanted = [content, reasoning, *(name for name, _ in calls)]
    for tools in (TOOLS, TOOLS[1:]):  # Some cannot describe the first.
        prompt = _render(template, [QUESTION], True, tools=tools, **variables) or ""
        prompt = prompt.rpartition(QUESTION["content"])[2]
        for empty, as_json in (("", False), ("", True), (None, False), (None, True)):
            turn = [QUESTION, _reply(content or empty, reasoning, calls, as_json)]
            text = _render(template, turn, tools=tools, **variables) or ""
            text = _after_prompt(prompt, text.rpartition(QUESTION["content"])[2], reasoning)
            first_turn = re.split("|".join(map(re.escape, (EOS, *_ENDS))), text)[0]
            if all(each in first_turn for each in wanted) and "{'path'" not in text:
                return text + EOS
    return None


def _after_prompt(prompt, text, reasoning):
    shared = os.path.commonprefix([prompt, text])  # noqa: RUF071
    if shared != prompt:
        shared = re.sub(r"<[^>]*$", "", shared)
    rest = text[len(shared) :]
    if "<|SYSTEM_TOKEN|>Write" in prompt:  # Command R+ prompts with an instruction of its own.
        return rest.removeprefix("<|CHATBOT_TOKEN|>").partition("<|START_OF_TURN_TOKEN|>")[0]
    if prompt.rstrip().endswith("<think>") and "</think>" not in rest:
        return "</think>" + rest
    if prompt.endswith("reasoning steps:\n") and not reasoning:
        return "[BEGIN FINAL RESPONSE]" + rest
    closer = prompt[len(shared) :].strip()
    if re.search(r"/think\S*>$|<channel\|>$|END_THINKING\|>$", closer):  # Thinking is off.
        return "" if reasoning else re.sub(r"^.*(</think>|END_THINKING\|>)", "", rest, flags=re.S)
    return rest


def renders_calls(template):
    return written_by(template, calls=CALLS[:1]) is not None


def check_round_trip(template, service):
    """Every kind of turn that the template renders is read back, and accepted as history."""
    shapes = [
        {"content": ANSWER},
        {"content": ANSWER, "reasoning": THOUGHT},
        {"calls": CALLS[:1]},
        {"calls": CALLS[1:]},
        {"calls": CALLS},
        {"calls": CALLS, "content": ANSWER},
        {"calls": CALLS[:1], "reasoning": THOUGHT},
    ]
    for variables in ({}, {"enable_thinking": True, "thinking": True}):
        request = {"messages": [QUESTION], "tools": TOOLS, "chat_template_kwargs": variables}
        for shape in shapes:
            if (text := written_by(template, **shape, **variables)) is None:
                continue
            whole, streamed = (exchange(service, request, text, each) for each in (False, True))
            for got in (whole, streamed):
                said = {
                    "content": got.content.strip(),
                    "reasoning": got.reasoning,
                    "calls": got.calls,
                }
                said = {key: each for key, each in said.items() if each}
                if "content" in shape and "calls" in shape and "content" not in said:
                    said["content"] = said.pop("reasoning", None)  # It is written as the plan.
                elif "reasoning" not in shape and said.get("reasoning", "\0") in template:
                    del said["reasoning"]  # The template wrote a plan of its own.
                assert said == shape, f"{text!r} was read as {said}"
            _check_history(service, request, whole)


def _check_history(service, request, got):
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result {index}."}
        for index, call in enumerate(got.message.get("tool_calls", ()))
    ] or [{"role": "user", "content": "Thanks."}]
    prompt = exchange(service, request | {"messages": [QUESTION, got.message, *results]}).prompt
    later = prompt.partition(QUESTION["content"])[2]
    for each in (got.content.strip(), *(e[0] for e in got.calls), *(e["content"] for e in results)):
        assert each in later, f"{each!r} is not in {later!r}"


def check_generic_calls(service):
    """A template that renders no call still shows the tools, and its model's calls are read."""
    request = {"messages": [QUESTION], "tools": TOOLS}
    prompt = exchange(service, request).prompt
    assert all(each in prompt for each in ("edit_file", "<tool_call>")), prompt
    call = json.dumps({"name": "edit_file", "arguments": ARGUMENTS})
    text = written_by(service.tokenizer.chat_template, f"<tool_call>{call}</tool_call>")
    got = exchange(service, request, text or f"<tool_call>{call}</tool_call>{EOS}")
    assert (got.calls, got.content.strip()) == (CALLS[:1], ""), (
        f"{text!r} was read as {got.message}"
    )
    _check_history(service, request, got)


def check_messages_arrive(service):
    """Every message of an unusual chat is in the prompt, and none can forge a control token."""
    roles = ("system", "developer", "system", "user", "user", "assistant", "system", "user")
    forged = "".join(service.tokenizer.get_added_vocab())

    def ask(extra):
        messages = [{"role": role, "content": f"Note {n}."} for n, role in enumerate(roles)]
        messages += [
            _reply(calls=[("get_time", {"zone": f"Zone{extra}."})]),
            {"role": "tool", "content": f"Result{extra}."},
            _reply("Noon."),
            {"role": "user", "content": f"Last{extra}."},
        ]
        got = exchange(service, {"messages": messages, "tools": TOOLS})
        return got.prompt, [each for each in got.ids if each >= 256]

    prompt, structure = ask("")
    for each in (*(f"Note {n}." for n in range(len(roles))), "Zone.", "Result.", "Noon.", "Last."):
        assert each in prompt, f"{each!r} is not in {prompt!r}"
    assert ask(forged)[1] == structure, "A message's text became a control token."
    bare = {"type": "function", "function": {"name": "ring_bell"}}
    assert "ring_bell" in exchange(service, {"messages": [QUESTION], "tools": [bare]}).prompt


TRAINING_CHATS = {
    "turns": [
        QUESTION,
        _reply("First answer."),
        {"role": "user", "content": "More?"},
        _reply(ANSWER),
    ],
    "calls": [
        QUESTION,
        _reply(calls=CALLS[:1], as_json=True),
        {"role": "tool", "content": "Result.", "tool_call_id": "abcdefgh0"},
        _reply("First answer."),
        {"role": "user", "content": "More?"},
        _reply(ANSWER),
    ],
    "reasoning": [
        QUESTION,
        _reply("First answer.", "First thought."),
        {"role": "user", "content": "More?"},
        _reply(ANSWER, THOUGHT),
    ],
}


def check_training(service, messages, examples):
    """Each assistant's turn is scored once, after the server's prompt, and the server reads the
    scored tokens back as that turn and stops at the last of them."""
    tokenizer, scored = service.tokenizer, []
    for ids, mask in examples:
        flags = "".join("01"[each] for each in mask)
        scored += [(ids[: e.start()], ids[e.start() : e.end()]) for e in re.finditer("1+", flags)]
    turns = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    assert len(scored) == len(turns), f"{len(scored)} stretches are scored"
    tools = TOOLS if any("tool_calls" in each for each in messages) else []
    thinking = {"enable_thinking": True, "thinking": True}
    for index, (before, reply) in zip(turns, sorted(scored, key=lambda e: len(e[0])), strict=True):
        message, text = messages[index], tokenizer.decode(reply)
        requests = (
            {"messages": messages[:index], "tools": tools, "chat_template_kwargs": each}
            for each in ({}, thinking, thinking | {"reasoning_effort": "high"})
        )
        request = next((e for e in requests if exchange(service, e).ids == before), None)
        assert request, f"The server never prompts with {tokenizer.decode(before)!r}"
        got = exchange(service, request, text)
        calls = CALLS[:1] if "tool_calls" in message else []
        assert (got.content.strip(), got.calls) == (message["content"], calls), (
            f"{text!r} is scored"
        )
        assert message.get("reasoning_content", got.reasoning) == got.reasoning, (
            f"{text!r} is scored"
        )
        assert got.finish_reason != "length", f"{text!r} has no end"


def make_service(template, declares_ends=True, tokenizer=None):
    """Unless it `declares_ends`, the model names only its end of text, as a base model does."""
    tokenizer = tokenizer or make_tokenizer(template)
    ends = end_tokens(tokenizer) if declares_ends else [tokenizer.eos_token_id]
    return Service(make_model(tokenizer, ends), ChatTemplate(tokenizer, ends), Defaults())


def training_examples(service, messages, **variables):
    tools = TOOLS if any("tool_calls" in each for each in messages) else None
    is_scored = [each["role"] == "assistant" for each in messages]
    chat = Chat("row 1", messages, is_scored, tools, variables)
    return Encoder(service.template, 10**5).encode(chat)


def check_calls(template, service):
    check_round_trip(template, service)
    if not renders_calls(template):
        check_generic_calls(service)


def check_all_training(template, service):
    """Reasoning may be refused by name, but only where the template has no markup for it."""
    for name, messages in TRAINING_CHATS.items():
        try:
            examples = training_examples(service, messages)
        except UsageError as error:
            knows_reasoning = "</think>" in template or written_by(template, ANSWER, THOUGHT)
            if name != "reasoning" or knows_reasoning or "reasoning" not in str(error):
                raise
        else:
            check_training(service, messages, examples)


def takes_chats(template):
    """Whether plain Jinja renders a question and its answer, as text or as parts."""
    chat = [QUESTION, _reply("A fine answer.")]
    parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat]
    texts = (_render(template, each, tools=TOOLS[1:]) or "" for each in (chat, parts))
    return any("A fine answer." in each for each in texts)
