"""Works out how many reads of experts `ngram` can save on an edit, by replaying its routing.

    python -m benchmarks.experts.chains MODEL [--share 0.42]

The answer and its routing are recorded once. A rejected draft token is given the routing that the
same token last had. The oracle knows where each chain goes wrong, and ends it there.
"""

import argparse
from collections.abc import Callable, Iterator

import numpy
import torch

import offload
from benchmarks.common.answers import EDIT, encode
from benchmarks.decoding.speculation import NEW_TOKENS
from benchmarks.experts.replay import Call, ours, recording
from offload.decoding.speculation.drafter import TreeRequest
from offload.decoding.speculation.ngrams import NgramDrafter
from offload.decoding.speculation.tree import Node, Odds, ranked

# Each takes a chain and how many of its nodes are right, and returns how many a pass checks.
Rule = Callable[[list[Node], int], int]
RULES: dict[str, Rule] = {
    "Plain": lambda chain, right: 1,
    "Chains of 4": lambda chain, right: 4,
    "Chains of 16": lambda chain, right: 16,
    "Tokens with even odds": lambda chain, right: sum(each.chance >= 0.5 for each in chain),
    "The oracle": lambda chain, right: right,
}


def record(path: str, prompt: list[int]) -> tuple[list[int], list[Call]]:
    """Returns the text, and for each layer the routing of all its tokens but the last."""
    model = offload.load(path, gpu=0, fuse=False, expert_profile="off", draft="none")
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    with recording() as calls:
        text = model.generate(torch.tensor([prompt]), do_sample=False, **lengths)[0].tolist()
    layers = {call.numbers.start: call.numbers for call in calls}.values()
    rows = ([call.chosen for call in calls if call.numbers == each] for each in layers)
    return text, [*map(Call, layers, map(numpy.concatenate, rows))]


def passes(text: list[int], start: int, rule: Rule) -> Iterator[list[int]]:
    """Yields for each pass the places in the text whose routing its tokens have."""
    drafter, odds, place = NgramDrafter(), Odds(), start
    drafter.begin(text[: start + 1])
    while place < len(text) - 1:
        root = Node(text[place])
        drafter.grow(root, TreeRequest(odds, None, len(text) - place - 2, True, 0))  # type: ignore[arg-type]
        chain = ranked(root, is_chain=True)
        right = next((n for n, e in enumerate(chain) if e.token != text[place + n]), len(chain))
        checked = chain[: rule(chain, right)]
        latest = {token: index for index, token in enumerate(text[: place + 1])}
        yield [place + n if n < right else latest[e.token] for n, e in enumerate(checked)]
        for node in checked[:right]:
            place += 1
            odds.learn(node, text[place])
            drafter.append(text[place])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--share", type=float, default=0.42, help="of the experts that RAM holds")
    options = parser.parse_args()
    [prompt] = encode(options.model, [EDIT])
    text, layers = record(options.model, prompt)
    slots, count = round(options.share * layers[-1].numbers.stop), NEW_TOKENS - 1
    print("| For each token of the answer | Passes | Experts used | Experts read |")
    print("|---" * 4 + "|")
    for name, rule in RULES.items():
        groups = [[*range(len(prompt))], *passes(text, len(prompt), rule)]
        calls = [Call(each.numbers, each.chosen[group]) for group in groups for each in layers]
        used = sum(len(call.experts) for call in calls[len(layers) :])
        read = sum([*ours(calls, slots)][len(layers) :])
        figures = f"{(len(groups) - 1) / count:.2f} | {used / count:.0f} | {read / count:.0f}"
        print(f"| {name} | {figures} |")


if __name__ == "__main__":
    main()
