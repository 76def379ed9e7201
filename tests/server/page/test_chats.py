"""Saved chats, and the ways to go on with one, in real Chromium."""

import json
import re
from base64 import b64encode

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.images import image_file
from tests.support.page import LONG, THOUGHT, answered, ask, box, button, copied, ended, eventually


def titles(page):
    return page.locator("#chat-list a")


def exported(page, kind):
    with page.expect_download() as downloading:
        button(page, f"Export {kind}").click()
    return downloading.value.suggested_filename, downloading.value.path().read_text("utf-8")


def test_chats_outlive_the_tab_and_can_be_renamed_exported_and_deleted(page, model, url):
    model.say(THOUGHT + "**One**")
    answered(page, "First")
    button(page, "New chat").click()
    expect(page.locator(".assistant")).to_have_count(0)
    model.say(THOUGHT + "Two")
    answered(page, "Second")
    page.close(run_before_unload=True)

    page = page.context.new_page()
    page.goto(url)
    expect(titles(page)).to_have_text(["Second", "First"])
    page.get_by_role("link", name="First").click()
    expect(page.locator(".assistant strong")).to_have_text("One")
    page.get_by_label("Rename, export or delete First").click()
    page.get_by_label("Name", exact=True).fill("  ")  # a chat with no name would not be listed
    page.keyboard.press("Enter")
    expect(titles(page)).to_have_text(["Second", "First"])
    page.get_by_label("Name", exact=True).fill("<i>Ale</i> / 🍺")
    page.keyboard.press("Enter")
    page.get_by_label("Rename, export or delete <i>Ale").click()
    name, text = exported(page, "Markdown")
    assert name == "i Ale i.md"
    assert text.startswith("# <i>Ale</i> / 🍺\n\n## You\n\nFirst\n\n## scripted")
    assert text.endswith("**One**\n")
    body = json.loads(exported(page, "JSON")[1])
    assert [message["content"] for message in body["messages"]] == ["First", "**One**"]
    assert httpx.post(f"{url}/v1/chat/completions", json=body, trust_env=False).status_code == 200
    button(page, "Cancel").click()

    page.get_by_label("Rename, export or delete Second").click()
    page.once("dialog", lambda dialog: dialog.dismiss())
    button(page, "Delete").click()
    expect(titles(page)).to_have_count(2)
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(titles(page)).to_have_count(1)
    page.reload()
    expect(titles(page)).to_have_text(["<i>Ale</i> / 🍺"])


def test_two_tabs_keep_each_others_messages(page, model):
    model.say(THOUGHT + "Yes.")
    answered(page, "From one")
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator(".assistant")).to_contain_text("Yes.")
    answered(other, "From two")
    expect(page.locator(".user")).to_have_text(["From one", "From two"])


def test_the_conversation_that_the_first_release_kept_is_carried_over(tab, url, model):
    answer = {"content": "**Old**", "reasoning": "Hm", "ending": "Stopped"}
    image = {"name": "a.png", "url": data_url(image_file())}
    turns = [{"question": "Before", "images": [image], "answer": answer}]
    turns.append({"question": "Failed", "answer": answer | {"content": "", "error": "It broke."}})
    tab.goto(f"{url}/health")
    tab.evaluate("text => sessionStorage.setItem('pintpot.v1.turns', text)", json.dumps(turns))
    tab.goto(url)
    for _ in ("carried over", "saved, and only once"):
        expect(tab.locator(".user")).to_have_text(["Before", "Failed"])
        expect(tab.get_by_alt_text("a.png")).to_have_js_property("naturalWidth", 64)
        expect(tab.locator(".assistant").first).to_contain_text(re.compile("Old.*Stopped", re.S))
        expect(tab.locator(".assistant").last).to_contain_text("It broke.")
        expect(titles(tab)).to_have_text(["Before"])
        tab.reload()


def data_url(data):
    return f"data:image/png;base64,{b64encode(data).decode()}"


def test_a_chat_that_cannot_be_saved_is_named(tab, url, model):
    tab.add_init_script(
        """IDBObjectStore.prototype.put = () => {
            throw new DOMException("", "QuotaExceededError");
        }"""
    )
    tab.goto(url)
    model.say(THOUGHT + "Still here")
    expect(answered(tab, "Precious")).to_contain_text("Still here")
    expect(tab.locator("#unsaved")).to_contain_text(re.compile("Precious.*storage is full"))


def test_retry_and_edit_keep_the_earlier_versions(page, model):
    model.say(THOUGHT + "Poor")
    answer = answered(page, "Helo")
    model.say(THOUGHT + "Better")
    button(answer, "Retry").click()
    expect(ended(answer).locator(".markdown")).to_have_text("Better")
    assert "Poor" not in model.prompts[-1]

    model.say(THOUGHT + "Best")
    button(page, "Edit").click()
    page.get_by_label("Your edit").fill("Hello")
    page.keyboard.press("Enter")
    expect(ended(answer).locator(".markdown")).to_have_text("Best")
    assert "Hello" in model.prompts[-1] and "Helo" not in model.prompts[-1]

    page.reload()
    expect(page.locator(".versions")).to_contain_text("3 of 3")
    for text in ("Better", "Poor"):
        page.get_by_label("Previous version").click()
        expect(page.locator(".user, .markdown")).to_have_text(["Helo", text])
    answered(page, "Why?")
    assert "Poor" in model.prompts[-1] and "Best" not in model.prompts[-1]


