"""The page, in real Chromium."""

import json
import re
import threading
from contextlib import closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from pintpot.server.http.access import Access
from tests.support.page import LONG, THOUGHT, answered, ask, copied, eventually
from tests.support.scripted import scripted_runtime, serving

MARKDOWN = """\
## Plan 🍺

Some **bold**, `a < b` and [a link][later].

3. three
   - inner

4. four

| Name | Size |
|---|--:|
| kv | 5 |

```python
if a < b:

    print("&amp;")
```

[later]: https://example.com/docs"""


def test_an_answer_has_markdown_and_folded_reasoning_and_outlives_a_reload(page, model):
    model.say(THOUGHT + MARKDOWN, step_seconds=0.002)
    answer = answered(page)
    for _ in ("as streamed", "as reloaded"):
        expect(answer.get_by_role("link")).to_have_attribute("href", "https://example.com/docs")
        tags = answer.locator(".markdown > *").evaluate_all("all => all.map(e => e.localName)")
        assert tags == ["h2", "p", "ol", "table", "div"]
        expect(answer.locator("h2, strong, p > code")).to_have_text(["Plan 🍺", "bold", "a < b"])
        expect(answer.locator("ol[start='3'] ul > li")).to_have_text("inner")
        expect(answer.get_by_role("cell", name="5")).to_have_css("text-align", "right")
        assert copied(page, answer.locator(".code")) == 'if a < b:\n\n    print("&amp;")\n'
        keyword, string = (answer.locator(f"[data-kind={kind}]") for kind in ("keyword", "string"))
        assert (keyword.inner_text(), string.inner_text()) == ("if", '"&amp;"')
        colours = answer.locator("pre, pre [data-kind]").evaluate_all(
            "all => all.map(e => getComputedStyle(e).color)"
        )
        assert len(set(colours)) == len(colours) == 4
        expect(answer.get_by_text("Let me see.")).to_be_hidden()
        answer.get_by_text("Reasoning").click()
        expect(answer.get_by_text("Let me see.")).to_be_visible()
        page.reload()


def test_text_streams_with_a_live_speed_until_stopped(page, model, runtime):
    model.say(THOUGHT + LONG, step_seconds=0.01)
    answer = ask(page)
    expect(answer.locator("strong").nth(5)).to_have_text("5")
    assert answer.locator("strong").all_inner_texts()[:6] == list("012345")
    expect(answer.locator(".progress")).to_have_text(re.compile(r"^[\d.,]+ tokens/s$"))
    expect(page.locator("#activity")).to_have_text("1 running, 0 waiting")
    expect(page.locator("#speed")).to_have_text(re.compile(r"[1-9]"))
    page.get_by_role("button", name="Stop").click()
    expect(answer.locator("footer")).to_contain_text("Stopped")
    eventually(lambda: not runtime.stats().running)
    assert model.steps < len(LONG)
    expect(answer).to_contain_text("Paragraph 5.")
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_a_second_turn_reuses_the_first_and_a_new_chat_forgets_it(page, model, runtime):
    model.say(THOUGHT + "Yes.")
    answered(page, "A long first question. " * 20)
    first = model.prompts[-1]
    before = runtime.stats().totals
    footer = answered(page, "And?").locator("footer")
    assert model.prompts[-1].startswith(first + THOUGHT + "Yes.")
    totals = runtime.stats().totals
    reused = totals.cached_tokens - before.cached_tokens
    assert reused > 400
    expect(footer).to_contain_text(f"{reused} of {totals.prompt_tokens - before.prompt_tokens} ")
    expect(page.locator("#reuse")).to_have_text(
        f"{100 * totals.cached_tokens // totals.prompt_tokens}%"
    )

    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Think").uncheck()
    model.say("No.")
    expect(answered(page, "Afresh").locator("details")).to_be_hidden()
    assert model.prompts[-1] == "<|im_start|>user\nAfresh<|im_end|>\n<|im_start|>assistant\n"


def test_the_memory_bar_is_to_scale(tab, url):
    props = httpx.get(f"{url}/props", trust_env=False).json()
    gpu = {"name": "GPU 0", "available": 24 << 30, "peak": 18 << 30}
    props["plan"]["memory"]["devices"] = [gpu | {"parts": {"weights": 12 << 30, "kv": 6 << 30}}]
    tab.route("**/props", lambda route: route.fulfill(json=props))
    tab.goto(url)
    expect(tab.locator("#memory li")).to_have_text(["Weights12.0 GiB", "KV cache6.0 GiB"])
    expect(tab.locator("#memory")).to_contain_text("18.0 GiB of 24.0 GiB")
    shares = tab.evaluate(
        """[...document.querySelectorAll("#memory .bar span")]
            .map(part => part.offsetWidth / part.parentNode.offsetWidth)"""
    )
    assert shares == pytest.approx([0.5, 0.25], abs=0.01)


def test_a_key_is_asked_for_and_the_settings_name_this_server(tab, model, runtime):
    model.say(THOUGHT + "**Welcome**")
    with serving(runtime, 0.1, access=Access(keys=["sésame"])) as url:
        tab.goto(url)
        field = tab.get_by_label("API key")
        field.fill("guess")
        field.press("Enter")
        expect(tab.get_by_text("That key is wrong.")).to_be_visible()
        field.fill("sésame ")
        field.press("Enter")
        expect(field).to_be_hidden()
        tab.reload()
        expect(answered(tab).locator("strong")).to_have_text("Welcome")

        tab.get_by_role("button", name="Connect").click()
        setup = tab.locator("#client-setup")
        provider = json.loads(copied(tab, setup))["provider"]["pintpot"]
        assert provider["options"]["baseURL"] == f"{url}/v1"
        assert provider["models"]["scripted"]["limit"]["context"] == 8192
        for client in ("Codex", "Claude Code", "Cline", "Open WebUI"):
            tab.get_by_role("button", name=client).click()
            assert all(text in setup.inner_text() for text in (url, "scripted", "server's key"))
            assert "sésame" not in setup.inner_text()


