"""The page in headless Chromium, against a real server process."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.servers import KEY, serving
from support.vision import data_url, picture, saved, write_samples

from offload.base.sizes import format_size

NAME = "<b>secret-model</b>"
# The model repeats the last message. After a "~" it goes on until it is stopped.
PARROT = """
import time
from offload.decoding.batching.request import Token
from offload.decoding.replies.answer import Answer

def choose(self, ids, logits):
    text = "".join(chr(max(0, each - 4)) for each in ids)
    asked, _, said = text.rpartition("[user]")[2].partition("[assistant]")
    if said.endswith("~"):
        time.sleep(0.05)
        return Token(ids[-1])
    return Token(ord(asked[len(said)]) + 4 if said != asked else 2)

Answer.choose = choose
"""
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not path and not os.environ.get("OFFLOAD_TESTS_REQUIRE_BROWSER"):
        pytest.skip("Chromium is not on the PATH.")
    assert path, "Chromium is not on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def server(browser, mixture):
    flags = "--alias", NAME, "--ctx-size", 1024, "--draft", "none"
    with serving(mixture[0], *flags, before=PARROT) as own:
        yield own


@pytest.fixture
def locked(browser, server):
    """The page. No script may fail, break the policy, or ask anything of another server."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        allowed = f"{server.url}/", "data:"
        page.on("request", lambda sent: sent.url.startswith(allowed) or faults.append(sent.url))
        page.goto(server.url)
        yield page
        assert not faults


def unlock(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


@pytest.fixture
def page(locked):
    unlock(locked)
    expect(locked.get_by_label("Message")).to_be_visible()
    return locked


def send(page, text):
    """Returns the body of the request."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.get_by_role("button", name="Send").click()
    return sent.value.post_data_json


def ask(page, text):
    send(page, text)
    expect(page.locator(".assistant footer").last).to_contain_text(f"{len(text) + 1} tokens")
    return page.locator(".assistant").last


def test_nothing_shows_without_the_key(locked, server):
    for path in ("/status", "/v1/models"):
        assert server.http.get(path, headers={"Authorization": ""}).status_code == 401
    unlock(locked, "wr\N{GREEK SMALL LETTER OMEGA}ng")
    expect(locked.get_by_text("That key is wrong.")).to_be_visible()
    assert "secret-model" not in locked.content()
    assert not re.search(r"\d", locked.locator("main").text_content())
    unlock(locked)
    expect(locked.locator("#model-name")).to_have_text(NAME)
    locked.reload()
    expect(locked.locator("#model-name")).to_have_text(NAME)
    expect(locked.get_by_label("Model")).to_be_hidden()
    expect(locked.get_by_text("Attach image")).to_be_hidden()


def test_a_models_text_stays_text(page):
    markup = "<img src=x onerror=alert(1)><script>alert(2)</script> [a](javascript:b) ![c](/d)"
    code = "if a < b:\n    print('</code>')\n\n```"
    text = f"<think><i>Hm</i></think>{markup}\n# Use **`x`**\n````py\n{code}\n````\nDone"
    answer = ask(page, text)
    assert answer.locator(".text > p").all_text_contents() == [markup, "Done"]
    assert answer.locator("pre").text_content() == code
    assert answer.locator("h3 strong code").text_content() == "x"
    assert answer.locator("details p").text_content() == "<i>Hm</i>"
    assert page.locator("#messages").locator("img, script, a, i").count() == 0
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<p>'")


def test_stopping_keeps_the_answer_and_a_new_chat_drops_it(page, server):
    send(page, "One~")
    expect(page.locator(".assistant .text")).to_contain_text("One~~~")
    expect(page.get_by_role("status")).to_have_text("1 running")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant footer")).to_have_text("Stopped")
    server.wait_for("offload_running_sequences", 0)
    said = page.locator(".assistant .text").text_content()
    assert [each["content"] for each in send(page, "Two~")["messages"]] == ["One~", said, "Two~"]
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)
    assert send(page, "Three")["messages"] == [{"role": "user", "content": "Three"}]


def test_a_refused_question_goes_back_to_be_edited(page):
    send(page, "a" * 2000)
    expect(page.locator("#composer-error")).to_contain_text("context")
    expect(page.get_by_label("Message")).to_have_value("a" * 2000)
    assert send(page, "b")["messages"] == [{"role": "user", "content": "b"}]


def test_the_figures_are_the_servers_on_a_phone_too(page, server):
    page.set_viewport_size({"width": 360, "height": 640})
    ask(page, "x" * 60 + "\n```\n" + "y" * 60)
    assert page.evaluate(
        "[...document.querySelectorAll('html, #scroller')].map(e => e.scrollWidth)"
    ) == [360, 360]
    page.get_by_role("button", name="Tiers").click()
    answered = page.locator("dt:text('Tokens answered') + dd")
    expect(answered).to_have_text(f"{server.metric('offload_answer_tokens_total'):,.0f}")
    in_ram = format_size(server.metric("offload_resident_weight_bytes"))
    expect(page.locator(".tier.ram .amount")).to_have_text(f"{in_ram} \N{MIDDLE DOT} 100%")
    expect(page.locator("#verdict")).to_contain_text("Decoding is bound by")
    expect(page.locator("#experts")).to_be_visible()


def test_one_of_several_models_is_chosen(locked):
    locked.route(
        "**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "a"}, {"id": NAME}]})
    )
    unlock(locked)
    locked.get_by_label("Model").select_option(NAME)
    assert send(locked, "Hi")["model"] == NAME


def test_an_attached_image_reaches_the_model(browser, tmp_path):
    data = saved(picture(1))
    files = [{"name": "a.png", "mimeType": "image/png", "buffer": data}]
    files.append({"name": "b.txt", "mimeType": "text/plain", "buffer": b"b"})
    with serving(write_samples(tmp_path, "qwen3_5"), "-n", 2) as server, browser.new_page() as page:
        page.goto(server.url)
        unlock(page)
        with page.expect_file_chooser() as chooser:
            page.get_by_text("Attach image").click()
        chooser.value.set_files(files)
        expect(page.locator("#composer-error")).to_contain_text("b.txt was not attached")
        image, text = send(page, "What?")["messages"][0]["content"]
        assert (image["image_url"]["url"], text["text"]) == (data_url(data), "What?")
        expect(page.locator(".assistant footer")).to_contain_text("tokens in")
        expect(page.locator(".user img")).to_have_js_property("naturalWidth", picture(1).width)


@pytest.mark.parametrize("width", [400, 1200])
def test_a_server_that_cannot_chat_shows_only_its_tiers(locked, width):
    def without_chat(route):
        route.fulfill(json=route.fetch().json() | {"chats": False})

    locked.set_viewport_size({"width": width, "height": 800})
    locked.route("**/status", without_chat)
    unlock(locked)
    expect(locked.locator(".tier.ram")).to_be_visible()
    for hidden in ("#chat", "nav", "#verdict"):
        expect(locked.locator(hidden)).to_be_hidden()
    locked.unroute_all(behavior="ignoreErrors")


def test_another_origin_may_neither_ask_nor_frame(server):
    policy = server.http.get("/").headers["Content-Security-Policy"]
    assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert "unsafe" not in policy
    for path in ("/", "/status"):
        for headers in ({"Origin": "http://localhost:1"}, {"Host": "a.example"}):
            assert server.http.get(path, headers=headers).status_code == 403
