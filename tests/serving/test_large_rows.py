"""Huge rows, and very many, are answered or refused within the budget."""

import gzip
import json
import random
import subprocess
import sys
import tracemalloc

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from support.commands import invoke, python

from offload.base.errors import UsageError
from offload.cli import prompt_file
from offload.serving.prompt_rows import PromptFile
from offload.serving.row_files import Answers
from offload.training.data import parquet
from offload.training.data.row import RowLimit

LIMIT = RowLimit(1000, 50, 20_000)


def test_a_line_over_the_limit_is_an_error_row_until_the_limit_is_raised(
    llama, tmp_path, monkeypatch
):
    rows = [{"prompt": "a", "page": "é " * 3000}, {"prompt": "b", "list": [0] * 60}]
    lines = [json.dumps(each, ensure_ascii=False) for each in [*rows, {"prompt": "c,[{" * 30}]]
    (source := tmp_path / "in.jsonl").write_text("".join(f" {e}{' ' * 9}\n" for e in lines))
    words = "run", llama, "--prompts", source, "--output", (output := tmp_path / "out"), "-n", 1

    def run(limit):
        monkeypatch.setattr(prompt_file, "row_limit", lambda _: limit)
        assert invoke(*words).status == 0
        return [json.loads(each).get("error", {}).get("message") for each in output.open()]

    long, many, fine = run(LIMIT)
    assert ("limit of 1 kB" in long, "limit of 50 JSON values" in many, fine) == (True, True, None)
    assert run(RowLimit()) == [None] * 3
    assert run(LIMIT) == [None] * 3  # A line that is skipped has the digest of one that is read.


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps([{"prompt": "a"}, {"prompt": "b" * 2000}], indent=1)),
        ("a.json", json.dumps([{"prompt": "a"}, {"prompt": "b", "c": [[]] * 60}], indent=1)),
        ("a.csv", "prompt\n" + "a\n" * 900 + "b" * 2000),
        ("a.csv", "prompt,x,y\n" + ",".join(['"' + "b\n" * 200 + '"'] * 3)),
        ("a.tsv", "prompt\tx\na\tb\nc\t" + "d" * 2000),
    ],
    ids=range(5),
)
def test_a_file_with_a_row_over_the_limit_is_refused(name, text, tmp_path):
    (path := tmp_path / name).write_text(text)
    assert list(PromptFile(path))
    with pytest.raises(UsageError, match=r"line \d+: a row passes the limit"):
        list(PromptFile(path, limit=LIMIT))


def test_the_limit_is_on_a_row_and_not_on_the_file(tmp_path):
    (path := tmp_path / "a.tsv").write_text("prompt\tx\n" + 'a\t"b"\n' * 900)
    assert len(list(PromptFile(path, limit=LIMIT))) == 900


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("has_dictionary", [False, True])
def test_parquet_is_limited_by_its_pages(version, has_dictionary, tmp_path):
    rng, path = random.Random(0), tmp_path / "a.parquet"
    rows = [{"prompt": rng.randbytes(50).hex(), "list": [n]} for n in range(2000)]
    options = {"data_page_version": version, "use_dictionary": has_dictionary}
    options |= {"write_batch_size": 8, "data_page_size": 800, "dictionary_pagesize_limit": 800}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)
    assert [each.value for each in parquet.parquet_rows(path, LIMIT)] == rows
    rows[1500]["prompt"] = "x" * 30_000
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)
    with pytest.raises(UsageError, match="passes the limit of 20 kB"):
        next(parquet.parquet_rows(path, LIMIT))
    with pytest.raises(UsageError, match="row 1501: a row passes the limit"):
        list(parquet.parquet_rows(path, LIMIT._replace(page_bytes=10**6)))


def test_parquet_is_read_as_datasets_reads_it(tmp_path):
    features = datasets.Features({"a": datasets.List(datasets.Json()), "b": datasets.Json()})
    rows = [{"a": [{"x": None}, {"y": [1]}], "b": {"z": 2}}]
    datasets.Dataset.from_list(rows, features).to_parquet(path := tmp_path / "a.parquet")
    assert [each.value for each in parquet.parquet_rows(path, RowLimit())] == rows


def test_the_number_of_rows_costs_no_memory(tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n' * 20_000)
    tracemalloc.start()
    answers = Answers(tmp_path / "out", PromptFile(source))
    assert sum(1 for _ in answers.unanswered()) == 20_000
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    answers.close()
    assert held < 24 * 20_000  # less than a row's number, digest and offset


def write_huge(path):
    small, page = {"prompt": "a", "page": ""}, "x" * 10**8
    if path.name == "huge.parquet":
        table = pyarrow.Table.from_pylist([small, small | {"page": page * 3}])
        pyarrow.parquet.write_table(table, path)
    elif path.name == "large.parquet":  # just under the limit on pages
        table = pyarrow.Table.from_pylist([small, small | {"page": page[: 48 * 10**6]}])
        pyarrow.parquet.write_table(table, path, compression="zstd")
    elif path.name == "huge.csv":
        path.write_text(f"prompt,page\na,\na,{page}\n")
    elif path.name == "wide.csv":
        path.write_text("prompt,page\n" + f"a,😀{page[: 4 * 10**6]}\n" * 25)
    elif path.name == "cells.csv":
        path.write_text(f'messages\n"{[{"role": "user", "content": "a"}] * 100_000}"\n')
    elif path.name == "huge.json":
        path.write_text(json.dumps([small, small | {"page": [[]] * 10**7}]))
    elif path.name == "huge.jsonl.gz":
        path.write_bytes(gzip.compress(f'{{"prompt": "a"}}\n{{"prompt": "{page}"}}'.encode(), 1))
    elif path.name == "ids.jsonl":
        path.write_text(f"{json.dumps(small | {'id': page[: 4 * 10**6]})}\n" * 80)
    else:
        rows = [small, {"prompt": "😀" + page[: 4 * 10**6]}, small | {"page": [{}] * 140_000}]
        path.write_text("\n".join(map(json.dumps, rows * 3)))


PEAK = """
import atexit
from offload.cli.main import main
from offload.machine.system import peak_process_bytes
atexit.register(lambda: print(peak_process_bytes()))
main()
"""
ANSWERED = ("wide.csv", "huge.jsonl.gz", "ids.jsonl", "large.jsonl")
REFUSED = ("huge.parquet", "large.parquet", "huge.csv", "huge.json", "cells.csv")


@pytest.fixture(scope="module")
def budget(llama):
    """100 MB more than the least, which depends on the machine and its packages."""
    plan = python("-m", "offload", "plan", llama, "--gpu", 0, "--json")
    return json.loads(plan.out)["least_budget_bytes"] + 100 * 10**6


@pytest.mark.slow
@pytest.mark.parametrize("name", ANSWERED + REFUSED)
def test_the_process_stays_within_its_budget(name, budget, llama, tmp_path):
    write_huge(source := tmp_path / name)
    words = "run", llama, "--prompts", source, "--output", tmp_path / "out", "-n", 2, "--gpu", 0
    command = [sys.executable, "-c", PEAK, *map(str, words), "--ram", str(budget)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    for path in (source, tmp_path / "out"):
        path.unlink(missing_ok=True)
    assert int(done.stdout) <= budget
    assert done.returncode == (name in REFUSED)
