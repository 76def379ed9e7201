"""Attaching images on the page, in real Chromium."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.images import BLUE, GREEN, RED, image_file
from tests.support.scripted import ScriptedEncoder, scripted_runtime, serving

GIVE = """([how, name, type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type }));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    const event = new (how === "paste" ? ClipboardEvent : DragEvent)(how, options);
    document.getElementById("prompt").dispatchEvent(event);
}"""


@pytest.fixture
def with_vision(tab):
    encoder = ScriptedEncoder()
    runtime, model = scripted_runtime(encoder=encoder)
    model.say("Hm</think>Seen")
    with closing(runtime), serving(runtime, keep_alive_seconds=0.1) as url:
        tab.goto(url)
        expect(tab.get_by_role("button", name="Attach image")).to_be_visible()
        yield tab, model, encoder


def give(page, how, name, data, kind="image/png"):
    page.evaluate(GIVE, [how, name, kind, list(data)])


def send(page, text, turn):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator(".assistant").nth(turn)).to_have_attribute("aria-busy", "false")


def test_chosen_pasted_and_dropped_images_reach_the_model_and_stay(with_vision):
    page, model, encoder = with_vision
    with page.expect_file_chooser() as choosing:
        page.get_by_role("button", name="Attach image").click()
    choosing.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": image_file(RED)})
    expect(page.locator("#attachments img")).to_have_count(1)
    give(page, "paste", "<b>.png", image_file(GREEN))
    give(page, "drop", "unwanted.png", image_file((9, 9, 9)))
    give(page, "drop", "c.png", image_file(BLUE))
    page.get_by_label("Remove unwanted.png").click()
    send(page, "", 0)
    assert encoder.colours == [RED, GREEN, BLUE]
    expect(page.locator("#attachments img")).to_have_count(0)
    page.reload()
    expect(page.locator(".user").get_by_alt_text("<b>.png")).to_have_js_property("naturalWidth", 64)
    send(page, "And now?", 1)
    assert (model.prompts[-1].count("<|vision_start|>"), len(encoder.colours)) == (3, 3)


def test_a_bad_file_is_named_and_nothing_is_lost(with_vision):
    page = with_vision[0]
    give(page, "drop", "notes.pdf", b"%PDF", "application/pdf")
    expect(page.get_by_role("status")).to_have_text("notes.pdf is not a PNG, JPEG or WebP image.")
    give(page, "drop", "cut.png", image_file()[:60])
    send(page, "What is this?", 0)
    expect(page.locator(".assistant").get_by_role("alert")).to_contain_text("damaged")
    expect(page.get_by_label("Message")).to_have_value("What is this?")
    expect(page.get_by_label("Remove cut.png")).to_be_visible()


def test_without_an_encoder_the_page_names_the_fix(page):
    give(page, "drop", "a.png", image_file())
    expect(page.get_by_role("status")).to_contain_text("--mmproj")
    expect(page.get_by_role("button", name="Attach image")).to_be_hidden()
