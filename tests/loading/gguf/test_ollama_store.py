"""ollama:NAME, on stores that the tests lay out as Ollama does."""

import hashlib
import json

import pytest
import torch
from support.commands import invoke
from support.gguf_models import rewrite, sample
from support.servers import serving
from support.tiny import token_ids
from support.vision import write_samples

import offload
from offload.storage import ollama_store

LIBRARY = "registry.ollama.ai/library/tiny/latest"
JINJA = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
GO = (
    "{{- if .Tools }}Call these: {{ range .Tools }}{{ . }}{{ end }} please{{ end }}"
    "{{- range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    keys = {"tokenizer.chat_template": JINJA}
    return rewrite(sample(folder, "qwen3"), folder / "model.gguf", keys=keys)


@pytest.fixture
def store(tmp_path, monkeypatch, weights):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))

    def add(manifest=LIBRARY, root=tmp_path / "store", config=None, **layers):
        def blob(content):
            content = content.encode() if isinstance(content, str) else content
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            (root / "blobs").mkdir(parents=True, exist_ok=True)
            digest = hashlib.sha256(data).hexdigest()
            (root / "blobs" / f"sha256-{digest}").write_bytes(data)
            return {"digest": f"sha256:{digest}", "size": len(data)}

        listed = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", **blob(content)}
            for kind, content in ({"model": weights.read_bytes()} | layers).items()
        ]
        (path := root / "manifests" / manifest).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"config": blob(config or {}), "layers": listed}))
        return path

    return add


def prompt(messages):
    tokenizer = offload.load_tokenizer("ollama:tiny")
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("name", "manifest"),
    [
        ("tiny", LIBRARY),
        ("Llama3.2:3B-q4_k_m", "registry.ollama.ai/library/llama3.2/3b-q4_K_M"),
        ("someone/tiny", "registry.ollama.ai/someone/tiny/latest"),
        ("hf.co/Org/Repo-GGUF:Q4_K_M", "hf.co/Org/Repo-GGUF/Q4_K_M"),
        ("https://example.test:5000/a/b", "example.test:5000/a/b/latest"),
    ],
)
def test_names_lead_to_their_manifests(store, name, manifest):
    store("registry.ollama.ai/library/tiny/other", system="wrong")
    store(manifest, system="right")
    assert ollama_store.OllamaModel(f"ollama:{name}").system == "right"


def test_the_users_store_comes_before_the_services(store, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama_store, "SYSTEM_STORE", tmp_path / "service")
    store(root=tmp_path / "service", system="service")
    with pytest.raises(offload.CheckpointError, match="ollama pull tiny:latest"):
        ollama_store.OllamaModel("ollama:tiny")
    monkeypatch.delenv("OLLAMA_MODELS")
    assert ollama_store.OllamaModel("ollama:tiny").system == "service"
    store(root=tmp_path / ".ollama" / "models", system="user")
    assert ollama_store.OllamaModel("ollama:tiny").system == "user"
    with pytest.raises(offload.CheckpointError, match=r"It has:\s+ollama:tiny:latest"):
        ollama_store.OllamaModel("ollama:tiny:7b")


def test_it_is_the_same_model_with_the_manifests_settings(store, weights):
    stops = ["<|user|>", "User:"]
    params = {"top_k": 20, "repeat_penalty": 1.25, "stop": stops, "num_ctx": 4, "num_predict": 5}
    store(params=params, template=GO, license="MIT")
    model, plain = offload.load("ollama:tiny"), offload.load(weights)
    assert torch.equal(model(token_ids()).logits, plain(token_ids()).logits)
    config, tokenizer = model.generation_config, offload.load_tokenizer("ollama:tiny")
    assert (config.temperature, config.top_k, config.top_p) == (0.8, 20, 0.9)
    assert (config.repetition_penalty, config.max_new_tokens) == (1.25, 5)
    start = tokenizer.convert_tokens_to_ids(stops[0])
    assert {*config.eos_token_id} == {*plain.generation_config.eos_token_id, start}
    assert config.stop_strings == ["User:"]


def test_the_system_and_the_messages_open_a_chat(store, weights):
    system, stored = 'Say "é" 🙂 {{ x }} %}\\n\n', [*HELLO, {"role": "assistant", "content": "Hi"}]
    store(template=GO, system=system, messages=stored)
    plain = offload.load_tokenizer(weights)
    for own in [], [{"role": "system", "content": "Mine"}]:
        whole = ([] if own else [{"role": "system", "content": system}]) + stored + own + HELLO
        expected = plain.apply_chat_template(whole, tokenize=False, add_generation_prompt=True)
        assert prompt(own + HELLO) == expected


