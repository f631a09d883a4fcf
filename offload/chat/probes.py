"""Messages whose every part is a sentinel: a word that no template writes by itself.

What a template writes around the sentinels is its format, and a missing one was dropped.
"""

from typing import Any

from offload.chat.messages import Message, Tool, tool_call

USER, LATER_USER, RESULT = "zquserzq", "zqlaterzq", "zqresultzq"
CONTENT, REASONING = "zqcontentzq", "zqreasoningzq"
NAMES = ("zqtoolazq", "zqtoolbzq")
CALL_IDS = ("zqcallazq", "zqcallbzq")  # Mistral's templates insist on nine characters.
KEYS = ("zqkeyazq", "zqkeybzq")
NUMBER = 90817
STRING = "zqstringzq"

QUESTION: Message = {"role": "user", "content": USER}
TOOLS: list[Tool] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "integer", "description": "A key."} for key in KEYS},
                "required": [KEYS[0]],
            },
        },
    }
    for name in NAMES
]


def reply(
    has_reasoning: bool = False,
    has_content: bool = False,
    calls: int = 0,
    arguments: dict[str, Any] | None = None,
) -> Message:
    """Returns an assistant's message with up to two calls, which by default have one argument."""
    message: Message = {"role": "assistant", "content": CONTENT if has_content else ""}
    if has_reasoning:
        message["reasoning_content"] = REASONING
    if calls:
        arguments = {KEYS[0]: NUMBER} if arguments is None else arguments
        message["tool_calls"] = [tool_call(NAMES[i], arguments, CALL_IDS[i]) for i in range(calls)]
    return message


def result() -> Message:
    """Returns a tool's answer to the first call of `reply`."""
    return {"role": "tool", "content": RESULT, "name": NAMES[0], "tool_call_id": CALL_IDS[0]}
