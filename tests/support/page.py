"""What a user does on the page, in Playwright's terms."""

import time

from playwright.sync_api import expect

THOUGHT = "Let me see.\n</think>\n\n"
LONG = "\n\n".join(f"Paragraph **{number}**." for number in range(300))
_GIVE = """([how, name, type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type }));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    const event = new (how === "paste" ? ClipboardEvent : DragEvent)(how, options);
    document.getElementById("prompt").dispatchEvent(event);
}"""


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message", exact=True)


def give(page, how, name, data, kind="image/png"):
    """`how` is paste or drop."""
    page.evaluate(_GIVE, [how, name, kind, list(data)])


def ended(answer):
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def ask(page, text="Hello"):
    """The answer, which may still be growing."""
    asked = page.locator(".assistant").count()
    box(page).fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").nth(asked)


def answered(page, text="Hello"):
    return ended(ask(page, text))


def copied(page, within):
    page.evaluate("navigator.clipboard.writeText('')")
    within.get_by_role("button", name="Copy").click()
    return eventually(lambda: page.evaluate("navigator.clipboard.readText()"))


def eventually(value):
    deadline = time.monotonic() + 60
    while not (result := value()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result
