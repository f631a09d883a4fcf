"""Another library's error keeps its cause when it is quoted in one of ours."""

import json
import sys

import pydantic
import pytest
from support.tiny import write_tiny

import offload
from offload.base.errors import one_line
from offload.benchmarking import engines
from offload.benchmarking.job import Job


def caused(error, cause=None, context=None):
    error.__context__ = context
    if cause:
        error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (ValueError("Bad field 'n':\n    expected int.\n"), "Bad field 'n': expected int"),
        (KeyError("rope_type"), "the key 'rope_type' is missing"),
        (KeyError("This key was not found."), "This key was not found"),
        (MemoryError(), "MemoryError"),
        (
            caused(OSError("Cannot load."), caused(TypeError(), ValueError("x"))),
            "Cannot load: TypeError: x",
        ),
        (caused(OSError("Cannot load: no file"), ValueError("no file")), "Cannot load: no file"),
        (caused(OSError("Cannot load:"), context=ValueError("no file")), "Cannot load: no file"),
        (caused(OSError("No file"), context=KeyError("cached")), "No file"),
        (caused(offload.CheckpointError("Ours says why."), KeyError("x")), "Ours says why"),
        (RuntimeError("CUDA error: bad\nFor debugging consider passing X=1"), "CUDA error: bad"),
    ],
)
def test_the_cause_is_in_the_line(error, line):
    assert one_line(error) == line


def test_each_error_of_a_group_or_a_validation_is_named():
    assert one_line(ExceptionGroup("Two", [OSError("a1"), OSError("b2")])).endswith("a1: b2")
    with pytest.raises(pydantic.ValidationError) as raised:
        pydantic.create_model("Row", size=(int, ...), name=(str, ...))(size="big")
    line = one_line(raised.value)
    assert ("valid integer" in line, "name Field required" in line) == (True, True)


def test_a_long_error_keeps_both_ends():
    line = one_line(ValueError("Compiling failed:\n" + "some source\n" * 1000 + "no such type"))
    assert line.startswith("Compiling failed")
    assert line.endswith("no such type")
    assert len(line) < 1000


def test_causes_in_a_circle_end():
    first, second = OSError("first"), OSError("second")
    assert one_line(caused(first, caused(second, first))) == "first: second"


def test_a_bad_config_says_what_is_wrong(tmp_path):
    write_tiny(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"hidden_size": "wide"}))
    with pytest.raises(offload.CheckpointError, match=r"hidden_size.*expected int.*wide"):
        offload.plan(tmp_path)


def test_a_worker_that_fails_gives_its_whole_error(tmp_path):
    program = tmp_path / "llama-bench"
    program.write_text(f"#!{sys.executable}\nraise ValueError('the cause\\nand some advice')\n")
    program.chmod(0o700)
    job = Job("llama.cpp", "model.gguf", [1], 0, 1, None, "float32", 1)
    with pytest.raises(offload.OffloadError, match=r"^ValueError: the cause and some advice$"):
        engines.measure(job, [str(program)])
