import re
import runpy
from pathlib import Path

import pytest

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


def test_the_harness_scores_as_it_does_transformers_model(from_hub):
    lm_eval = pytest.importorskip("lm_eval", reason="it is large, so the dev extra leaves it out")
    example = runpy.run_path(str(ROOT / "examples/evaluate.py"))
    arguments = {"pretrained": from_hub(SMALL), "dtype": "float32"}
    plain = lm_eval.simple_evaluate("hf", arguments, [example["OWN_TASK"]], device="cpu")
    ours, theirs = (
        [score for sample in each["samples"]["capitals"] for score, _ in sample["filtered_resps"]]
        for each in (example["evaluate"]([]), plain)
    )
    assert ours == pytest.approx(theirs, abs=0.3)  # which allows for bfloat16
