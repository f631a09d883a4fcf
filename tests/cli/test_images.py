"""Images through `offload run`."""

import json

import pytest
from support.commands import invoke
from support.vision import picture, their_inputs, tiny_pair, write_samples

ONE, TWO = picture(1), picture(2, 70, 120)
FLAGS = ("-n", 4, "--temperature", 0, "--dtype", "float32", "--json")


@pytest.fixture
def model(tmp_path):
    ONE.save(tmp_path / "one.png")
    TWO.save(tmp_path / "two.png")
    return write_samples(tmp_path, "qwen3_vl")


def replies(*arguments, lines=()):
    outcome = invoke("run", *arguments, *FLAGS, stdin="\n".join(lines).encode())
    assert outcome.status == 0, outcome.err
    return [json.loads(each) for each in outcome.out.splitlines()]


def test_the_answer_is_transformers(model, tmp_path):
    reference, processor = tiny_pair("qwen3_vl")
    inputs = their_inputs(processor, ONE, TWO, "Which?")
    expected = reference.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
    images = ("--image", tmp_path / "one.png", "--image", tmp_path / "two.png")
    (reply,) = replies(model, "Which?", *images)
    assert reply["token_ids"] == expected.tolist()
    assert reply["prompt_tokens"] == inputs["input_ids"].shape[1]


def test_a_chat_keeps_its_images_and_saves_them(model, tmp_path):
    chat, saved = (model, "--chat", "--mmproj", "auto"), tmp_path / "chat.json"
    lines = [f"/image {tmp_path / 'one.png'}", "What?", f"/save {saved}", "Why?"]
    first, second = replies(*chat, lines=lines)
    assert second["cached_tokens"] >= first["prompt_tokens"] - 1 > 64
    (again,) = replies(*chat, lines=[f"/load {saved}", "Why?"])
    assert (again["prompt_tokens"], again["text"]) == (second["prompt_tokens"], second["text"])


def test_what_cannot_work_is_refused_before_the_load(model, llama, tmp_path):
    image = ("--image", tmp_path / "one.png")
    for arguments, complaint in (
        ((model, "Hi", "--image", model), "cannot be read"),
        ((model, "Hi", *image, "--raw"), "--raw"),
        ((model, "Hi", *image, "--mmproj", "none"), "name that file with --mmproj"),
        ((llama, "Hi", *image), "takes no images"),
    ):
        outcome = invoke("run", *arguments)
        assert (outcome.status, complaint in outcome.err) == (1, True), outcome.err
        assert "Budget" not in outcome.err
