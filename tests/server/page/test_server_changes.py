"""The page as its server loads models, reads prompts and restarts, in real Chromium."""

import re
import threading
from contextlib import closing
from pathlib import Path

import httpx
from playwright.sync_api import expect

from pintpot.errors import ModelError
from pintpot.runtime.catalog import Entry, UnknownModelError
from pintpot.runtime.switcher import Switcher
from pintpot.server.http.access import Access
from pintpot.server.http.listen import listen
from tests.support.page import LONG, THOUGHT, answered, ask, button, ended
from tests.support.scripted import scripted_runtime, serving


class Shelf:
    """A catalog of models that say their own names, and load only while `open` is set."""

    def __init__(self, *names):
        self.names, self.loads, self.open = names, [], threading.Event()
        self.open.set()

    def entries(self):
        return [Entry(name, Path(name), embeds=name == "embedder") for name in self.names]

    def find(self, name):
        if name not in self.names:
            raise UnknownModelError(f"There is no {name}.")
        return Entry(name, Path(name))

    def load(self, entry):
        assert self.open.wait(60)
        if entry.name == "broken":
            raise ModelError("Its file is cut short.")
        self.loads.append(entry.name)
        runtime, model = scripted_runtime(settings={"alias": entry.name})
        model.say(f"{THOUGHT}I am {entry.name}.")
        return runtime


def test_each_chat_keeps_the_model_that_was_picked_for_it(tab):
    shelf = Shelf("ale", "broken", "embedder", "stout")
    with closing(Switcher(shelf)) as models, serving(models, 0.1) as url:
        tab.goto(url)
        picker = tab.get_by_label("Model", exact=True)
        expect(picker.locator("option")).to_have_text(["ale", "broken", "stout"])
        picker.select_option("stout")
        expect(tab.locator("#memory")).to_have_text("No model is in memory.")
        assert not shelf.loads

        shelf.open.clear()
        answer = ask(tab, "Who?")
        expect(answer.locator(".progress")).to_contain_text("Loading stout")
        props = httpx.get(f"{url}/props", trust_env=False).json()
        assert props["status"].keys() >= {"time_ms", "time_left_ms"}
        props["status"] |= {"time_ms": 60_000, "time_left_ms": 180_000}  # as for a large model
        tab.route("**/props", lambda route: route.fulfill(json=props))
        expect(answer.locator(".progress")).to_have_text("Loading stout · about 3 min left")
        expect(answer.get_by_role("progressbar")).to_have_js_property("value", 0.25)
        tab.unroute("**/props")
        shelf.open.set()
        expect(ended(answer)).to_contain_text("I am stout.")
        expect(tab.locator("#model-state")).to_contain_text("2,048 tokens of context")

        button(tab, "New chat").click()
        picker.select_option("broken")
        answer = answered(tab, "And you?")
        expect(answer.get_by_role("alert")).to_contain_text("Its file is cut short.")
        picker.select_option("ale")
        button(tab, "Connect").click()
        button(tab, "Load it").click()
        expect(tab.locator("#client-setup")).to_contain_text("pintpot/ale")
        button(tab, "Chat").click()
        button(answer, "Retry").click()
        expect(answer).to_contain_text("I am ale.")

        tab.get_by_role("link", name="Who?").click()
        expect(picker).to_have_value("stout")
        expect(answered(tab)).to_contain_text("I am stout.")
        assert shelf.loads == ["stout", "ale", "stout"]


def test_with_no_models_the_page_says_how_to_get_one(tab):
    with closing(Switcher(Shelf())) as models, serving(models, 0.1) as url:
        tab.goto(url)
        expect(tab.get_by_text("pintpot pull demo")).to_be_visible()


def test_a_long_prompt_shows_its_progress_and_the_time_left(page, model):
    model.say(THOUGHT + "Read.", step_seconds=0.5)
    answer = ask(page, "Never seen before. " * 400)
    words = r"Reading the prompt: [1-9][\d,]+ of 7,\d{3} tokens · about \d+ s left"
    expect(answer.locator(".progress")).to_have_text(re.compile(words))
    assert 0 < answer.get_by_role("progressbar").evaluate("bar => bar.value") < 1
    button(page, "Stop").click()
    expect(answer.locator(".progress")).to_be_hidden()


def test_the_page_recovers_from_restarts_with_a_key_and_without(tab, runtime, model, monkeypatch):
    model.say(THOUGHT + LONG, step_seconds=0.01)
    with serving(runtime, 0.1) as url:
        tab.goto(url)
        answer = ask(tab)
        expect(answer).to_contain_text("Paragraph 1.")
        expect(tab.locator("#speed")).to_have_text(re.compile(r"[1-9]"))
    expect(answer.get_by_role("alert")).to_contain_text("pintpot stopped")
    expect(tab.locator("#trouble")).to_contain_text("cannot be reached")
    expect(answer).to_contain_text(re.compile(r"Paragraph \**1\**\."))
    expect(tab.locator("#speed")).to_be_hidden()

    port, key = int(url.rpartition(":")[2]), tab.get_by_label("API key")
    monkeypatch.setattr("tests.support.scripted.listen", lambda host, _: listen(host, port))
    with serving(runtime, 0.1, access=Access(keys=["secret"])):
        tab.reload()
        expect(answer).to_contain_text("Paragraph **1**.")
        key.fill("secret")
        key.press("Enter")
        expect(answer.locator("strong").nth(1)).to_have_text("1")
    with serving(runtime, 0.1, access=Access(keys=["another"])):
        expect(key).to_be_visible()

    runtime, model = scripted_runtime(context=4096)
    model.say(" **Back**")
    with closing(runtime), serving(runtime, 0.1):
        expect(key).to_be_hidden()
        expect(tab.locator("#trouble")).to_be_hidden()
        expect(tab.locator("#model-state")).to_contain_text("4,096 tokens")
        expect(tab.locator("#activity")).to_have_text("Idle")
        button(answer, "Continue").click()
        expect(answer.locator(".markdown")).to_contain_text(re.compile("Paragraph 1.*Back", re.S))
        expect(answer.get_by_role("alert")).to_be_hidden()
