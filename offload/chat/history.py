"""Rewrites a chat until the template renders every one of its messages.

Templates drop or refuse what their authors did not foresee: a second system message, text beside a
call, two calls at once. Each function here says the same thing in a plainer way. The fewest of them
that work are found by rendering the chat with sentinels in the place of its texts.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from offload.base.errors import UsageError
from offload.chat import probes
from offload.chat.formats.calls import write_generic
from offload.chat.formats.replies import ReplyFormat
from offload.chat.messages import INSTRUCTION_ROLES, Message, Tool, tool_call
from offload.chat.renderer import Renderer, TemplateError

Messages = list[Message]
Rewrite = Callable[[Messages], Messages]

_SENTINEL = re.compile(r"zq(\d+)[a-z]\d*zq")


class HistoryRenderer:
    """Renders chats with one template, rewriting them where it would drop or refuse a message."""

    def __init__(self, renderer: Renderer, form: ReplyFormat) -> None:
        self._renderer, self._format = renderer, form
        self._lists_tools = probes.NAMES[0] in renderer.probe(probes.QUESTION, is_prompt=True)
        inline = partial(_with_inline_calls, self.write_inline)
        self._call_rewrites: list[tuple[Rewrite, ...]] = [(inline, _with_results_from_user)]
        if form.calls:
            beside_text = partial(inline, only_beside_text=True)
            self._call_rewrites[:0] = [
                (),
                (_with_one_call_a_turn,),
                *([(beside_text,)] if form.can_inline_calls else []),
                (_with_text_apart,),
                (_with_text_apart, _with_one_call_a_turn),
                (_with_results_from_user,),
            ]
        knows_developer = "developer" in renderer.source
        self._role_rewrites: list[tuple[Rewrite, ...]] = [
            *([()] if knows_developer else []),
            (_without_developer,),
            (_without_developer, _with_one_system_message),
            (_without_developer, _with_one_system_message, _without_system),
        ]

    def render(self, messages: Messages, tools: list[Tool], is_prompt: bool) -> str:
        """Returns the chat's text. Raises UsageError if no rewrite gets every message into it."""
        skeleton = [_skeleton_of(*each) for each in enumerate(messages)]
        failure = None
        wanted = {found[0] for found in _SENTINEL.finditer(json.dumps(skeleton))}
        tried: list[tuple[Messages, bool]] = []
        for rewrites, lists_tools in self._candidates(tools):
            rewritten = _apply(rewrites, skeleton)
            if (rewritten, lists_tools) in tried:
                continue
            tried.append((rewritten, lists_tools))
            listed = tools if lists_tools else []
            try:
                text = self._renderer.render(rewritten, listed, is_prompt)
            except TemplateError as error:
                failure = failure or UsageError(str(error))
                continue
            if missing := wanted - {found[0] for found in _SENTINEL.finditer(text)}:
                failure = failure or _dropped(messages, missing)
                continue
            return self._renderer.render(_apply(rewrites, messages), listed, is_prompt)
        raise failure or UsageError("The chat has no messages.")

    def write_inline(self, message: Message) -> str:
        """Returns a message's text and calls as the model writes them, for use as its content."""
        if not self._format.calls:
            return write_generic(message)
        write = self._format.write_without_reasoning
        calls = write(message | {"content": ""}) or "\n".join(
            write(message | {"content": "", "tool_calls": [each]}) for each in message["tool_calls"]
        )
        return "\n".join(filter(None, (message["content"], calls.strip())))

    def _candidates(self, tools: list[Tool]) -> Iterator[tuple[tuple[Rewrite, ...], bool]]:
        """Yields chains of rewrites, mildest first, and whether the template lists the tools."""
        turn_rewrites: list[tuple[Rewrite, ...]] = [(), (_with_alternating_roles,)]
        ladders = (self._call_rewrites, self._role_rewrites, turn_rewrites)
        ranked = itertools.product(*map(enumerate, ladders))  # each rewrite with its harshness
        mildest_first = sorted(ranked, key=lambda choice: sum(rank for rank, _ in choice))
        chains = [sum((rewrites for _, rewrites in choice), ()) for choice in mildest_first]
        if not tools or (self._lists_tools and self._format.calls):
            yield from ((chain, True) for chain in chains)
        if tools:  # Some templates also fail on a schema that they cannot put in their own words.
            describe: Rewrite = partial(_with_instruction, self._description_of(tools))
            yield from (((describe, *chain), False) for chain in chains)

    def _description_of(self, tools: list[Tool]) -> str:
        call = tool_call("function_name", {"parameter_name": "value"}, "call00001")
        example = self.write_inline({"role": "assistant", "content": "", "tool_calls": [call]})
        listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
        return (
            f"# Tools\n\nYou can call these functions, each described by a JSON Schema:\n{listed}"
            f"\n\nWrite each call in exactly this form, and then wait for its result:\n{example}"
        )