def test_the_commands_take_it(store, weights):
    store(template=GO, system="Be brief.", params={"temperature": 0, "stop": ["<|user|>"]})
    ours = invoke("run", "ollama:tiny", "Hello", "-n", 6)
    assert ours.status == 0, ours.err
    assert ours.out == invoke("run", weights, "Hello", "-n", 6, "--system", "Be brief.").out
    assert invoke("plan", "ollama:tiny").out.startswith("ollama:tiny: ")


def test_run_and_serve_follow_its_penalties(store, weights):
    """llama.cpp's penalties count the latest 64 tokens, also those of the prompt."""
    store(params={"temperature": 0, "presence_penalty": 1.5, "frequency_penalty": 0.25})
    model, tokenizer = offload.load(weights, dtype=torch.float32), offload.load_tokenizer(weights)

    def answer(presence, frequency):
        ids = tokenizer.encode("Hello")
        for _ in range(12):
            scores = model(torch.tensor([ids])).logits[0, -1].clone()
            for token in set(ids):
                scores[token] -= presence + frequency * ids.count(token)
            ids.append(int(scores.argmax()))
        return ids[-12:]

    assert (expected := answer(1.5, 0.25)) != answer(0, 0)
    flags = "--dtype", "float32", "--raw"
    ours = invoke("run", "ollama:tiny", "Hello", "-n", 12, "--json", *flags)
    assert json.loads(ours.out)["token_ids"] == expected
    with serving("ollama:tiny", *flags) as server:
        assert server.model == "ollama:tiny"
        served = server.complete("Hello", max_tokens=12).choices[0].text
        plain = server.complete("Hello", max_tokens=12, presence_penalty=0, frequency_penalty=0)
    assert served == json.loads(ours.out)["text"]
    unpenalized = invoke("run", weights, "Hello", "-n", 12, "--json", *flags)
    assert plain.choices[0].text == json.loads(unpenalized.out)["text"] != served


def test_a_template_of_other_words_is_refused_only_for_a_chat(store):
    store(template="Answer as a pirate. " + GO)
    assert "'answer'" in invoke("run", "ollama:tiny", "Hello").err
    assert invoke("run", "ollama:tiny", "Hello", "-n", 1, "--raw").status == 0
    assert invoke("run", "ollama:tiny", "Hello", "-n", 1, "--chat-template", JINJA).status == 0


def test_a_bare_prompt_is_plain_text_unless_a_renderer_formats_it(store):
    store(template="{{ .Prompt }}")
    assert offload.load_tokenizer("ollama:tiny").chat_template is None
    store(template="{{ .Prompt }}", config={"renderer": "qwen3-coder"})
    assert prompt(HELLO).startswith("<|im_start|>user")


def test_the_projector_is_a_file_beside_the_model(store, tmp_path):
    path = write_samples(tmp_path, "gemma3")
    store(model=path.read_bytes(), projector=(tmp_path / "mmproj-gemma3.gguf").read_bytes())
    assert offload.plan("ollama:tiny", mmproj="auto").architecture.endswith("ConditionalGeneration")
    store(projector=b"tower")
    folder = ollama_store.OllamaModel("ollama:tiny")
    assert set(folder.list_files(".gguf")) == {"model.gguf", "mmproj.gguf"}
    assert folder.open("mmproj.gguf").read(0, 9) == b"tower"


@pytest.mark.parametrize(
    ("layers", "named"),
    [
        ({"adapter": b"lora"}, "adapter layer"),
        ({"tensor": b"weights"}, "tensor layers"),
        ({"steering": b"new"}, "'steering'"),
        ({"config": {"remote_host": "cloud"}}, "cloud"),
        ({"params": {"typical_p": 0.5}}, "typical_p"),
        ({"params": {"seed": 7}}, "seed"),
        ({"params": {"novel": [1]}}, "novel"),
        ({"params": {"temperature": "hot"}}, "temp"),
        ({"params": {"stop": "a"}}, "stop"),
        ({"params": b"[1"}, "params"),
        ({"messages": [1]}, "messages"),
        ({"system": b"\xff"}, "system"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(store, layers, named):
    store(**layers)
    with pytest.raises(offload.CheckpointError, match=named):
        offload.plan("ollama:tiny")


def test_a_damaged_store_is_explained(store):
    path = store()
    text = path.read_text()
    for damaged in (text[:40], "[]", '{"layers": [7]}', text.replace("sha256:", "../")):
        path.write_text(damaged)
        with pytest.raises(offload.CheckpointError, match="the manifest of ollama:tiny"):
            offload.plan("ollama:tiny")
    path.write_text(text)
    max(path.parents[4].glob("blobs/*"), key=lambda each: each.stat().st_size).unlink()
    with pytest.raises(offload.CheckpointError, match="ollama pull tiny"):
        offload.plan("ollama:tiny")
    for name in ("ollama:", "ollama:../tiny", "ollama:a/b/c/d", "ollama:tiny:"):
        with pytest.raises(offload.CheckpointError, match="not a name of Ollama's"):
            offload.plan(name)