def test_a_narrow_window_never_scrolls_sideways(page, model):
    page.set_viewport_size({"width": 340, "height": 640})
    wide = "".join(map(str, range(100)))
    model.say(f"{THOUGHT}{wide}\n\n```\n{wide}\n```\n\n|a|\n|-|\n|{wide}|")
    expect(answered(page, wide).get_by_role("cell", name=wide)).to_be_visible()
    views = {"History": "#history", "Status": "#status", "Connect": "#connect", "Chat": "#scroller"}
    for name, view in views.items():
        page.get_by_role("button", name=name, exact=True).click()
        expect(page.locator(view)).to_be_visible()
        assert page.locator(view).evaluate("view => view.scrollWidth") == 340
        assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_model_output_cannot_inject_html_or_load_anything(tab, url, model):
    markup = '<img src=/leak onerror="window.ran=1"><script>window.ran=1</script>'
    links = [
        "[a](javascript:window.ran=1) [b](JaVa&#x53;cript:window.ran=1) <javascript:window.ran=1>",
        f"[c](data:text/html,x) [d](/metrics) [e](file:///x) ![image]({url}/leak.png)",
    ]
    model.say(f"{markup}\n</think>\n\n{markup}\n\n{' '.join(links)}\n\n```{markup}\n{markup}\n```")
    requested = []
    tab.on("request", lambda request: requested.append(request.url))
    tab.goto(url)
    answer = answered(tab, markup)
    expect(answer.locator("pre")).to_have_text(markup)
    for place in (".user", ".reasoning div", ".markdown p"):
        expect(tab.locator(place).first).to_have_text(markup)
    expect(tab.locator("#chat-list a")).to_have_text(markup[:60])
    assert tab.locator(":is(#messages, #chat-list) :is(img, script)").count() == 0
    assert answer.locator("[href]").evaluate_all("all => all.map(a => a.href)") == [
        f"{url}/leak.png"
    ]
    assert tab.evaluate("window.ran") is None
    assert all(each.startswith(url) and "leak" not in each for each in requested)

    # Had any of it got through, the policy would still stop it.
    with pytest.raises(Exception, match="TrustedHTML"):
        tab.evaluate("markup => { document.body.innerHTML = markup }", markup)
    blocked = tab.evaluate(
        """source => new Promise(done => {
            document.onsecuritypolicyviolation = event => done(event.effectiveDirective);
            Object.assign(new Image(), { src: source, onerror: () => setTimeout(done, 20000) });
        })""",
        url.replace("127.0.0.1", "rebound.example"),
    )
    assert blocked == "img-src"


@contextmanager
def another_site(folder):
    """A page on another port of this machine."""
    (folder / "index.html").write_text("<!doctype html><title>Another site</title>")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


# Each way that a page has to send a body. The form's "name=value" is valid JSON.
DRIVE = """async url => {
    const route = url + "/v1/chat/completions";
    const body = '{"messages": [{"role": "user", "content": "Hi"}], "x": "="}';
    const read = call => call.then(answer => answer.status, () => "blocked");
    const headers = { "content-type": "application/json" };
    const results = [
        await read(fetch(route, { method: "POST", body, headers })),
        await read(fetch(url + "/props")),
    ];
    await fetch(route, { method: "POST", body, mode: "no-cors" }).catch(() => {});
    const make = (tag, properties, parent = document.body) =>
        parent.appendChild(Object.assign(document.createElement(tag), properties));
    const frame = make("iframe", { name: "sink" });
    const form = make("form", { action: route, method: "POST", enctype: "text/plain" });
    const [name, value] = body.split("=");
    make("input", { name, value }, form);
    form.target = "sink";
    await new Promise(loaded => { frame.onload = loaded; form.submit(); });
    return results;
}"""


def test_a_foreign_page_cannot_drive_the_server_unless_invited(tab, url, model, runtime, tmp_path):
    with another_site(tmp_path) as site:
        tab.goto(site)
        assert tab.evaluate(DRIVE, url) == ["blocked", "blocked"]
        assert not model.prompts

        with tab.expect_console_message(lambda message: "frame-ancestors" in message.text):
            tab.evaluate("url => { document.querySelector('iframe').src = url }", url)

        # The same script does drive a server that invites it, so the refusals above are ours.
        with serving(runtime, 0.1, access=Access(origins={site})) as inviting:
            tab.goto(site)
            assert tab.evaluate(DRIVE, inviting) == [200, 200]
            assert len(model.prompts) == 3


def test_a_page_that_points_its_own_name_here_is_refused(tab, url, model):
    rebound = url.replace("127.0.0.1", "rebound.example")
    assert tab.goto(rebound).status == 403
    assert tab.evaluate(DRIVE, rebound) == [403, 403]
    assert not model.prompts


def test_accepted_drafts_are_shown(tab):
    runtime, model = scripted_runtime(settings={"spec_type": "ngram"})
    text = "The quick brown fox jumps over the lazy dog, and then it runs far away."
    model.say(f"{THOUGHT}{text}", step_seconds=0.002)
    with closing(runtime), serving(runtime, keep_alive_seconds=0.1) as url:
        tab.goto(url)
        expect(answered(tab, text)).to_contain_text(re.compile(r"\d+ of \d+ drafts accepted"))
        expect(tab.locator("#drafts")).to_have_text(re.compile(r"Look-up drafts: \d+% of \d+"))
