"""/v1/embeddings, against the arithmetic of sentence-transformers done on transformers' model."""

import json

import openai
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.servers import serving
from support.tiny import write_tiny, write_tokenizer
from torch.nn.functional import normalize

from offload.base.errors import CheckpointError
from offload.loading.pooling import Pooling
from offload.storage.folder import Folder

TEXTS = ["A cat sat.", "A dog sat on it.", "Rain", "A cat ran.", "It is a much longer text. " * 2]


def write_modules(folder, **configs):
    """Each keyword is the type of a module that follows the network, with its config."""
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in configs.items():
        modules.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        (folder / kind).mkdir(exist_ok=True)
        (folder / kind / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 64}')


@torch.no_grad()
def states_of(name, text, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    return model(tokenizer(text, return_tensors="pt", **options).input_ids).last_hidden_state[0]


def embed(server, texts, **options):
    reply = server.client.embeddings.create(model=server.model, input=texts, **options)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return torch.tensor([each.embedding for each in reply.data])


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A BERT whose config names a head, as that of many embedding models does."""
    write_tiny(folder := tmp_path_factory.mktemp("encoder"), "bert", "MaskedLM")
    write_tokenizer(folder)
    write_modules(folder, Pooling={"pooling_mode_mean_tokens": True}, Normalize={})
    return folder


@pytest.fixture(scope="module")
def server(encoder):
    with serving(encoder, "--dtype", "float32") as own:
        yield own


def test_texts_that_share_a_pass_get_the_vectors_that_they_would_alone(server, encoder):
    expected = normalize(torch.stack([states_of(encoder, each).mean(0) for each in TEXTS]))
    torch.testing.assert_close(embed(server, TEXTS * 20), expected.repeat(20, 1), atol=1e-5, rtol=0)
    assert server.metric("offload_passes_total") < 50
    torch.testing.assert_close(embed(server, TEXTS[0], encoding_format="float"), expected[:1])
    torch.testing.assert_close(embed(server, TEXTS, dimensions=4), normalize(expected[:, :4]))
    tokens = server.http.post("/tokenize", json={"prompt": TEXTS[0]}).json()["tokens"]
    torch.testing.assert_close(embed(server, [tokens]), expected[:1])
    usage = server.client.embeddings.create(model=server.model, input=tokens).usage
    assert usage.prompt_tokens == len(tokens)


def test_a_long_text_is_cut_only_on_request(server, encoder):
    with pytest.raises(openai.BadRequestError, match="more than 64 tokens"):
        embed(server, text := "Words. " * 30)
    expected = states_of(encoder, text, truncation=True, max_length=64).mean(0, keepdim=True)
    torch.testing.assert_close(
        embed(server, text, extra_body={"truncate": True}), normalize(expected)
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({"input": each}, "input") for each in ("", [], ["a", ""], [10**6], ["a"] * 2049)),
        ({"dimensions": 10**4}, "dimensions"),
        ({"stream": True}, "stream"),
    ],
)
def test_bad_requests(server, fields, param):
    reply = server.http.post("/v1/embeddings", json={"input": "a"} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_an_embedding_model_writes_no_text(server):
    with pytest.raises(openai.BadRequestError, match="Use /v1/embeddings"):
        server.complete()


def test_a_decoder_with_a_dense_layer(tmp_path):
    write_tiny(tmp_path, "qwen3")
    write_tokenizer(tmp_path)
    dense = {"activation_function": "torch.nn.modules.activation.Tanh"}
    write_modules(tmp_path, Pooling={"pooling_mode": "lasttoken"}, Dense=dense)
    last = torch.stack([states_of(tmp_path, each)[-1] for each in TEXTS])
    layer = torch.nn.Linear(last.shape[1], 5).requires_grad_(False)
    save_file(
        {f"linear.{k}": e for k, e in layer.state_dict().items()},
        tmp_path / "Dense/model.safetensors",
    )
    with serving(tmp_path, "--dtype", "float32") as server:
        torch.testing.assert_close(embed(server, TEXTS), layer(last).tanh(), atol=1e-5, rtol=0)


def test_pooling_modes(tmp_path):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    write_modules(tmp_path, Pooling={"pooling_mode": modes})
    vector = Pooling(Folder("model", tmp_path))(torch.tensor([[1.0], [7.0], [2.0], [2.0]]))
    assert vector.tolist() == pytest.approx([1, 7, 3, 6, 2.9, 2])


@pytest.mark.parametrize(
    ("modules", "name"),
    [
        ({"Pooling": {}, "LSTM": {}}, "LSTM"),
        ({"Pooling": {"pooling_mode": "median"}}, "median"),
        ({"SpladePooling": {}}, "SpladePooling"),
        ({"Pooling": {}, "Dense": {"activation_function": "os.system"}}, "system"),
        ({"Pooling": []}, "cannot be read"),
    ],
)
def test_what_is_not_understood_is_refused(tmp_path, modules, name):
    write_modules(tmp_path, **modules)
    with pytest.raises(CheckpointError, match=name):
        Pooling(Folder("model", tmp_path))


@pytest.mark.slow
def test_a_published_model(from_hub):
    name = from_hub("sentence-transformers/all-MiniLM-L6-v2")
    expected = normalize(torch.stack([states_of(name, each).mean(0) for each in TEXTS]))
    with serving(name, "--dtype", "float32") as server:
        torch.testing.assert_close(embed(server, TEXTS), expected, atol=1e-5, rtol=0)


def test_the_page_is_told_that_there_is_no_chat(server):
    assert server.http.get("/status").json()["chats"] is False
