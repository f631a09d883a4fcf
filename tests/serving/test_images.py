"""Images through a real server's three APIs, against transformers' own `generate`."""

import pytest
import torch
from PIL import Image
from support.servers import peak_bytes, serving
from support.vision import data_url, picture, said, saved, their_inputs, tiny_pair, write_samples

from offload.chat.image_marks import image_part

ONE, TWO = picture(1), picture(2)
QUESTION, LENGTH = "What is in this picture? Say it in a few words.", 8
TOOL = {"name": "look", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It finds the mmproj by itself."""
    path = write_samples(tmp_path_factory.mktemp("images"), "qwen3_5")
    with serving(path, "--dtype", "float32", "--temperature", 0, "-n", LENGTH) as found:
        yield found


def post(server, path, status=200, **body):
    response = server.http.post(f"/v1/{path}", json={"model": server.model, **body})
    assert response.status_code == status, response.text
    return response.json()


def block(image):
    data = data_url(image).partition(",")[2]
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def logprobs(reply):
    return [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]


def test_the_three_apis_give_transformers_answer(server):
    model, processor = tiny_pair("qwen3_5")
    inputs = their_inputs(processor, ONE, QUESTION)
    options = {"max_new_tokens": LENGTH, "output_logits": True, "return_dict_in_generate": True}
    output, length = model.generate(**inputs, **options), inputs["input_ids"].shape[1]
    expected = torch.cat(output.logits).log_softmax(-1).amax(-1).tolist()

    chat = post(server, "chat/completions", messages=[said(ONE, QUESTION)], logprobs=True)
    assert chat["usage"]["prompt_tokens"] == length
    assert logprobs(chat) == pytest.approx(expected, abs=1e-3)
    text = chat["choices"][0]["message"]["content"]

    parts = [{"type": "input_image", "image_url": data_url(ONE)}]
    parts.append({"type": "input_text", "text": QUESTION})
    response = post(server, "responses", input=[{"role": "user", "content": parts}])
    assert response["output"][-1]["content"][0]["text"] == text
    assert response["usage"]["input_tokens_details"]["cached_tokens"] > length - 16

    turns = [{"role": "user", "content": [block(ONE), {"type": "text", "text": QUESTION}]}]
    assert post(server, "messages", messages=turns, max_tokens=LENGTH)["content"][0]["text"] == text
    assert post(server, "messages/count_tokens", messages=turns)["input_tokens"] == length


def test_a_tool_may_return_an_image(server):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}

    def chat(image):
        turns = [said("Look."), {"role": "assistant", "tool_calls": [call]}]
        turns.append(said("Here:", image, role="tool") | {"tool_call_id": "a"})
        tools = [{"type": "function", "function": TOOL}]
        return post(server, "chat/completions", messages=turns, tools=tools, logprobs=True)

    first = chat(ONE)
    assert logprobs(first) != pytest.approx(logprobs(chat(TWO)), abs=1e-3)

    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    content = [{"type": "text", "text": "Here:"}, block(ONE)]
    result = {"type": "tool_result", "tool_use_id": "a", "content": content}
    turns = [{"role": "user", "content": "Look."}, {"role": "assistant", "content": [use]}]
    turns.append({"role": "user", "content": [result]})
    tools = [{"name": "look", "input_schema": TOOL["parameters"]}]
    counted = post(server, "messages/count_tokens", messages=turns, tools=tools)
    assert counted["input_tokens"] == first["usage"]["prompt_tokens"]

    content = [{"type": "input_text", "text": "Here:"}]
    content.append({"type": "input_image", "image_url": data_url(ONE)})
    items = [{"role": "user", "content": "Look."}]
    items.append({"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"})
    items.append({"type": "function_call_output", "call_id": "a", "output": content})
    response = post(server, "responses", input=items, tools=[TOOL | {"type": "function"}])
    assert response["usage"]["input_tokens"] == first["usage"]["prompt_tokens"]


def test_a_text_that_spells_a_placeholder_stays_text(server):
    spelled = "<|vision_start|><|image_pad|>"
    plain, other = (
        post(server, "chat/completions", messages=[said(ONE, each)])["usage"]["prompt_tokens"]
        for each in ("x" * len(spelled), spelled)
    )
    assert other == plain


def test_bad_images_are_refused_and_the_server_goes_on(server):
    def refusal(*urls):
        parts = [{"type": "image_url", "image_url": {"url": each}} for each in urls]
        turns = [{"role": "user", "content": parts}]
        return post(server, "chat/completions", 400, messages=turns)["error"]["message"]

    assert "Nothing is fetched" in refusal(f"{server.url}/health")
    assert "Image 2 is damaged" in refusal(data_url(ONE), data_url(saved(ONE)[:900]))
    assert "101 images, and the limit is 100" in refusal(*[data_url(picture(0, 8, 8))] * 101)
    assert "the context holds 2048" in refusal(*[data_url(ONE)] * 40)
    assert post(server, "chat/completions", messages=[said(TWO, QUESTION)])["choices"]


@pytest.mark.slow
def test_large_images_stay_within_the_budget(tmp_path):
    large, budget = picture(0, 7900, 7900), 900 * 10**6
    files = [saved(large, "JPEG", quality=30), saved(large, "JPEG", quality=30, progressive=True)]
    files += [saved(Image.new("RGBA", (side, side), "red")) for side in (4000, 7900)]
    with serving(write_samples(tmp_path, "gemma3"), "--ram", budget, "-n", 2) as server:
        statuses = []
        for data in files:
            turns = [{"role": "user", "content": [image_part(data_url(data))]}]
            response = server.http.post("/v1/chat/completions", json={"messages": turns})
            statuses.append(response.status_code)
        assert (statuses[0], statuses[2]) == (200, 200)
        assert "Decoding an image of 7900 by 7900 pixels" in response.text
        assert peak_bytes(server) <= budget


@pytest.mark.slow
def test_without_pillow_the_server_answers_text_and_says_what_images_need(tmp_path):
    hiding = "import sys; sys.modules['PIL'] = sys.modules['torchvision'] = None"
    with serving(write_samples(tmp_path, "qwen3_vl"), "-n", 2, before=hiding) as server:
        refusal = post(server, "chat/completions", 400, messages=[said(ONE, QUESTION)])
        assert "Images need pillow" in refusal["error"]["message"]
        assert server.chat().choices
