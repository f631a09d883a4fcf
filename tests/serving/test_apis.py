"""The three APIs through their makers' clients, against a real server with a scripted model.

Every reply and event is checked against the clients' own types, which follow the specifications.
"""

import copy
import json
import random

import anthropic
import openai
import pytest
from support.scripted import FAILURE, serving_script
from support.servers import KEY
from support.templates import make_tokenizer, trl_templates
from support.tiny import write_tiny

from offload.serving.apis.messages_body import MessagesBody
from offload.serving.apis.responses_body import ResponsesBody
from offload.serving.errors import RequestError

SYSTEM, QUESTION, THOUGHT, ANSWER = "Be brief.", "Is it warm?", "I must look.", "Let me sée."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
}
SCHEMA["additionalProperties"] = False
WEATHER = {"name": "weather", "description": "Looks outside."}
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
HI = [{"role": "user", "content": "Hi"}]
CLAUDE_TOOLS = [WEATHER | {"input_schema": SCHEMA}]
RESPONSES_TOOLS = [WEATHER | {"type": "function", "parameters": SCHEMA, "strict": False}]


def written(calls):
    texts = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "".join(f"\n<tool_call>\n{each}\n</tool_call>" for each in texts)


CALLING = f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}{written(CALLS)}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tokenizer = make_tokenizer(trl_templates()["qwen3"])
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("apis"))
    ends = tokenizer.eos_token_id
    write_tiny(folder, vocab_size=len(tokenizer), max_position_embeddings=2048, eos_token_id=ends)
    with serving_script(folder, "--dtype", "float32", "--draft", "none") as own:
        strict = {"max_retries": 0, "_strict_response_validation": True}
        own.claude = anthropic.Anthropic(
            base_url=own.url,
            api_key=KEY,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
            **strict,
        )
        own.strict = openai.OpenAI(
            base_url=f"{own.url}/v1",
            api_key=KEY,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            **strict,
        )
        yield own


def claude(server, messages=HI, is_streamed=False, **options):
    options = {"model": server.model, "max_tokens": 400, "messages": messages} | options
    if not is_streamed:
        return server.claude.messages.create(**options)
    with server.claude.messages.stream(**options) as stream:
        return stream.get_final_message()


def respond(server, items="Hi", is_streamed=False, **options):
    options = {"model": server.model, "input": items} | options
    if not is_streamed:
        return server.strict.responses.create(**options)
    *_, last = events = list(server.strict.responses.create(stream=True, **options))
    check_events(events)
    return last.response


def check_events(events):
    """The items open and close in turn, and their deltas add up to the final response."""
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert events[0].type == "response.created"
    done, text, item = [], "", None
    for each in events:
        if each.type == "response.output_item.added":
            assert (item, each.output_index) == (None, len(done))
            item, text = each.item, ""
        elif each.type.endswith(".delta"):
            assert (each.item_id, each.output_index) == (item.id, len(done))
            text += each.delta
        elif each.type == "response.output_item.done":
            whole = each.item.model_dump()
            assert text == (
                whole.get("arguments") or whole.get("input") or whole["content"][0]["text"]
            )
            done, item = [*done, each.item], None
    assert done == events[-1].response.output


def chat_loop(server, is_streamed):
    """Each of these loops yields the reasoning, text, calls and prompt tokens of its turns."""
    tools = [{"type": "function", "function": WEATHER | {"parameters": SCHEMA}}]
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    for _ in range(2):
        reply = server.chat(messages=messages, tools=tools)
        message = reply.choices[0].message
        calls = message.tool_calls or []
        made = [(each.function.name, json.loads(each.function.arguments)) for each in calls]
        usage = reply.usage.prompt_tokens, reply.usage.completion_tokens
        yield message.reasoning_content, message.content, made, usage
        messages += [message.model_dump(exclude_none=True)]
        messages += [{"role": "tool", "tool_call_id": e.id, "content": "9 C"} for e in calls]


def messages_loop(server, is_streamed):
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(2):
        reply = claude(server, messages, is_streamed, system=SYSTEM, tools=CLAUDE_TOOLS)
        thinking, text, *calls = reply.content
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        read = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        made = [(each.name, each.input) for each in calls]
        yield thinking.thinking, text.text, made, (read, reply.usage.output_tokens)
        results = [{"type": "tool_result", "tool_use_id": e.id, "content": "9 C"} for e in calls]
        messages += [{"role": "assistant", "content": reply.content}]
        messages += [{"role": "user", "content": results}]


