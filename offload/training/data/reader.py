"""Turns the rows of a source of training data into samples."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from offload.base.errors import UsageError
from offload.training.data.columns import Columns, Layout, listed
from offload.training.data.fields import BESIDE_PROMPT, CONVERSATIONS, IGNORE, Fields
from offload.training.data.files import read_rows
from offload.training.data.messages import CALL_KEYS, MEDIA, Turn, key_of, messages_in, read_turns
from offload.training.data.row import Row
from offload.training.data.samples import Chat, Document, Pair, Sample, Tokenized
from offload.training.data.stray_words import adds_to, all_text
from offload.training.data.tokenized import BESIDE_IDS, read_tokenized
from offload.training.data.values import as_flag, is_empty

_LAYOUTS: list[Layout] = [
    *((name,) for name in CONVERSATIONS),
    ("prompt", "completion"),
    *(
        (asked, answered)
        for asked in ("instruction", "prompt", "question", "input")
        for answered in ("output", "response", "answer")
    ),
    ("text",),
    *((asked, "completion") for asked in ("instruction", "question", "input")),
    *(
        (asked, answered)
        for asked in ("user", "human", "query")
        for answered in ("assistant", "response", "answer", "output", "completion")
    ),
    *((asked, "assistant") for asked in ("prompt", "instruction", "question")),
    ("problem", "solution"),
    ("input", "target"),
    ("input_ids",),
]
_OPTIONAL = (
    *("system", "history", "reasoning", "tool_calls", "tools", "chat_template_kwargs"),
    *BESIDE_PROMPT,
    *BESIDE_IDS,
)
# These columns are the assistant's. They are read as the keys of its message.
_COMPLETIONS = ("completion", "response", "output", "assistant")
_THOUGHTS = ("reasoning_content", "thinking", "reasoning_details", "thinking_blocks", "tool_plan")
# These may be the assistant's, or else a reference or a judge's notes.
_REFERENCES = ("answer", "solution", "target")
_NOTES = (
    *("reasoning", "reasoning_trace", "thought", "thoughts", "rationale"),
    *("cot", "complex_cot", "chain_of_thought"),
)
_ADVICE = (
    "A row needs text, or prompt and completion, or instruction and output, or messages, or "
    "input_ids. Name yours with --columns, as in --columns prompt=COLUMN,completion=COLUMN. Rows "
    "with chosen and rejected are for --method dpo"
)
_PREFERENCES = ("chosen", "rejected", "chosen_response", "rejected_response")
_VERDICTS = ("label", "kto_tag", "weight", "train", "training")
_BAD_WORDS = ("-1", "bad", "rejected", "undesirable")

Meaning = TypeVar("Meaning")


class RowReader(ABC, Generic[Meaning]):
    """Streams what each row means, from a file, a folder of `datasets`, or a Hub id.

    A row that cannot be understood is an error. `columns` maps our names to the source's.
    """

    _layouts: Sequence[Layout]
    _optional: Sequence[str]  # the other names that `columns` may map
    _advice: str  # what a row needs

    def __init__(
        self, source: str, columns: Mapping[str, str] | None = None, encoding: str | None = None
    ) -> None:
        self._source, self._encoding = source, encoding
        self._columns = Columns(self._layouts, columns or {}, self._advice)
        self._columns.check_mapping(set(self._optional).union(*self._layouts))
        self._unused: set[str] = set()

    @property
    def unused_columns(self) -> list[str]:
        """The columns that had a value which no sample took, in the rows read so far."""
        return sorted(self._unused)

    def __iter__(self) -> Iterator[Meaning]:
        absent = self._columns.absent(())
        names = dict[str, None]()
        for row in read_rows(self._source, self._columns, self._encoding):
            if row.skipped:
                raise UsageError(f"{row.place}: {row.error}.")
            if row.error:
                raise UsageError(f"{row.place}, is not JSON: {row.error}.")
            if absent and isinstance(row.value, dict):
                absent &= self._columns.absent(row.value)
                names |= dict.fromkeys(row.value)
            try:
                sample = self._sample(row)
            except UsageError as error:
                raise UsageError(f"{row.place}: {error}.") from None
            yield sample
        if absent and names:
            raise UsageError(f"{self._source}: {self._columns.complaint(names)}.")

    @abstractmethod
    def _sample(self, row: Row) -> Meaning: ...


class SampleReader(RowReader[Sample]):
    """Streams one sample to be imitated for each row."""

    _layouts, _optional, _advice = _LAYOUTS, _OPTIONAL, _ADVICE

    def _sample(self, row: Row) -> Sample:
        if row.continues:
            return Document(row.place, row.value, continues=True)
        fields = Fields(row.value, self._columns, bare_text="text")
        sample: Sample
        if fields.layout == ("input_ids",):
            sample = read_tokenized(row.place, fields)
        elif len(fields.layout) == 2:
            sample = read_pair(row.place, fields, *fields.layout)
        elif fields.layout != ("text",):
            sample = _conversation(row.place, fields, read_turns(fields.get(fields.layout[0])))
        elif messages := messages_in(fields.get("text"), "text"):
            sample = _conversation(row.place, fields, read_turns(messages))
        else:
            sample = Document(row.place, fields.text("text"))
        _refuse_unfollowed(fields, isinstance(sample, Document))
        if not isinstance(sample, Tokenized):
            _refuse_unlearned(fields, sample)
        self._unused.update(fields.unread())
        return sample


def read_pair(place: str, fields: Fields, asked: str, answered: str) -> Pair | Chat:
    earlier = messages_in(fields.get(asked), asked)
    answers = _answer_turns(fields, answered, earlier is not None)
    beside = _beside_answer(fields) if answers is None else {}
    if earlier is None and answers is None:
        prompt, completion = fields.prompt(asked), fields.text(answered)
        system = fields.text("system")
        has_answer = bool(completion.strip()) or not beside.keys().isdisjoint(CALL_KEYS)
        if has_answer and not (prompt + system).strip():
            raise UsageError(
                f"its {asked} is empty. Fill or delete the row, or learn the answers alone with "
                f"--columns text={fields.own_name(answered)}"
            )
        if not beside or not has_answer:
            # A `prompt` is text to be continued. The other names are of something to be answered.
            separator = "" if asked == "prompt" else "\n\n"
            extras = fields.tools(), fields.variables()
            return Pair(place, prompt, completion, system, fields.history(), separator, *extras)
    if answers is None:
        answers = _answer(fields.text(answered), beside)
    given = read_turns(earlier) if earlier else fields.prompt_turns(asked)
    if _starts_with(answers, given):
        del answers[: len(given)]  # Preference data sets repeat the prompt in each answer.
    elif not earlier and answers[0].message["role"] != "assistant" and _repeats(given, answers):
        given = []
    if earlier:
        given = [turn._replace(is_scored=False) for turn in given]
    return read_chat(place, fields, given + answers)


def _conversation(place: str, fields: Fields, turns: list[Turn]) -> Chat:
    """Messages that stop before the assistant's last turn may have that turn in a column."""
    last = turns[-1].message if turns else {}
    asked = turns[:-1] if last == {"role": "assistant", "content": ""} else turns
    if not asked or asked[-1].message["role"] == "assistant":
        return read_chat(place, fields, turns)
    unread = fields.unread()
    name = next((each for each in _COMPLETIONS if each in unread), None)
    if name is None and (name := next((e for e in _REFERENCES if e in unread), None)):
        raise UsageError(
            f"its messages end without an answer, and it has {name}. Learn that with "
            f"--columns completion={name}, {IGNORE.format(name)}"
        )
    answers = _answer_turns(fields, name, is_chat=True) if name else None
    if answers is None:
        if not name and not any(key_of(each) in CALL_KEYS for each in unread):
            return read_chat(place, fields, turns)
        answers = _answer(fields.text(name) if name else "", _beside_answer(fields))
    return read_chat(place, fields, answers if _starts_with(answers, asked) else asked + answers)


