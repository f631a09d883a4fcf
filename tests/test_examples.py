import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
from support.commands import invoke

ROOT = Path(__file__).parent.parent
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = {
    "demo.py": (SMALL, r"(?s)269 MB of weights.*Budget 90 MB.*Predicted.*sky.*tokens at"),
    "translate.py": ("google-t5/t5-small", "Das Haus ist klein"),
    "wrap_module.py": (None, r"(?s)same answer: True.*RAM: .* of the 120 MB allowed"),
}


OWN_TESTS = {"evaluate.py"}
TOO_SLOW = {"finetune.py"}  # minutes; the benchmarks have its result


@pytest.mark.parametrize(
    "path",
    sorted(e for e in (ROOT / "examples").glob("*.py") if e.name not in TOO_SLOW | OWN_TESTS),
    ids=lambda path: path.name,
)
def test_example(path, from_hub, capsys):
    model, expected = EXAMPLES[path.name]
    if model:
        from_hub(model)
    runpy.run_path(str(path))
    assert re.search(expected, capsys.readouterr().out)


def test_the_readme_python_on_a_smaller_model(from_hub, capsys):
    [code] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())
    exec(code.replace("HuggingFaceTB/SmolLM2-1.7B-Instruct", from_hub(SMALL)), {})
    assert "Paris" in capsys.readouterr().out


def test_the_readme_fine_tunes_on_a_file_in_the_clone(from_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    [line] = re.findall(r"(?m)^offload finetune \S+ (.*)", (ROOT / "README.md").read_text())
    words = shlex.split(line)
    flags = dict(zip(words[::2], words[1::2], strict=True))
    rows = Path(flags["--data"]).read_text().splitlines()
    answers = [json.loads(row)["messages"][-1]["content"] for row in rows]
    data, output = ("--data", flags["--data"]), ("--output", tmp_path / "tuned")
    outcome = invoke("finetune", from_hub(SMALL), *data, *output, "--dry-run")
    assert outcome.status == 0, outcome.err
    assert any(f"⟦{answer}" in outcome.out + outcome.err for answer in answers)


@pytest.mark.slow
def test_the_harness_scores_as_it_does_transformers_model(from_hub):
    import lm_eval  # `make test-all` installs it. Without it, this test fails.

    example = runpy.run_path(str(ROOT / "examples/evaluate.py"))
    arguments = {"pretrained": from_hub(SMALL), "dtype": "float32"}
    plain = lm_eval.simple_evaluate("hf", arguments, [example["OWN_TASK"]], device="cpu")
    ours, theirs = (
        [score for sample in each["samples"]["capitals"] for score, _ in sample["filtered_resps"]]
        for each in (example["evaluate"]([]), plain)
    )
    assert ours == pytest.approx(theirs, abs=0.3)  # which allows for bfloat16
