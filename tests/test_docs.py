"""The docs' examples run, and what the docs point to exists."""

import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import typer
from support.commands import invoke
from support.loras import write_lora
from support.tiny import token_ids
from support.training import batch

import offload
from offload.cli.main import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "benchmarks/README.md")]
PAGES += sorted((ROOT / "docs").glob("*.md"))
VERBS = typer.main.get_command(app).commands
# test_examples.py runs the README's Python, and serving/ that of the client.
WITH_PYTHON = [
    e for e in PAGES if "```python" in e.read_text() and e.stem not in ("README", "serving")
]
NEEDS_MORE = re.compile(
    r"cuda|gpu=\"|--(gpu|cxl|against|mirror|scratch|remove)|ollama:|^offload (serve|probe|bench$)"
)


def each_page(pages=PAGES):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def commands(page):
    """Returns the page's `offload` commands, without comments and the parts in brackets."""
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    lines = (re.sub(r"\s+#.*| \[[^]]*]", "", line) for line in lines)
    return [line for line in lines if line.startswith("offload ")]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@each_page()
def test_links_and_paths_exist(page):
    for path, anchor in re.findall(r"]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    folders = "offload", "csrc", "tests", "benchmarks", "examples"
    sources = [each.as_posix() for folder in folders for each in (ROOT / folder).rglob("*.*")]
    for path in re.findall(r"`(\w+/[\w/]+\.(?:py|h|cpp))`", page.read_text()):
        assert any(each.endswith(f"/{path}") for each in sources), path


@each_page([ROOT / "CONTRIBUTING.md", ROOT / "benchmarks/README.md", ROOT / "docs/benchmarks.md"])
def test_the_benchmarks_that_are_named_exist(page):
    groups = "|".join(each.parent.name for each in ROOT.glob("benchmarks/*/__init__.py"))
    for group, name in re.findall(
        rf"(?:benchmarks\.|`)({groups})\.(?!py|md)(\w+)", page.read_text()
    ):
        assert (ROOT / f"benchmarks/{group}/{name}.py").exists(), f"{group}.{name}"


@each_page()
def test_commands_have_the_flags_that_they_are_given(page):
    for _, verb, *words in map(shlex.split, commands(page)):
        known = {name for each in VERBS[verb].params for name in each.opts}
        assert {word for word in words if word.startswith("-")} <= known


@each_page(WITH_PYTHON)
def test_the_python_runs(page, llama, request, tmp_path, monkeypatch):
    """In order, on a tiny model."""
    monkeypatch.chdir(tmp_path)
    name = request.getfixturevalue("mixture")[0] if page.stem == "experts" else llama
    given = SimpleNamespace(name=name, ids=token_ids(), batch=batch(0), batches=[batch(0)])
    given.offload, given.torch, given.model = offload, torch, offload.load(name, train=True)
    if page.stem == "neurons":
        Path("smol.profile").symlink_to(request.getfixturevalue("profile"))
    for code in blocks(page, "python"):
        code = re.sub(r'"unsloth/.*?"', "name", code).replace("/nvme/tmp", str(tmp_path))
        code = re.sub(r"max_new_tokens=\d+", "max_new_tokens=4", code)
        lines = [line for line in code.splitlines() if not NEEDS_MORE.search(line)]
        exec("\n".join(lines), vars(given))
    assert offload.stats(given.model).weight_bytes


@pytest.mark.slow
@pytest.mark.timeout(1800)
@each_page([each for each in PAGES if commands(each)])
def test_the_commands_run(page, llama, mixture, tmp_path, monkeypatch):
    """In order, on a tiny model. Those that need a GPU, a peer or another drive are left out."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("text.txt").write_text("The sky is blue, and the sea is green. " * 200)
    Path("chats.jsonl").write_text('{"prompt": "Why?", "completion": "So."}\n' * 8)
    Path("export.csv").write_text("prompt,completion\n" + "Café?,Oui.\n" * 8, "cp1252")
    Path("fragen.csv").write_text("Nr,Frage,Antwort\n1,Warum?,Darum.\n2,Wie?,So.\n")
    Path("chatml.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    for name in ("in.jsonl", "IN.jsonl", "agent.jsonl"):
        Path(name).write_text('{"prompt": "Why?", "max_tokens": 3}\n')
    write_lora(llama, tmp_path / "tuned-sql", 0)
    assert invoke("probe", "--save", "mine.json").status == 0
    for line in commands(page):
        if NEEDS_MORE.search(line):
            continue
        model = mixture[0] if "--expert-profile" in line else llama
        line = re.sub(r"MODEL|\S+\.gguf|(HuggingFaceTB|Qwen|unsloth|ORG)/\S+", str(model), line)
        line = re.sub(r" < \S+| --ctx-size \d+", "", line.replace("--data FILE", "--data text.txt"))
        line = line.replace("~/", f"{tmp_path}/")
        words = shlex.split(re.sub(r"--ram \S+", "--ram 8GB", line))[1:]
        if words[0] in ("run", "bench"):
            words += ["-n", 4]
        outcome = invoke(*words, stdin=b"Why?")
        assert outcome.status == 0, f"{line}\n{outcome.err}"
