"""An option is declared once, and the API, the flags and the fingerprints follow from that."""

import inspect
from dataclasses import replace
from pathlib import Path

import pytest
import typer
from support.commands import python

import offload
from offload.cli.answering import AnswerFlags
from offload.cli.batch_origin import origin_of
from offload.cli.main import app
from offload.config import DECLARED, Effect, Options
from offload.engine.runtime import runtime_of
from offload.loading.inspection import inspect_model

FLAGGED = [name for name, option in DECLARED.items() if option.flag]
NEW_OPTION = """    wings: int | None = _option(
        "Makes it fly.", CHANGED, Flag(DECODING, "Speed", "To fly.", kind=int | None)
    )
"""


@pytest.mark.parametrize("name", ["load", "plan", "load_tokenizer", "wrap"])
def test_signatures_and_help_show_the_options(name):
    function = getattr(offload, name)
    parameters, shown = inspect.signature(function).parameters, " ".join(function.__doc__.split())
    expected = {k: option for k, option in DECLARED.items() if name != "wrap" or option.for_wrap}
    assert parameters.keys() - {"model", "module", "machine", "keywords"} == expected.keys()
    for key, option in expected.items():
        assert parameters[key].default == option.default
        assert not isinstance(parameters[key].annotation, str)
        assert f"{key}: {option.help}" in shown


def test_run_and_serve_have_every_flag():
    for verb in ("run", "serve"):
        flags = {each.name: each for each in typer.main.get_command(app).commands[verb].params}
        for name in FLAGGED:
            declared = DECLARED[name].flag
            assert (flags[name].help, flags[name].rich_help_panel) == (
                declared.help,
                declared.heading,
            )


def test_the_reference_names_every_option():
    reference = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    assert [name for name in DECLARED if f"`{name}`" not in reference] == []


def test_a_batch_resumes_across_only_the_options_that_keep_its_answers(llama):
    inspection = inspect_model(llama, Options(gpu=0))

    def digest(**given):
        return origin_of(
            replace(inspection, options=Options(**given)), AnswerFlags(), 8, {}
        ).settings

    values = {"threads": 3, "ctx_size": 3, "sparsity": 0.5, "fuse": False, "image_pixels": 3}
    for name in FLAGGED:
        if (effect := DECLARED[name].effect) is not Effect.BY_FILES:
            differs = digest(**{name: values.get(name, "other")}) != digest()
            assert differs == (effect is Effect.CHANGED), name


def test_the_files_that_flags_name_are_those_that_a_batch_identifies():
    """cli/batch_origin.py must be told how to read the files of any other."""
    by_files = {name for name in FLAGGED if DECLARED[name].effect is Effect.BY_FILES}
    assert by_files == {"adapter", "profile", "config", "revision", "mmproj"}


def test_one_declaration_adds_an_option_everywhere(llama, tmp_path):
    source = Path(offload.__file__).with_name("config.py").read_text()
    last = "    # The keywords that are no option."
    (tmp_path / "config.py").write_text(source.replace(last, NEW_OPTION + last))
    script = f"""
import importlib.util, inspect, sys, offload
spec = importlib.util.spec_from_file_location("offload.config", {str(tmp_path / "config.py")!r})
sys.modules["offload.config"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["offload.config"])
import typer
from offload.cli.main import app
assert "torch" not in sys.modules
for name, verb in typer.main.get_command(app).commands.items():
    takes_it = "wings" in [each.name for each in verb.params]
    assert takes_it == (name in ("run", "serve", "plan", "bench")), name
assert "wings" in inspect.signature(offload.plan).parameters
assert "wings: Makes it fly." in offload.load.__doc__
from offload.config import Effect
from offload.engine.runtime import runtime_of
options = runtime_of(offload.load({str(llama)!r}, gpu=0, wings=2)).settings.options
print(options.given(Effect.CHANGED))
"""
    result = python("-c", script)
    assert result.out == "{'wings': 2}\n", result.err


def test_plan_takes_an_adapter(llama, tmp_path):
    peft = pytest.importorskip("peft")
    base = offload.load(llama, quantize="q8_0")
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    planned = offload.plan(llama, adapter=tmp_path)
    assert planned.weight_bytes == offload.plan(llama, quantize="q8_0").weight_bytes
    assert planned.weight_bytes < offload.plan(llama).weight_bytes


def test_plan_takes_every_default_of_load(llama):
    parameters = inspect.signature(offload.load).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert offload.plan(llama, **defaults).weight_bytes == offload.plan(llama).weight_bytes


def test_offload_folder_means_scratch(llama, tmp_path):
    for others in ({}, {"scratch": str(tmp_path)}):
        model = offload.load(llama, offload_folder=tmp_path, **others)
        assert runtime_of(model).settings.scratch.folders == (tmp_path.resolve(),)
    with pytest.raises(offload.OffloadError, match="another name for `scratch`"):
        offload.load(llama, offload_folder=tmp_path, scratch=tmp_path / "other")


def test_wrap_refuses_the_options_of_checkpoints():
    with pytest.raises(TypeError, match="'quantize'"):
        offload.wrap(None, quantize="q8_0")
