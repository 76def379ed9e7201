"""Attaching files on the page, in real Chromium."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.images import BLUE, GREEN, RED, image_file
from tests.support.page import THOUGHT, answered, box, button, ended, give
from tests.support.scripted import ScriptedEncoder, scripted_runtime, serving


@pytest.fixture
def with_vision(tab):
    encoder = ScriptedEncoder()
    runtime, model = scripted_runtime(encoder=encoder)
    model.say("Hm</think>Seen")
    with closing(runtime), serving(runtime, keep_alive_seconds=0.1) as url:
        tab.goto(url)
        expect(tab.locator("#model")).to_have_value("scripted")
        yield tab, model, encoder


def test_chosen_pasted_and_dropped_images_reach_the_model_and_stay(with_vision):
    page, model, encoder = with_vision
    with page.expect_file_chooser() as choosing:
        button(page, "Attach").click()
    choosing.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": image_file(RED)})
    expect(page.locator("#attachments img")).to_have_count(1)
    give(page, "paste", "<b>.png", image_file(GREEN))
    give(page, "drop", "unwanted.png", image_file((9, 9, 9)))
    give(page, "drop", "c.png", image_file(BLUE))
    page.get_by_label("Remove unwanted.png").click()
    answered(page, "")
    assert encoder.colours == [RED, GREEN, BLUE]
    expect(page.locator("#attachments img")).to_have_count(0)
    page.reload()
    expect(page.locator(".user").get_by_alt_text("<b>.png")).to_have_js_property("naturalWidth", 64)
    answered(page, "And now?")
    assert (model.prompts[-1].count("<|vision_start|>"), len(encoder.colours)) == (3, 3)


def test_a_draft_and_its_image_outlive_a_reload(with_vision):
    page, _, encoder = with_vision
    give(page, "drop", "a.png", image_file(RED))
    expect(page.locator("#attachments img")).to_have_count(1)
    box(page).fill("Half a\nthought")
    page.reload()
    expect(box(page)).to_have_value("Half a\nthought")
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 64)
    button(page, "Send").click()
    expect(page.locator(".assistant")).to_contain_text("Seen")
    assert encoder.colours == [RED]


def test_a_damaged_image_can_be_taken_out_of_its_message(with_vision):
    page = with_vision[0]
    give(page, "drop", "cut.png", image_file()[:60])
    expect(answered(page, "What is this?").get_by_role("alert")).to_contain_text("damaged")
    button(page, "Edit").click()
    page.get_by_label("Remove cut.png").click()
    button(page, "Ask again").click()
    expect(ended(page.locator(".assistant"))).to_contain_text("Seen")
    expect(page.locator(".user")).to_have_text("What is this?")


def test_text_and_source_files_join_the_message(page, model):
    model.say(THOUGHT + "Read.")
    with page.expect_file_chooser() as choosing:
        button(page, "Attach").click()
    source = "\ufeffa = '<b>é'\r\n```\r\n".encode()
    choosing.value.set_files({"name": "a.py", "mimeType": "text/x-python", "buffer": source})
    expect(page.locator("#attachments summary")).to_have_text("a.py 2 lines")
    give(page, "drop", "notes", "Notepad\u2019s".encode("utf-16"), "")
    answered(page, "Explain")
    files = "File: a.py\n````\na = '<b>é'\n```\n````\n\nFile: notes\n```\nNotepad\u2019s\n```"
    assert f"user\n{files}\n\nExplain<|im_end|>" in model.prompts[-1]
    expect(page.locator(".user summary")).to_have_text(["a.py 2 lines", "notes 1 line"])


def test_a_file_that_cannot_be_used_is_named_with_the_fix(page):
    box(page).fill("Kept")
    for name, data, kind, words in [
        ("a.png", image_file(), "image/png", "--mmproj"),
        ("a.pdf", b"%PDF-1.7", "application/pdf", "a.pdf is not plain text"),
        ("a.txt", "one\ncafé".encode("cp1252"), "text/plain", "Line 2 of a.txt is not UTF-8"),
        ("b.txt", b"", "text/plain", "b.txt is empty"),
    ]:
        give(page, "drop", name, data, kind)
        expect(page.locator("#attach-problem")).to_contain_text(words)
    expect(page.locator("#attachments li")).to_have_count(0)
    expect(box(page)).to_have_value("Kept")
