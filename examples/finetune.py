"""Teaches a small model which of Python's modules a line of documentation is from.

All of its weights are trained, in about half of the memory that their AdamW state takes. Plain
transformers then scores the model before and after, on lines that it has not seen.
"""

import ast
import importlib.util
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import pipeline

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODULES = ("mailbox", "logging", "tarfile", "ipaddress", "threading", "tkinter", "doctest")
LINES_EACH, HELD_OUT = 45, 60


def first_lines(module: str) -> list[str]:
    source = Path(importlib.util.find_spec(module).origin).read_text()
    kinds = ast.FunctionDef | ast.ClassDef
    texts = (
        ast.get_docstring(node) for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)
    )
    return sorted({text.splitlines()[0] for text in texts if text})


def accuracy(model: str, chats: list[list[dict[str, str]]]) -> float:
    answer = pipeline("text-generation", model, dtype="float32", max_new_tokens=6, do_sample=False)
    replies = (answer(chat[:-1])[0]["generated_text"][-1]["content"] for chat in chats)
    right = sum(chat[-1]["content"] in reply for chat, reply in zip(chats, replies, strict=True))
    return right / len(chats)


def make_chats() -> list[list[dict[str, str]]]:
    rng = random.Random(0)
    chats = []
    for module in MODULES:
        lines = first_lines(module)
        for line in rng.sample(lines, min(LINES_EACH, len(lines))):
            turns = {
                "system": f"Answer with one of: {', '.join(MODULES)}.",
                "user": line,
                "assistant": module,
            }
            chats.append([{"role": role, "content": text} for role, text in turns.items()])
    rng.shuffle(chats)
    return chats


def main() -> None:
    chats = make_chats()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        data, tuned = Path(folder, "train.jsonl"), f"{folder}/tuned"
        data.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats[HELD_OUT:]))
        flags = ["--data", data, "--output", tuned, "--ram", "1.2GB"]
        flags += ["--batch-size", "8", "--lr", "1e-4"]
        subprocess.run([sys.executable, "-m", "offload", "finetune", NAME, *flags], check=True)
        before, after = (accuracy(model, chats[:HELD_OUT]) for model in (NAME, tuned))
    print(f"Right on {HELD_OUT} held-out lines: {before:.0%} before, {after:.0%} after")


if __name__ == "__main__":
    main()
