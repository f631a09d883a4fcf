"""The kept scan of transformers' models. A small package of that name stands in where it can."""

import importlib
import json
import os
import stat
import sys
from unittest import mock

import pytest
from support.commands import python

from offload.integrations.import_table import remembering_scans

SCANNER = """
from pathlib import Path
scans = []
def define_import_structure(path, prefix=None):
    scans.append(path)
    files = sorted(Path(path).glob("*.py"))
    return {frozenset({"torch"}): {f"{prefix}.{e.stem}": set(e.read_text().split()) for e in files}}
"""
PACKAGE = """
from pathlib import Path
from .utils import import_utils, later
table = import_utils.define_import_structure(Path(__file__).parent / "models", prefix="models")
"""
SHOW_TABLES = """
import contextlib, json, sys
from offload.integrations.import_table import remembering_scans
with remembering_scans() if sys.argv[1] == "kept" else contextlib.nullcontext():
    import transformers.models
from transformers.utils import import_utils
tables = [[e._class_to_module, sorted(e._modules), sorted(e._object_missing_backend)]
          for e in (transformers, transformers.models)]
scanned = import_utils.create_import_structure_from_path.cache_info().currsize
print(json.dumps([tables, scanned]))
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    files = {"__init__.py": PACKAGE, "utils/import_utils.py": SCANNER, "utils/later.py": ""}
    for name, text in (files | {"models/a.py": "A B"}).items():
        (path := tmp_path / "transformers" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "transformers"


def import_afresh():
    """Returns the names in the table, and whether they were scanned."""
    others = {k: v for k, v in sys.modules.items() if k.partition(".")[0] != "transformers"}
    finders = list(sys.meta_path)
    with mock.patch.dict(sys.modules, others, clear=True), remembering_scans():
        module = importlib.import_module("transformers")
    assert sys.meta_path == finders
    assert module.import_utils.define_import_structure.__name__ == "define_import_structure"
    return module.table[frozenset({"torch"})], bool(module.import_utils.scans)


def test_a_scan_is_made_once_and_again_after_a_change(package):
    assert import_afresh() == ({"models.a": {"A", "B"}}, True)
    assert import_afresh() == ({"models.a": {"A", "B"}}, False)
    (package / "models/b.py").write_text("C")
    assert import_afresh() == ({"models.a": {"A", "B"}, "models.b": {"C"}}, True)
    for count in range(2, 7):
        (package / "models/b.py").write_text("D" * count)
        assert import_afresh()[0]["models.b"] == {"D" * count}
    kept = list((package.parent / "cache/imports").iterdir())
    assert [stat.S_IMODE(each.stat().st_mode) for each in kept] == [0o600] * 4


@pytest.mark.parametrize("damage", [(b'"A"', b'"Z"'), (b"}]]}", b""), (b"\n", b"\xff\n")])
def test_a_damaged_table_is_made_again(package, damage):
    import_afresh()
    [path] = (package.parent / "cache/imports").iterdir()
    path.write_bytes(path.read_bytes().replace(*damage))
    assert import_afresh() == ({"models.a": {"A", "B"}}, True)
    assert import_afresh() == ({"models.a": {"A", "B"}}, False)


def test_a_cache_that_cannot_be_written_is_done_without(package):
    (package.parent / "cache").write_text("")
    assert import_afresh() == import_afresh() == ({"models.a": {"A", "B"}}, True)


def test_a_user_without_a_home_does_without_the_table(package, monkeypatch):
    monkeypatch.setenv("OFFLOAD_CACHE", "~no-such-user/cache")
    assert import_afresh() == ({"models.a": {"A", "B"}}, True)


def test_another_threads_import_misses_no_finder(package):
    others = {k: v for k, v in sys.modules.items() if k.partition(".")[0] != "transformers"}
    finders = list(sys.meta_path)
    with mock.patch.dict(sys.modules, others, clear=True), remembering_scans():
        next(walk := iter(sys.meta_path))
    assert list(walk) == finders


@pytest.mark.slow
def test_transformers_gets_the_tables_that_it_would_have_made(tmp_path):
    env = os.environ | {"OFFLOAD_CACHE": str(tmp_path)}
    ways = "plain", "kept", "kept"
    plain, first, second = (json.loads(python("-c", SHOW_TABLES, e, env=env).out) for e in ways)
    assert plain[0] == first[0] == second[0]
    assert second[1] == 0 < first[1]
