"""A flag means the same in every verb."""

import re
import shlex
from collections import defaultdict

import pytest
import typer
from support.commands import invoke

from offload.cli.main import app

VERBS = typer.main.get_command(app).commands


def options(verb):
    return [each for each in VERBS[verb].params if each.param_type_name == "option"]


def test_a_name_has_one_short_form_and_one_type():
    seen, long_names = defaultdict(set), defaultdict(set)
    for verb in VERBS:
        for option in options(verb):
            kind = option.type_descriptor.annotation
            seen[max(option.opts, key=len)].add((frozenset(option.opts), kind))
            for name in option.opts:
                long_names[name].add(max(option.opts, key=len))
    # `bench` takes several budgets, `merge` only one adapter, and `finetune` a Hub id as its data.
    differing = [name for name, forms in seen.items() if len(forms) > 1]
    assert differing == ["--ram", "--adapter", "--data"]
    assert all(len(names) == 1 for names in long_names.values())


def test_what_run_loads_can_be_served_and_planned():
    run, serve, plan = ({each.name for each in options(verb)} for verb in ("run", "serve", "plan"))
    assert run - serve == {"chat", "image", "history", "prompts", "output", "columns", "encoding"}
    panels = ("Memory", "Model", "Speed")
    assert {each.name for each in options("run") if each.rich_help_panel in panels} <= plan


@pytest.mark.parametrize("verb", VERBS)
def test_help_has_examples_whose_flags_exist(verb):
    examples = re.findall(rf"^ +(?:torchrun .*)?offload {verb}\b(.*)", VERBS[verb].help, re.M)
    shown, known = invoke(verb, "--help").out, {n for each in options(verb) for n in each.opts}
    assert "<bool>" not in shown
    assert examples
    assert f"offload {verb}" in shown.partition("Example")[2]
    assert {"--json", "--verbose"} <= known
    for example in examples:
        assert {word for word in shlex.split(example) if word.startswith("-")} <= known