def responses_loop(server, is_streamed):
    items = [{"role": "user", "content": QUESTION}]
    for _ in range(2):
        reply = respond(server, items, is_streamed, instructions=SYSTEM, tools=RESPONSES_TOOLS)
        reasoning, _, *calls = reply.output
        assert reply.status == "completed"
        made = [(each.name, json.loads(each.arguments)) for each in calls]
        usage = reply.usage.input_tokens, reply.usage.output_tokens
        yield reasoning.content[0].text, reply.output_text, made, usage
        items += reply.output
        items += [
            {"type": "function_call_output", "call_id": e.call_id, "output": "9 C"} for e in calls
        ]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("loop", [messages_loop, responses_loop])
def test_the_apis_give_the_same_prompts_text_and_calls(server, loop, is_streamed):
    seen = []
    for each in (chat_loop, loop):
        server.script.say(CALLING, "<think>\nSo.\n</think>\n\nNo.")
        seen.append((list(each(server, is_streamed)), server.script.prompts))
    assert seen[0] == seen[1]
    turns, prompts = seen[1]
    assert [each[:3] for each in turns] == [(THOUGHT, ANSWER, CALLS), ("So.", "No.", [])]
    assert prompts[1].startswith(prompts[0] + CALLING)


def test_usage_counts_cached_and_reasoning_tokens(server):
    server.script.say("<think>\nHm.\n</think>\n\nYes.")
    messages = [{"role": "user", "content": "A long question. " * 20}]
    counted = server.claude.messages.count_tokens(model=server.model, messages=messages)
    first, again = claude(server, messages).usage, claude(server, messages, True).usage
    assert (first.input_tokens, first.cache_read_input_tokens) == (counted.input_tokens, 0)
    assert again.input_tokens + again.cache_read_input_tokens == counted.input_tokens
    usage = respond(server, messages).usage
    assert usage.input_tokens_details.cached_tokens == again.cache_read_input_tokens > 300
    assert 3 <= usage.output_tokens_details.reasoning_tokens < usage.output_tokens - 4
    also = server.strict.responses.input_tokens.count(model=server.model, input=messages)
    assert also.input_tokens == usage.input_tokens == counted.input_tokens


def test_a_prompt_beyond_the_context_is_counted_and_not_answered(server):
    messages = [{"role": "user", "content": "a" * 3000}]
    count = server.claude.messages.count_tokens(model=server.model, messages=messages)
    assert count.input_tokens > 3000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude(server, messages)
    with pytest.raises(openai.BadRequestError) as caught:
        respond(server, messages)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_each_api_says_why_an_answer_ended(server, is_streamed):
    server.script.say("One, two, three")
    stopped = claude(server, HI, is_streamed, stop_sequences=["x", ", t"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ", t")
    assert stopped.content[0].text == "One"
    assert claude(server, HI, is_streamed, max_tokens=2).stop_reason == "max_tokens"
    cut = respond(server, "Hi", is_streamed, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output_text, cut.output[0].status) == ("On", "incomplete")


def test_a_last_message_of_the_assistants_is_continued(server):
    server.script.say(" two" + written(CALLS[:1]))
    messages = [*HI, {"role": "assistant", "content": "One,"}]
    text, call = claude(server, messages, tools=CLAUDE_TOOLS).content
    assert (text.text, call.input) == (" two", CALLS[0][1])
    assert server.script.prompts[0].endswith("</think>\n\nOne,")


def test_forced_tools_and_schemas(server):
    server.script.say("I would rather chat.")
    off = {"thinking": {"type": "disabled"}}
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        (call,) = claude(server, tools=CLAUDE_TOOLS, tool_choice=choice, **off).content
        assert (call.name, call.input) in CALLS
    assert server.script.prompts[0].endswith("</think>\n\n")
    wanted = {"type": "json_schema", "schema": SCHEMA}
    text = claude(server, output_config={"format": wanted}, **off).content[0].text
    assert ("weather", json.loads(text)) in CALLS
    off = {"reasoning": {"effort": "none"}}
    choice = {"type": "function", "name": "weather"}
    (call,) = respond(server, tools=RESPONSES_TOOLS, tool_choice=choice, **off).output
    assert (call.name, json.loads(call.arguments)) in CALLS
    text = respond(server, text={"format": wanted | {"name": "n"}}, **off).output_text
    assert ("weather", json.loads(text)) in CALLS


def test_one_call_at_a_time(server):
    server.script.say(written(CALLS))
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(claude(server, tools=CLAUDE_TOOLS, tool_choice=choice).content) == 1
    assert len(respond(server, tools=RESPONSES_TOOLS, parallel_tool_calls=False).output) == 1


@pytest.mark.parametrize("is_streamed", [False, True])
def test_namespaces_and_custom_tools_keep_their_names(server, is_streamed):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[+-].*"}
    tools = [
        {"type": "namespace", "name": "sky", "description": "Above.", "tools": RESPONSES_TOOLS},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "web_search"},
    ]
    calls = written([("sky__weather", {"city": "Oslo"}), ("patch", {"input": '+"a"\n'})])
    server.script.say(calls, "Done.")
    first, second = output = respond(server, HI, is_streamed, tools=tools).output
    assert (first.type, first.namespace, first.name) == ("function_call", "sky", "weather")
    assert (second.type, second.name, second.input) == ("custom_tool_call", "patch", '+"a"\n')
    results = [{"type": f"{e.type}_output", "call_id": e.call_id, "output": "Ok"} for e in output]
    respond(server, [*HI, *output, *results], tools=tools)
    asked, again = server.script.prompts
    assert ("Above." in asked, "[+-].*" in asked, "web_search" in asked) == (True, True, False)
    assert calls.strip() in again


