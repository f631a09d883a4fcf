"""What the chat's messages and commands do."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from offload.base.errors import UsageError
from offload.chat.image_marks import text_of
from offload.chat.images.files import read_image
from offload.chat.messages import Message
from offload.cli.chat.keyboard import Keyboard
from offload.cli.chat.saved import ChatFile, read_chat, write_chat
from offload.cli.chat.syntax import COMMANDS, Call, parse_path
from offload.cli.output import note, spelled_out
from offload.cli.responder import Responder

if TYPE_CHECKING:
    from offload.decoding.conversation import Reply

_REPLAYED_MESSAGES, _REPLAYED_CHARACTERS = 4, 600  # what `/load` shows of a chat's end


class Chat:
    """Carries out what the user enters."""

    def __init__(self, responder: Responder, keyboard: Keyboard, model_name: str) -> None:
        self._responder, self._conversation = responder, responder.conversation
        self._keyboard, self._model_name = keyboard, model_name
        self._file: ChatFile | None = None  # the file that `/save` may replace without a `!`
        self._retries = 0
        self.has_ended = False

    def ask(self, text: str) -> None:
        self._answering(lambda: self._responder.answer(text))

    def run(self, call: Call) -> None:
        without_argument = {
            "help": self._help,
            "undo": self._undo,
            "reset": self._reset,
            "exit": self._exit,
        }
        with_argument: dict[str, Callable[[str], None]] = {
            "system": self._system,
            "image": self._image,
            "retry": self._retry,
            "save": self._save,
            "save!": lambda name: self._save(name, overwrites=True),
            "load": self._load,
        }
        if call.name in with_argument:
            with_argument[call.name](call.argument)
        else:
            without_argument[call.name]()

    def _answering(self, answer: Callable[[], "Reply"]) -> "Reply | None":
        """Returns the reply, or None if Ctrl-C stopped it."""
        turns = self._conversation.turns
        try:
            with self._keyboard.stopping_with(self._conversation.stop):
                reply = answer()
            if reply.finish_reason != "cancelled":
                return reply
        except KeyboardInterrupt:
            if not self._keyboard.is_typed or self._conversation.turns is turns:
                raise
            note("")
        note("Stopped. The question is kept: /retry answers it again, /undo takes it back.")
        return None

    def _help(self) -> None:
        rows = [(each.usage, each.help) for each in COMMANDS.values()]
        rows += [("//TEXT", "Send /TEXT to the model"), ("", ""), *self._keyboard.keys]
        width = max(len(name) for name, _ in rows)
        note("\n".join(f"  {name:{width}}  {meaning}".rstrip() for name, meaning in rows).rstrip())

    def _system(self, text: str) -> None:
        if text:
            self._conversation.restore(None if text == "-" else text, self._conversation.turns)
        if not (system := self._conversation.system):
            note("There is no system prompt, apart from any that the chat template adds.")
        else:
            note("The system prompt is set." if text else spelled_out(system))

    def _image(self, name: str) -> None:
        self._conversation.attach([read_image(path := parse_path(name))])
        note(spelled_out(f"{path} goes with the next question."))

    def _retry(self, temperature: str) -> None:
        sampling = self._responder.sampling
        if temperature:
            sampling = replace(sampling, temperature=_parse_temperature(temperature))
        self._retries += 1
        if sampling.seed is not None:  # The same seed would give the same answer.
            sampling = replace(sampling, seed=sampling.seed + self._retries)
        before = self._conversation.turns
        reply = self._answering(lambda: self._responder.retry(sampling))
        if reply and not sampling.temperature and self._conversation.turns == before:
            note("That is the same answer. A higher temperature varies it, as in /retry 0.8.")

    def _undo(self) -> None:
        if (last := self._conversation.last_question()) is None:
            raise UsageError("There is no question to take back.")
        self._conversation.restore(self._conversation.system, self._conversation.turns[:last])
        note("The last question is taken back.")

    def _reset(self) -> None:
        self._conversation.reset()
        self._file, self._retries = None, 0
        if self._keyboard.is_typed:
            note("This is a new chat.")

    def _save(self, name: str, overwrites: bool = False) -> None:
        if name:
            path = parse_path(name)
        elif self._file:
            path = self._file.path
        else:
            raise UsageError("This chat has no file yet. Write it as /save FILE.")
        is_own = self._file is not None and self._file == ChatFile.at(path)
        messages = self._conversation.messages
        try:
            write_chat(path, self._model_name, messages, replaces=overwrites or is_own)
        except FileExistsError:
            has_changed = self._file and self._file.path == path.resolve()
            reason = "has changed since this chat last used it" if has_changed else "exists"
            raise UsageError(
                f"{path} {reason}. Choose another name, or replace it with /save! {path}"
            ) from None
        self._file = ChatFile.at(path)
        note(spelled_out(f"Saved {_count(messages)} to {path}."))

    def _load(self, name: str) -> None:
        file = ChatFile.at(path := parse_path(name))
        system, turns, is_ours = read_chat(path)
        if system is None and not is_ours:
            system = self._conversation.system
        self._conversation.restore(system, turns)
        self._file = file if is_ours else None
        self._keyboard.remember([text_of(each, "") for each in turns if each["role"] == "user"])
        if self._keyboard.is_typed:
            for message in turns[-_REPLAYED_MESSAGES:]:
                note(_excerpt(message))
        is_open = bool(turns) and turns[-1]["role"] == "user"
        advice = " /retry answers the last." if is_open else ""
        note(spelled_out(f"Loaded {_count(self._conversation.messages)} from {path}.{advice}"))

    def _exit(self) -> None:
        self.has_ended = True


def _parse_temperature(text: str) -> float:
    try:
        temperature = float(text)
    except ValueError:
        temperature = math.nan
    if not 0 <= temperature < math.inf:
        raise UsageError(f"/retry takes a temperature such as 0.8, not {text[:40]!r}.")
    return temperature


def _count(messages: list[Message]) -> str:
    return "1 message" if len(messages) == 1 else f"{len(messages)} messages"


def _excerpt(message: Message) -> str:
    text = text_of(message, "[image] ").strip()
    if len(text) > _REPLAYED_CHARACTERS:
        text = f"{text[:_REPLAYED_CHARACTERS]} [...]"
    start = {"user": ">>> ", "assistant": ""}.get(message["role"], f"{message['role']}: ")
    return spelled_out(f"{start}{text}") + ("" if message["role"] == "user" else "\n")