def answer_columns(fields: Fields) -> list[str]:
    """Returns the unread columns that hold an answer's reasoning or calls."""
    thoughts = ("reasoning",) if fields.is_mapped("reasoning") else _THOUGHTS
    names = [name for name in fields.unread() if key_of(name) in (*thoughts, *CALL_KEYS)]
    values = {name: fields.get(name) for name in names}
    return [
        name
        for name, value in values.items()
        if not is_empty(value) and value != "[]" and as_flag(value) is None
    ]


def _beside_answer(fields: Fields) -> dict[str, Any]:
    """Returns those columns as the keys of a message."""
    return {key_of(name): fields.get(name) for name in answer_columns(fields)}


def _answer(text: str, beside: dict[str, Any]) -> list[Turn]:
    return read_turns([{"role": "assistant", "content": text} | beside])


def _starts_with(turns: list[Turn], start: list[Turn]) -> bool:
    return bool(start) and [e.message for e in turns[: len(start)]] == [e.message for e in start]


def _answer_turns(fields: Fields, name: str, is_chat: bool) -> list[Turn] | None:
    """Returns the completion's messages, or None if it is text."""
    value = fields.get(name)
    if not (messages := messages_in(value, name)):
        return read_turns(value) if is_chat and value in ([], "[]") else None
    turns = read_turns(messages)
    if is_chat or not isinstance(value, str) or turns[0].message["role"] == "assistant":
        return turns
    if _repeats(fields.prompt_turns(fields.layout[0]), turns):
        return turns
    return None  # The prompt asks for a dialogue, and the answer is one, written as JSON.