def test_a_response_has_the_log_probabilities_of_a_chat(server):
    server.script.say("Yes")
    expected = server.chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    for is_streamed in (False, True):
        options = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
        (part,) = respond(server, HI, is_streamed, **options).output[0].content
        for ours, theirs in zip(part.logprobs, expected, strict=True):
            assert ours.token == theirs.token
            assert ours.top_logprobs[1].logprob == pytest.approx(theirs.top_logprobs[1].logprob)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_responses_log_probabilities_leave_out_the_reasoning(server, is_streamed):
    server.script.say("<think>\nHm.\n</think>\n\nYes")
    (part,) = respond(server, HI, is_streamed, top_logprobs=1).output[1].content
    assert [each.token for each in part.logprobs] == [*part.text] == [*"Yes"]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_message_of_no_tokens_fills_the_cache(server, is_streamed):
    server.script.say("Yes")
    messages = [{"role": "user", "content": f"{is_streamed} or not? " * 30}]
    warming = claude(server, messages, is_streamed, max_tokens=0)
    assert (warming.content, warming.stop_reason) == ([], "max_tokens")
    assert warming.usage.output_tokens == 0
    assert claude(server, messages).usage.cache_read_input_tokens > 300


def test_the_model_sees_a_tools_examples_and_what_follows_the_billing_line(server):
    server.script.say("Yes")
    tools = [CLAUDE_TOOLS[0] | {"input_examples": [{"city": "Bergen"}]}]
    claude(server, tools=tools, system=f"x-anthropic-billing-header: cc_version=1;\n{SYSTEM}")
    (prompt,) = server.script.prompts
    assert (f"system\n{SYSTEM}" in prompt, "billing" in prompt) == (True, False)
    assert WEATHER["description"] in prompt.partition("Bergen")[0] != prompt


def test_a_model_without_sight_is_told_of_a_tools_image_and_refuses_a_users(server):
    server.script.say("I see nothing.")
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [TEXT, image]}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    claude(server, [*HI, *turns], tools=CLAUDE_TOOLS)
    assert "a\n[An image, which you cannot see.]" in server.script.prompts[0]
    with pytest.raises(anthropic.BadRequestError, match="takes no images"):
        claude(server, [{"role": "user", "content": [image]}])