@pytest.mark.parametrize("pause_ms", [0, 150])
def test_a_double_click_sends_one_message(page, model, pause_ms):
    model.say(THOUGHT + "A whole answer. " * 5, step_seconds=0.01)
    box(page).fill("Once")
    button(page, "Send").hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        page.wait_for_timeout(pause_ms)
    expect(page.locator(".markdown")).to_have_text("A whole answer. " * 5)
    expect(ended(page.locator(".assistant"))).not_to_contain_text("Stopped")
    assert len(model.prompts) == 1


def test_an_answer_goes_on_after_a_reload(page, model):
    model.say(THOUGHT + LONG, step_seconds=0.01)
    answer = ask(page)
    expect(answer).to_contain_text("Paragraph 2.")
    model._reply = lambda prompt: " Resumed." if "Paragraph **2**." in prompt else "Afresh."
    page.reload()
    expect(answer).to_contain_text(re.compile(r"Paragraph 0\..*Paragraph 2\..*Resumed\.", re.S))
    expect(ended(answer).get_by_role("alert")).to_be_hidden()
    expect(answer).not_to_contain_text("Interrupted")
    expect(page.locator("#trouble")).to_be_hidden()


def test_a_full_context_has_a_way_on(page, model):
    model.say(THOUGHT + "Noted.")
    answered(page, "a" * 4000)
    answered(page, "b" * 3000)
    expect(page.locator("#context")).to_have_text(re.compile(r"8\d% of context"))
    answer = answered(page, "c" * 3000)
    expect(answer.get_by_role("alert")).to_contain_text("The context is full")
    button(answer, "Leave them out and go on").click()
    expect(ended(answer)).to_contain_text("Noted.")
    assert [letter * 3000 in model.prompts[-1] for letter in "abc"] == [False, True, True]
    expect(page.locator(".user")).to_have_count(3)
    expect(page.locator(".divider + .question")).to_contain_text("bbb")

    # It is asked only once.
    expect(answered(page, "d" * 3000)).to_contain_text("Noted.")
    assert "bbb" not in model.prompts[-1]


def test_an_answer_that_fills_the_context_can_be_finished(page, model):
    model.say(THOUGHT + "Noted.")
    answered(page, "a" * 8000)
    model.respond(lambda prompt: THOUGHT + "x" * 200 if "aaa" in prompt else " End.")
    answer = answered(page, "More")
    button(answer, "Leave them out and go on").click()
    expect(answer.locator(".markdown")).to_have_text(re.compile(r"^x+ End\.$"))


def test_a_message_that_is_too_long_by_itself_can_be_edited(page, model):
    model.say(THOUGHT + "Fine.")
    answer = answered(page, "word " * 2000)
    expect(answer.get_by_role("alert")).to_contain_text("maximum context length")
    button(page, "Edit").click()
    expect(page.get_by_label("Your edit")).to_have_value("word " * 2000)
    page.get_by_label("Your edit").fill("Shorter")
    page.keyboard.press("Enter")
    expect(answer).to_contain_text("Fine.")


def test_selecting_copying_and_scrolling_stay_put_while_an_answer_streams(page, model):
    code = "".join(f"x{number} = {number}\n" for number in range(900))
    model.say(f"{THOUGHT}```python\n{code}", step_seconds=0.005)
    answer, scroller = ask(page), page.locator("#scroller")

    def grow():
        lines = answer.locator("pre").inner_text().count("\n")
        expect(answer).to_contain_text(f"x{lines + 8} = ")

    eventually(lambda: scroller.evaluate("view => view.scrollTop") > 100)  # it follows at first
    scroller.hover()
    page.mouse.wheel(0, -5000)
    eventually(lambda: scroller.evaluate("view => view.scrollTop") == 0)
    answer.locator("[data-kind=constant]").nth(12).dblclick()
    grow()
    assert page.evaluate("getSelection().toString()") == "12"
    assert scroller.evaluate("view => view.scrollTop") == 0
    page.keyboard.press("ControlOrMeta+c")
    assert page.evaluate("navigator.clipboard.readText()") == "12"
    assert copied(page, answer.locator(".code")).startswith("x0 = 0\nx1 = 1\n")

    page.get_by_label("Go to the latest text").click()
    grow()
    expect(answer.locator(".progress")).to_be_in_viewport()
    button(page, "Stop").click()


def test_each_chat_has_its_own_system_prompt_and_sampling(page, model):
    model.say(THOUGHT + "Arr, a long answer.")
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be a pirate.")
    page.get_by_label("Top-p").fill("7")
    button(page, "Done").click()
    expect(page.get_by_label("Top-p")).to_be_focused()  # it is refused
    page.get_by_label("Top-p").fill("")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Token limit").fill(str(len(THOUGHT) - 3))
    button(page, "Done").click()

    def sent(text):
        with page.expect_request("**/chat/completions") as asking:
            answered(page, text)
        body = asking.value.post_data_json
        return {name: body[name] for name in ("temperature", "top_p", "max_tokens") if name in body}

    chosen = {"temperature": 0, "max_tokens": len(THOUGHT) - 3}
    assert sent("Ahoy") == chosen
    assert model.prompts[-1].startswith("<|im_start|>system\nBe a pirate.<|im_end|>")
    expect(page.locator(".assistant")).to_contain_text("Cut at the token limit")
    button(page, "New chat").click()
    assert sent("Plain") == {}
    assert "pirate" not in model.prompts[-1]
    page.reload()
    page.get_by_role("link", name="Ahoy").click()
    expect(page.locator(".user")).to_have_text("Ahoy")
    assert sent("Again") == chosen
    assert "pirate" in model.prompts[-1]
