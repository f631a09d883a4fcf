"""Reads rows with a chosen and a rejected answer, for DPO."""

import os
from itertools import takewhile

from offload.base.errors import UsageError
from offload.training.data.columns import Layout
from offload.training.data.fields import BESIDE_PROMPT, CONVERSATIONS, IGNORE, Fields
from offload.training.data.messages import Turn, messages_in, read_turns
from offload.training.data.reader import (
    RowReader,
    answer_columns,
    read_chat,
    read_pair,
    refuse_media,
)
from offload.training.data.row import Row
from offload.training.data.samples import Document, Preference, Sample
from offload.training.data.values import is_empty

_ANSWERS = [("chosen", "rejected"), ("chosen_response", "rejected_response")]
_PROMPTS = ("prompt", "instruction", "question", "input", "query", *CONVERSATIONS)
_LAYOUTS: list[Layout] = [*((asked, *each) for asked in _PROMPTS for each in _ANSWERS), *_ANSWERS]
_AROUND_PROMPT = ("system", "history", "tools", *BESIDE_PROMPT)
_INSTRUCTIONS = ("system", "developer")
_NAME_THE_PROMPT = "If the prompt has a column of its own, name it with --columns prompt=COLUMN"


class PreferenceReader(RowReader[Preference]):
    """Streams a preference for each row. Its prompt is in a column, or starts both answers."""

    _layouts = _LAYOUTS
    _optional = (*_AROUND_PROMPT, "chat_template_kwargs")
    _advice = (
        "For DPO, a row needs chosen and rejected, and a prompt unless both start with it. Name "
        "yours with --columns, as in --columns prompt=COLUMN,chosen=COLUMN,rejected=COLUMN"
    )

    def _sample(self, row: Row) -> Preference:
        if row.continues:
            raise UsageError(f"it is plain text. {self._advice}")
        fields = Fields(row.value, self._columns, bare_text="text")
        preference = Preference(row.place, *_both_sides(row.place, fields))
        refuse_media(fields)
        self._unused.update(fields.unread())
        return preference


def _both_sides(place: str, fields: Fields) -> list[Sample]:
    *prompts, chosen, rejected = fields.layout
    names = chosen, rejected
    if any(is_empty(value) or value == "[]" for value in [*map(fields.get, names)]):
        return [Document(place, ""), Document(place, "")]  # The row is dropped, and counted.
    asked = next((each for each in prompts if not is_empty(fields.get(each))), None)
    chats = [read_turns(found) for name in names if (found := messages_in(fields.get(name), name))]
    given = asked and messages_in(fields.get(asked), asked)
    earlier = read_turns(given) if given else []
    if len(chats) == 2 and all(_has_prompt(each, asked) for each in chats):
        _require_same_prompt(*chats)
        return [read_chat(place, fields, _lacked(earlier, *chats) + each) for each in chats]
    if asked:
        _require_open_prompt(fields, asked, earlier)
        return [read_pair(place, fields, asked, name) for name in names]
    if prompts:
        raise UsageError(f"its {fields.own_name(prompts[0])} is empty. Fill or delete the row")
    if chats:
        raise UsageError(f"it has no prompt before its answers. {_NAME_THE_PROMPT}")
    texts = [fields.text(name) for name in names]
    if not (shared := os.path.commonprefix(texts).strip()):  # noqa: RUF071
        raise UsageError(f"its {chosen} and {rejected} share no prompt. {_NAME_THE_PROMPT}")
    _require_whole_texts(fields, shared)
    return [Document(place, text) for text in texts]


def _has_prompt(chat: list[Turn], asked: str | None) -> bool:
    """Whether an answer's messages include what it answers. Many data sets then repeat the question
    in a `prompt`, or the chosen chat in `messages`."""
    roles = [each.message["role"] for each in chat]
    return roles[0] in (*_INSTRUCTIONS, "user") or (asked is None and "user" in roles)


def _lacked(earlier: list[Turn], chosen: list[Turn], rejected: list[Turn]) -> list[Turn]:
    """Returns the turns of a prompt of messages that come before those which both chats repeat."""
    if chosen[0].message["role"] in _INSTRUCTIONS:
        return []
    pairs = zip(chosen, rejected, strict=False)
    shared = [a.message for a, _ in takewhile(lambda e: e[0].message == e[1].message, pairs)]
    for start in range(len(earlier)):
        if all(a.message == b for a, b in zip(earlier[start:], shared, strict=False)):
            return earlier[:start]
    return earlier


def _require_open_prompt(fields: Fields, asked: str, earlier: list[Turn]) -> None:
    """Refuses an answer, or a part of one, that is neither the chosen nor the rejected one."""
    if earlier and earlier[-1].message["role"] == "assistant":
        raise UsageError(
            f"its {fields.own_name(asked)} ends with an assistant's turn, which both answers would "
            "follow. End it with the turn that they answer"
        )
    if name := next(iter(answer_columns(fields)), None):
        raise UsageError(
            f"it has {name}, which may belong to either answer. Write the answers as messages that "
            f"hold it, {IGNORE.format(name)}"
        )


def _require_whole_texts(fields: Fields, shared: str) -> None:
    """Two answers may start alike by chance, while their prompt is in a column that is not read."""
    for name, value in fields.unread().items():
        is_prose = isinstance(value, str) and len(value.split()) > 1 and len(value) > len(shared)
        if is_prose or name in _AROUND_PROMPT:
            raise UsageError(
                f"its answers would be trained without its {name}. If that is their prompt, name "
                f"it with --columns prompt={fields.own_name(name)}. Otherwise write it into both, "
                f"{IGNORE.format(name)}"
            )


def _require_same_prompt(chosen: list[Turn], rejected: list[Turn]) -> None:
    pairs = zip(chosen, rejected, strict=False)
    first = next((pair for pair in pairs if pair[0].message != pair[1].message), ())
    if roles := [role for each in first if (role := each.message["role"]) != "assistant"]:
        raise UsageError(
            f"its two chats first differ in a message of the {roles[0]}, so they do not answer the "
            "same prompt"
        )