def _apply(rewrites: Sequence[Rewrite], messages: Messages) -> Messages:
    for rewrite in rewrites:
        messages = rewrite(messages)
    return messages


def _skeleton_of(index: int, message: Message) -> Message:
    """Puts a sentinel in place of the message's text and of each call's arguments."""
    own = message | {"content": f"zq{index}tzq" if message["content"].strip() else ""}
    if message.get("reasoning_content"):
        own["reasoning_content"] = probes.REASONING
    if calls := message.get("tool_calls"):
        own["tool_calls"] = [
            tool_call(call["function"]["name"], {probes.KEYS[0]: f"zq{index}c{n}zq"}, call["id"])
            for n, call in enumerate(calls)
        ]
    return own


def _dropped(messages: Messages, sentinels: set[str]) -> UsageError:
    index = min(int(found[1]) for found in _SENTINEL.finditer(" ".join(sentinels)))
    return UsageError(
        f"The chat template leaves out message {index + 1}, whose role is "
        f"{messages[index]['role']}. Give another template with --chat-template."
    )


def _joined(first: Message, second: Message) -> Message:
    content = "\n\n".join(filter(None, (first["content"], second["content"])))
    return first | second | {"role": first["role"], "content": content}


def _with_instruction(text: str, messages: Messages) -> Messages:
    added = {"role": "system", "content": text}
    if messages[0]["role"] in INSTRUCTION_ROLES:
        return [_joined(messages[0], added), *messages[1:]]
    return [added, *messages]


def _without_developer(messages: Messages) -> Messages:
    return [e | {"role": "system"} if e["role"] == "developer" else e for e in messages]


def _with_one_system_message(messages: Messages) -> Messages:
    """Joins the system messages at the start. A later one stays in place and becomes the user's."""
    rewritten: Messages = []
    for message in messages:
        if message["role"] != "system" or not rewritten:
            rewritten.append(message)
        elif rewritten[-1]["role"] == "system":
            rewritten[-1] = _joined(rewritten[-1], message)
        else:
            rewritten.append(message | {"role": "user"})
    return rewritten


def _without_system(messages: Messages) -> Messages:
    first, *others = messages
    if first["role"] != "system":
        return messages
    if others and others[0]["role"] == "user":
        return [_joined(first | {"role": "user"}, others[0]), *others[1:]]
    return [first | {"role": "user"}, *others]


def _with_alternating_roles(messages: Messages) -> Messages:
    rewritten: Messages = []
    for message in messages:
        role = message["role"]
        previous = rewritten[-1] if rewritten else {"role": "system"}
        if role == "assistant" and previous["role"] in INSTRUCTION_ROLES:
            rewritten.append({"role": "user", "content": ""})
        is_repeated = role == previous["role"] and role in ("user", "assistant")
        if is_repeated and "tool_calls" not in previous:
            rewritten[-1] = _joined(previous, message)
        else:
            rewritten.append(message)
    return rewritten


def _with_one_call_a_turn(messages: Messages) -> Messages:
    """Moves each further call of a turn to after the result of the one before."""
    rewritten, waiting = list[Message](), list[Message]()
    for message in messages:
        if message["role"] == "tool":
            ids = [each["tool_calls"][0]["id"] for each in waiting]
            if message["tool_call_id"] in ids:
                rewritten.append(waiting.pop(ids.index(message["tool_call_id"])))
        else:
            rewritten += waiting
            waiting = []
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting = [{"role": "assistant", "content": "", "tool_calls": [e]} for e in calls[1:]]
            message = message | {"tool_calls": calls[:1]}
        rewritten.append(message)
    return rewritten + waiting


def _with_text_apart(messages: Messages) -> Messages:
    """Text beside calls becomes a message of its own, before them."""
    rewritten = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            rewritten.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        rewritten.append(message)
    return rewritten


def _with_inline_calls(
    write: Callable[[Message], str], messages: Messages, only_beside_text: bool = False
) -> Messages:
    rewritten = []
    for message in messages:
        if "tool_calls" in message and (message["content"].strip() or not only_beside_text):
            content = write(message)
            message = {k: e for k, e in message.items() if k != "tool_calls"} | {"content": content}
        rewritten.append(message)
    return rewritten


def _with_results_from_user(messages: Messages) -> Messages:
    rewritten = []
    for is_result, group in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        if is_result:
            blocks = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in group)
            rewritten.append({"role": "user", "content": "\n".join(blocks)})
        else:
            rewritten += group
    return rewritten