def _repeats(prompt: list[Turn], turns: list[Turn]) -> bool:
    return any(turn.message == prompt[-1].message for turn in turns)


def read_chat(place: str, fields: Fields, turns: list[Turn]) -> Chat:
    turns = fields.with_system(turns)
    first = next((index for index, turn in enumerate(turns) if turn.is_scored), 0)
    if first and not any(turn.message["content"].strip() for turn in turns[:first]):
        raise UsageError("every message before its first answer is empty")
    if key := next((turn.stray_key for turn in turns if turn.is_scored and turn.stray_key), ""):
        raise UsageError(
            f"an assistant's message has {key}, which would not be learned. Move that to content, "
            "reasoning_content or tool_calls, or to metadata if the assistant did not say it"
        )
    messages, is_scored = [e.message for e in turns], [e.is_scored for e in turns]
    return Chat(place, messages, is_scored, fields.tools(turns), fields.variables())


def _refuse_unlearned(fields: Fields, sample: Document | Pair | Chat) -> None:
    """Refuses a row with a column that may hold words of the assistant's which the sample lacks."""
    is_text = isinstance(sample, Document)
    if is_text and fields.is_mapped("text"):
        return
    ours = dict.fromkeys(CALL_KEYS, "tool_calls")
    if not fields.is_mapped("reasoning"):
        ours |= dict.fromkeys((*_THOUGHTS, *_NOTES), "reasoning")
    elif fields.own_name("reasoning"):
        ours["reasoning"] = "reasoning"
    if len(fields.layout) == 1:
        ours |= dict.fromkeys((*_COMPLETIONS, "answer") if is_text else _COMPLETIONS, "completion")
    for name, value in fields.unread().items():
        if key_of(name) not in ours or value == "[]" or not adds_to(_words_of(sample), value):
            continue
        meaning = ours[key_of(name)]
        if len(fields.layout) == 2 and name in _NOTES and not fields.is_mapped("reasoning"):
            way = f"If it is the assistant's, pass --columns reasoning={name}"
        elif is_text and meaning == "completion":
            way = f"If it answers the text, pass --columns prompt=text,completion={name}"
        else:
            way = f"Write it into the {'text' if is_text else 'messages'}"
        raise UsageError(
            f"it has {fields.own_name(name)}, which would not be learned. {way}, "
            + IGNORE.format(name)
        )


def refuse_media(fields: Fields) -> None:
    unread = fields.unread()
    if media := next((name for name in (*MEDIA, "pixel_values") if name in unread), None):
        raise UsageError(
            f"it has {media}, and only text is taken. Delete it, {IGNORE.format(media)}"
        )


def _refuse_unfollowed(fields: Fields, is_text: bool) -> None:
    """Refuses a row with a column that changes what it teaches, and that offload does not use."""
    unread = fields.unread()
    if not is_text:
        refuse_media(fields)
    if is_text and str(unread.get("label")).strip().lower() != "false":
        unread.pop("label", None)  # It is the text's class, as 0 and 1 are in IMDB.
    for name in _VERDICTS:
        verdict = unread.get(name)
        if as_flag(verdict) is False or str(verdict).strip().lower() in _BAD_WORDS:
            raise UsageError(
                f"its {name} is {verdict}, which marks an answer that should not be learned. "
                f"Delete such rows, {IGNORE.format(name)}"
            )
    preferences = [name for name in _PREFERENCES if name in unread]
    answer = fields.layout[-1]
    is_mapped = fields.is_mapped(answer) or fields.is_mapped("completion")
    is_chosen = is_mapped or any(
        unread[name] == fields.get(answer) for name in preferences if name.startswith("chosen")
    )
    if preferences and not is_chosen:
        raise UsageError(
            f"it has {listed(preferences)}. Learn from those with --method dpo, or name the one "
            f"column to learn, as in --columns {answer}={answer}"
        )


def _words_of(sample: Document | Pair | Chat) -> str:
    if isinstance(sample, Document):
        return sample.text
    return all_text((sample.as_chat() if isinstance(sample, Pair) else sample).messages)
