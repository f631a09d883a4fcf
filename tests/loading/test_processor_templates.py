"""A chat template that only the processor's files hold."""

import json

import pytest
from support.tiny import write_tiny, write_tokenizer

import offload

TEMPLATE, TURN = "<{{ messages[0].content }}>", [{"role": "user", "content": "Hi"}]
FILES = {
    "chat_template.json": json.dumps({"chat_template": TEMPLATE}),
    "processor_config.json": json.dumps(
        {"chat_template": [{"name": "default", "template": TEMPLATE}]}
    ),
    "additional_chat_templates/default.jinja": TEMPLATE,
}


@pytest.fixture
def folder(tmp_path):
    write_tiny(tmp_path)
    write_tokenizer(tmp_path)
    (tmp_path / "additional_chat_templates").mkdir()
    return tmp_path


@pytest.mark.parametrize("filename", FILES)
def test_it_is_used_only_if_the_tokenizer_has_none(folder, filename):
    (folder / filename).write_text(FILES[filename])
    if filename.endswith(".json"):
        assert offload.load_tokenizer(folder).apply_chat_template(TURN, tokenize=False) != "<Hi>"
    (folder / "chat_template.jinja").unlink()
    assert offload.load_tokenizer(folder).apply_chat_template(TURN, tokenize=False) == "<Hi>"


def test_a_damaged_file_is_named(folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text("[")
    with pytest.raises(offload.CheckpointError, match=r"chat_template\.json: Expecting value"):
        offload.load_tokenizer(folder)