def test_what_claude_code_sends():
    def tool(name, **more):
        return {"name": name, "input_schema": SCHEMA} | more

    def change(kind, name):
        return {"type": kind, "tool": {"type": "tool_reference", "name": name}}

    cached = {"cache_control": {"type": "ephemeral"}}
    found = [{"type": "tool_reference", "tool_name": "found"}]
    body = MessagesBody.of(
        {
            "system": [
                {"type": "text", "text": "x-anthropic-billing-header: cc_version=1;"},
                {"type": "text", "text": SYSTEM} | cached,
            ],
            "messages": [
                {"role": "system", "content": "Gone.", "clear_at": "next_user_message"},
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}],
                },
                {"role": "system", "content": [change("tool_addition", "added")]},
                {"role": "system", "content": [change("tool_removal", "removed")]},
                {"role": "system", "content": "Here."},
            ],
            "tools": [tool("kept"), tool("removed")]
            + [tool(each, defer_loading=True) for each in ("added", "found", "unused")],
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
            "metadata": {"user_id": "1"},
        }
    )
    assert [each.function.name for each in body.tools] == ["kept", "found", "added"]
    assert [each.role for each in body.messages] == ["system", "tool", "system"]
    assert (body.messages[0].content, body.reasoning_effort) == (SYSTEM, "high")


def test_a_failure_ends_a_stream_in_each_apis_way(server):
    server.script.say(f"So far{FAILURE}")
    with pytest.raises(anthropic.APIStatusError, match="ends badly") as caught:
        claude(server, is_streamed=True)
    assert caught.value.body["error"]["type"] == "api_error"
    with pytest.raises(anthropic.InternalServerError):
        claude(server)
    *_, last = server.strict.responses.create(model=server.model, input="Hi", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")


def test_both_clients_read_the_list_of_models(server):
    for client in (server.claude, server.strict):
        assert [each.id for each in client.models.list()] == [server.model]


def test_errors_have_anthropics_shape(server):
    wrong = server.claude.with_options(api_key="wrong").messages
    for error, kind, call in (
        (anthropic.AuthenticationError, "authentication_error", wrong.count_tokens),
        (anthropic.NotFoundError, "not_found_error", server.claude.messages.count_tokens),
    ):
        with pytest.raises(error) as caught:
            call(model="another", messages=HI)
        assert anthropic.types.ErrorResponse.model_validate(caught.value.body).error.type == kind


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "content[0].text"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "messages[0].content is missing"),
        ({"messages": [], "system": SYSTEM}, "messages is empty"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"output_config": {"effort": "huge"}}, "output_config.effort"),
        ({"mcp_servers": []}, "mcp_servers"),
        ({"n": 2}, "n is not"),
    ],
)
def test_a_bad_message_is_refused_by_name(server, fields, place):
    reply = server.http.post("/v1/messages", json={"messages": HI, "max_tokens": 1} | fields)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert place in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0].id"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": [{"role": "user", "text": "Hi"}]}, "input[0].content"),
        ({"input": [{"type": "function_call_output", "content": "9"}]}, "input[0].output"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "code_interpreter"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
)
def test_a_bad_response_is_refused_by_name(server, fields, param):
    reply = server.http.post("/v1/responses", json={"input": "Hi"} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


TEXT = {"type": "text", "text": "a"}
SAMPLES = {
    MessagesBody: {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": TEXT | {"data": "a"}}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}],
            },
        ],
        "tools": CLAUDE_TOOLS,
        "tool_choice": {"type": "tool", "name": "weather"},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"format": {"type": "json_schema", "schema": {}}},
        "stop_sequences": ["a"],
        "max_tokens": 1,
    },
    ResponsesBody: {
        "input": [
            {"role": "user", "content": [TEXT | {"type": "input_text"}]},
            {"type": "reasoning", "summary": [TEXT]},
            {"role": "assistant", "content": "a"},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "n__f"}]},
        "text": {"format": {"type": "json_object"}},
        "include": ["reasoning.encrypted_content"],
        "top_logprobs": 1,
    },
}


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_damaged_request_is_read_or_refused(kind):
    kind.of(SAMPLES[kind])
    chance, statuses = random.Random(0), set()
    for _ in range(1500):
        request = copy.deepcopy(SAMPLES[kind])
        holder, key = chance.choice(list(places_in(request)))
        holder[key] = chance.choice([None, True, -1, 0.5, "", "text", [], [[]], [{}], {}, TEXT])
        try:
            kind.of(request)
            statuses.add(200)
        except RequestError as error:
            statuses.add(error.status)
    assert statuses == {200, 400}
