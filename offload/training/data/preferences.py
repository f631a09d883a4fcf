"""Reads rows with a chosen and a rejected answer, for DPO."""

import os

from offload.base.errors import UsageError
from offload.training.data.columns import Layout
from offload.training.data.fields import BESIDE_PROMPT, CONVERSATIONS, Fields
from offload.training.data.messages import Turn, messages_in, read_turns
from offload.training.data.reader import RowReader, read_chat, read_pair, refuse_media
from offload.training.data.row import Row
from offload.training.data.samples import Document, Preference, Sample
from offload.training.data.values import is_empty

_ANSWERS = [("chosen", "rejected"), ("chosen_response", "rejected_response")]
_PROMPTS = ("prompt", "instruction", "question", "input", "query", *CONVERSATIONS)
_LAYOUTS: list[Layout] = [*((asked, *each) for asked in _PROMPTS for each in _ANSWERS), *_ANSWERS]
_NAME_THE_PROMPT = "If the prompt has a column of its own, name it with --columns prompt=COLUMN"


class PreferenceReader(RowReader[Preference]):
    """Streams a preference for each row. Its prompt is in a column, or starts both answers."""

    _layouts = _LAYOUTS
    _optional = ("system", "history", "tools", "chat_template_kwargs", *BESIDE_PROMPT)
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
    if len(chats) == 2 and _are_whole(chats, fields, asked):
        _require_same_prompt(*chats)
        return [read_chat(place, fields, each) for each in chats]
    if asked:
        return [read_pair(place, fields, asked, name) for name in names]
    if prompts:
        raise UsageError(f"its {fields.own_name(prompts[0])} is empty. Fill or delete the row")
    if chats:
        raise UsageError(f"it has no prompt before its answers. {_NAME_THE_PROMPT}")
    texts = [fields.text(name) for name in names]
    if not os.path.commonprefix(texts).strip():  # noqa: RUF071
        raise UsageError(f"its {chosen} and {rejected} share no prompt. {_NAME_THE_PROMPT}")
    return [Document(place, text) for text in texts]


def _are_whole(chats: list[list[Turn]], fields: Fields, asked: str | None) -> bool:
    """Whether the answers are chats from their start. Many data sets then repeat the question in a
    `prompt`, or the chosen chat in `messages`. Only a prompt of messages can lead up to them."""
    if any(each[0].message["role"] not in ("system", "user") for each in chats):
        return False
    return asked is None or asked in CONVERSATIONS or not messages_in(fields.get(asked), asked)


def _require_same_prompt(chosen: list[Turn], rejected: list[Turn]) -> None:
    pairs = zip(chosen, rejected, strict=False)
    first = next((pair for pair in pairs if pair[0].message != pair[1].message), ())
    if roles := [role for each in first if (role := each.message["role"]) != "assistant"]:
        raise UsageError(
            f"its two chats first differ in a message of the {roles[0]}, so they do not answer the "
            "same prompt"
        )
