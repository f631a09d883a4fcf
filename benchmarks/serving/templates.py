"""Counts the chat templates whose calls round-trip through the server, and that train right.

    python -m benchmarks.serving.templates [FOLDER ...] [--json]

It takes the templates that TRL carries, and the .jinja files in each folder, such as
models/templates in llama.cpp's source. Those for speech and translation, which take no ordinary
chat, are listed and not counted. The checks are in tests/support/templates.py. It needs the `dev`
extra.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from support import templates

CHECKS = {
    "round trip": templates.check_calls,
    "every message": lambda _, service: templates.check_messages_arrive(service),
    "training": templates.check_all_training,
}


def count(sources: dict[str, str]) -> dict[str, Any]:
    chats = {name: each for name, each in sources.items() if templates.takes_chats(each)}
    failures: dict[str, dict[str, str]] = {check: {} for check in CHECKS}
    for name, source in chats.items():
        service = templates.make_service(source)
        for check, run in CHECKS.items():
            try:
                run(source, service)
            except Exception as error:
                failures[check][name] = str(error)[:200]
    with_calls = {name for name, each in chats.items() if templates.renders_calls(each)}
    return {
        "templates": len(chats),
        "left out": sorted(sources.keys() - chats.keys()),
        "render a call": len(with_calls),
        "of those round-trip": len(with_calls - failures["round trip"].keys()),
        **{check: len(chats) - len(failed) for check, failed in failures.items()},
        "failures": failures,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    results = {"TRL": count(templates.trl_templates())}
    for folder in arguments.folders:
        paths = sorted(folder.glob("*.jinja"))
        results[str(folder)] = count({path.stem: path.read_text() for path in paths})
    if arguments.json:
        print(json.dumps(results))
        return
    for name, result in results.items():
        print(name, *(f"{key}: {value}" for key, value in result.items()), sep="\n  ")


if __name__ == "__main__":
    main()
