"""Other libraries' private names are used only in integrations/, and a missing one is an error."""

import ast
import re
from collections import namedtuple
from pathlib import Path

import pytest
import torch
import transformers

import offload
from offload.integrations.private import require

SOURCE = Path(offload.__file__).parent
LIBRARIES = ("transformers", "peft", "trl")
PRIVATE = re.compile(r"_[A-Za-z]\w*")
NOT_THEIRS = {
    "torch",
    "aten",
    "_aten",
    "os",
    "sys",
}  # Whatever is reached from these names is allowed.
TAKE_A_NAME = {"getattr", "hasattr", "setattr", "delattr", "require", "replace_method", "surround"}
# The private names of torch's objects, of named tuples, and of llama.cpp's bindings.
OTHERS = {*dir(torch.nn.Module()), *dir(torch.Tensor), *dir(namedtuple("Any", ""))}
OTHERS |= {"_schema", "_op_dk", "_internal", "_fake_device", "_lib"}


def root_of(node):
    while isinstance(node, ast.Attribute | ast.Call):
        node = node.value if isinstance(node, ast.Attribute) else node.func
    return getattr(node, "id", None)


def names_in(node):
    """Returns the names by which this node may reach into another library."""
    match node:
        case ast.Attribute(value=ast.Name(id="self" | "cls")):
            return []
        case ast.Attribute(attr=name) if root_of(node) not in NOT_THEIRS:
            return [name]
        case ast.Call(func=ast.Name(id=function), args=[owner, ast.Constant(str(name)), *_]):
            return [name] if function in TAKE_A_NAME and root_of(owner) not in NOT_THEIRS else []
        case ast.Subscript(slice=ast.Constant(str(name))) | ast.keyword(str(name)):
            return [name]
        case ast.Assign(value=ast.Constant(str(name))):
            return [name]
        case ast.ImportFrom(module=str(module)) if module.startswith(LIBRARIES):
            return [*module.split("."), *(each.name for each in node.names)]
        case ast.alias(name=module) if module.startswith(LIBRARIES):
            return module.split(".")
    return []


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                yield name
            case ast.Subscript(ast.Call(args=[ast.Name("self")]), ast.Constant(name), ast.Store()):
                yield name  # as in vars(self)["_name"] = value


def foreign_names(sources):
    """Lists the uses of private names that these sources do not define, and OTHERS lacks."""
    trees = {path: ast.parse(text) for path, text in sources.items()}
    known = OTHERS.union(*map(defined_names, trees.values()))
    return sorted(
        f"{path}:{node.lineno}: {name}"
        for path, tree in trees.items()
        for node in ast.walk(tree)
        for name in names_in(node)
        if PRIVATE.fullmatch(name) and name not in known and not name.startswith("_offload")
    )


def test_only_integrations_uses_private_names():
    paths = (each.relative_to(SOURCE) for each in SOURCE.rglob("*.py"))
    sources = {p: (SOURCE / p).read_text() for p in paths if p.parts[0] != "integrations"}
    assert not foreign_names(sources), "Move these to offload/integrations, or add them to OTHERS."


@pytest.mark.parametrize(
    "line",
    [
        "model._theirs()",
        "model.config._theirs = 1",
        "getattr(model, '_theirs', False)",
        "vars(model)['_theirs']",
        "NAME = '_theirs'",
        "make(_theirs=1)",
        "from peft.utils import _theirs",
        "from trl._theirs import name",
        "import transformers._theirs",
    ],
)
def test_the_scan_finds_each_way_of_naming(line):
    own = "class Own:\n    def _ours(self): ...\nown._ours()"
    assert foreign_names({"a.py": line, "b.py": own}) == ["a.py:1: _theirs"]


class UsersConfig(transformers.LlamaConfig):
    pass


@pytest.mark.parametrize(
    ("owner", "label"),
    [
        (transformers.utils, "transformers.utils"),
        (transformers.LlamaConfig, "LlamaConfig"),
        (UsersConfig(), "UsersConfig"),
    ],
)
def test_a_missing_name_is_reported_with_its_library_and_version(owner, label):
    words = f"{label}._gone, which transformers {transformers.__version__} does not have"
    with pytest.raises(offload.OffloadError, match=re.escape(words)):
        require(owner, "_gone")
