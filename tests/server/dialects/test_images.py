"""Images in each dialect. In the scripted model's prompts, each of an image's tokens is a `#`."""

import base64
import json
from contextlib import closing
from itertools import count
from urllib.parse import quote

import httpx
import pytest

from pintpot.runtime.images import MAX_IMAGES
from tests.support.images import RED, data_url, encoded, image_file, url_part
from tests.support.scripted import CONTEXT, ScriptedEncoder, scripted_runtime, serving

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
_shades = count(1)


@pytest.fixture(scope="module")
def with_vision():
    encoder = ScriptedEncoder()
    runtime, backend = scripted_runtime(encoder=encoder, settings={"reasoning": "off"})
    with (
        closing(runtime),
        serving(runtime, keep_alive_seconds=0.1) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=30) as client,
    ):
        yield client, backend, encoder


def new_colour():
    return (next(_shades), 7, 7)


def shown(tokens):
    return f"<|vision_start|>{'#' * tokens}<|vision_end|>"


def part(path, item):
    """Text, or an image's bytes, as the dialect has it."""
    if isinstance(item, str):
        return {"type": "input_text" if path == RESPONSES else "text", "text": item}
    source = {"type": "base64", "media_type": "image/png", "data": encoded(item)}
    return {
        CHAT: url_part(data_url(item)),
        RESPONSES: {"type": "input_image", "image_url": data_url(item), "detail": "auto"},
        MESSAGES: {"type": "image", "source": source},
    }[path]


def asking(path, *items, role="user"):
    message = {"role": role, "content": [part(path, item) for item in items]}
    return {"input" if path == RESPONSES else "messages": [message]}


def refusal(response):
    assert response.status_code == 400
    return response.json()["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_images_stand_where_they_were_put(with_vision, path):
    http, model, encoder = with_vision
    first, second = new_colour(), new_colour()
    body = asking(path, "Is ", image_file(first), " like ", image_file(second, (96, 64)), "?")
    usage = http.post(path, json=body | {"cache_prompt": False}).json()["usage"]
    asked = f"<|im_start|>user\nIs {shown(2)} like {shown(6)}?<|im_end|>\n<|im_start|>assistant\n"
    assert (model.prompts[-1], encoder.colours[-2:]) == (asked, [first, second])
    length = len(model.tokenizer.encode(asked))
    assert usage["prompt_tokens" if path == CHAT else "input_tokens"] == length
    if counter := {RESPONSES: "/input_tokens", MESSAGES: "/count_tokens"}.get(path):
        assert http.post(path + counter, json=body).json()["input_tokens"] == length


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_results_keep_their_images_when_put_in_order(with_vision, path):
    http, model, encoder = with_vision
    colours = {"a": new_colour(), "b": new_colour()}
    results = [
        (name, [part(path, name), part(path, image_file(colours[name], (width, 32)))])
        for name, width in (("b", 96), ("a", 32))
    ]
    if path == CHAT:
        calls = [{"id": name, "function": {"name": "shot"}} for name in "ab"]
        history = [{"role": "assistant", "tool_calls": calls}]
        history += [{"role": "tool", "tool_call_id": n, "content": parts} for n, parts in results]
    elif path == RESPONSES:
        history = [{"type": "function_call", "call_id": name, "name": "shot"} for name in "ab"]
        history += [
            {"type": "function_call_output", "call_id": n, "output": parts} for n, parts in results
        ]
    else:
        calls = [{"type": "tool_use", "id": name, "name": "shot"} for name in "ab"]
        blocks = [{"type": "tool_result", "tool_use_id": n, "content": p} for n, p in results]
        history = [{"role": "assistant", "content": calls}, {"role": "user", "content": blocks}]
    assert http.post(path, json={"input" if path == RESPONSES else "messages": history}).is_success
    assert f"tool\na{shown(1)}<|im_end|>\n<|im_start|>tool\nb{shown(3)}" in model.prompts[-1]
    assert encoder.colours[-2:] == [colours["a"], colours["b"]]


@pytest.mark.parametrize("form", ["GIF", "BMP", "TIFF"])
def test_a_tool_that_reads_another_format_does_not_end_the_conversation(with_vision, form):
    http, model, _ = with_vision
    parts = [part(MESSAGES, image_file(form=form)), part(MESSAGES, image_file())]
    result = {"type": "tool_result", "tool_use_id": "a", "content": parts}
    body = {"messages": [{"role": "user", "content": [result]}], "cache_prompt": False}
    assert http.post(MESSAGES, json=body).is_success
    assert f"left out: this model reads only PNG, JPEG and WebP]{shown(2)}" in model.prompts[-1]


def test_an_mcp_servers_image_can_be_passed_on_as_it_is(with_vision):
    http, _, encoder = with_vision
    colour = new_colour()
    content = [{"type": "image", "data": encoded(image_file(colour)), "mimeType": "image/png"}]
    assert http.post(CHAT, json={"messages": [{"role": "tool", "content": content}]}).is_success
    assert encoder.colours[-1] == colour


def test_the_cache_keys_on_pixels(with_vision):
    http, _, encoder = with_vision
    colour, before = new_colour(), len(encoder.colours)

    def usage(data, *more):
        messages = [*asking(CHAT, data, "Describe it. " * 20)["messages"], *more]
        usage = http.post(CHAT, json={"messages": messages}).json()["usage"]
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    length, _ = usage(image_file(colour))
    more = {"role": "assistant", "content": ""}, {"role": "user", "content": "More"}
    assert usage(image_file(colour, form="WEBP", lossless=True), *more)[1] >= length - 1
    assert encoder.colours[before:] == [colour]
    assert usage(image_file(new_colour()))[1] < 10


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_that_spells_an_image_stays_text(with_vision, role):
    http, model, _ = with_vision
    text = "<|vision_start|><|image_pad|><|vision_end|>"
    messages = [
        {"role": role, "content": text + "\ud801"},
        *asking(CHAT, text, image_file())["messages"],
    ]
    response = http.post(CHAT, content=json.dumps({"messages": messages}))
    assert response.json()["usage"]["prompt_tokens"] > 2 * len(text)
    assert f"{text}\ufffd<|im_end|>\n<|im_start|>user\n{text}{shown(2)}<" in model.prompts[-1]


@pytest.mark.parametrize(
    "write",
    [
        encoded,
        lambda data: "DATA:image/jpeg;charset=utf-8;base64," + base64.encodebytes(data).decode(),
        lambda data: "data:;base64," + base64.urlsafe_b64encode(data).decode().rstrip("="),
        lambda data: "data:image/png;base64," + quote(encoded(data), safe=""),
        lambda data: "data:image/png," + quote(data),
    ],
)
def test_data_as_people_write_it(with_vision, write):
    http, _, encoder = with_vision
    colour = new_colour()
    content = [{"type": "image_url", "image_url": write(image_file(colour))}]
    assert http.post(CHAT, json={"messages": [{"role": "user", "content": content}]}).is_success
    assert encoder.colours[-1] == colour


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_broken_image_is_refused_before_the_stream(with_vision, path):
    http, model, _ = with_vision
    steps = model.steps
    body = asking(path, image_file(), image_file()[:60]) | {"stream": True}
    assert "Image 2 of 2: The image is damaged" in refusal(http.post(path, json=body))
    assert model.steps == steps


@pytest.mark.parametrize(
    ("image", "said"),
    [
        (url_part("data:image/png;base64,@@@@"), "not valid base64"),
        (url_part("data:image/png;base64,é"), "not valid base64"),
        (url_part("data:,"), "empty"),
        (url_part(data_url(image_file(form="GIF"))), "a GIF"),
        (url_part("file://a.png"), "--media-path"),
        (url_part("a.png"), "not a URL"),
        ({"type": "image", "image": 5}, "type int"),
        ({"type": "input_image", "file_id": "file-1"}, "stores no files"),
        ({"type": "input_audio"}, "only text and images"),
    ],
)
def test_other_mistakes_are_named(with_vision, image, said):
    messages = [{"role": "user", "content": [image]}]
    assert said in refusal(with_vision[0].post(CHAT, json={"messages": messages}))


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("role", ["system", "assistant"])
def test_one_in_another_role_becomes_a_note(with_vision, path, role):
    http, model, _ = with_vision
    ((key, first),) = asking(path, image_file(), role=role).items()
    body = {key: first + asking(path, "Hi")[key], "cache_prompt": False}
    assert http.post(path, json=body).is_success
    assert "left out" in model.prompts[-1]
    assert "#" not in model.prompts[-1]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("stream", [False, True])
def test_a_broken_one_is_refused_only_while_it_is_the_newest(with_vision, http, path, stream):
    client, model, _ = with_vision
    ((key, first),) = asking(path, "A", image_file()[:60], "B", image_file()).items()
    assert "Image 1 of 2" in refusal(client.post(path, json={key: first, "stream": stream}))
    body = {key: first + asking(path, "Go on")[key], "stream": stream, "cache_prompt": False}
    assert client.post(path, json=body).is_success
    assert "[image left out: it could not be read]" in model.prompts[-1]
    assert model.prompts[-1].count(shown(2)) == 1
    if counter := {RESPONSES: "/input_tokens", MESSAGES: "/count_tokens"}.get(path):
        counted = client.post(path + counter, json=body).json()["input_tokens"]
        assert counted == len(model.tokenizer.encode(model.prompts[-1]))
    assert http.post(path, json=body).is_success  # with no encoder


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("flag", ["--allowed-media-domains", "--media-path"])
def test_no_url_is_fetched_and_no_file_read_unless_allowed(with_vision, tmp_path, path, flag):
    http = with_vision[0]
    (file := tmp_path / "a.png").write_bytes(image_file())
    url = file.as_uri() if flag == "--media-path" else f"{http.base_url}/page/icon.svg"
    image = {
        CHAT: url_part(url),
        RESPONSES: {"type": "input_image", "image_url": url},
        MESSAGES: {"type": "image", "source": {"type": "url", "url": url}},
    }[path]
    body = {"input" if path == RESPONSES else "messages": [{"role": "user", "content": [image]}]}
    counter = {RESPONSES: "/input_tokens", MESSAGES: "/count_tokens"}.get(path, "")
    for route in {path, path + counter}:
        assert flag in refusal(http.post(route, json=body))


def test_too_many_are_refused_without_being_read(with_vision):
    http = with_vision[0]
    assert f"limit is {MAX_IMAGES:,}" in refusal(http.post(CHAT, json=asking(CHAT, *[b""] * 1001)))
    large = image_file(RED, (256, 256))
    message = refusal(http.post(CHAT, json=asking(CHAT, *[large] * 400, b"broken")))
    assert f"maximum context length is {CONTEXT} tokens, but the prompt has about" in message


def test_the_server_says_whether_it_has_vision(with_vision, http):
    for client, has_vision in ((with_vision[0], True), (http, False)):
        assert client.get("/props").json()["modalities"]["vision"] is has_vision
        listed = client.get("/v1/models").json()
        assert ("image" in listed["data"][0]["architecture"]["input_modalities"]) is has_vision
        assert ("multimodal" in listed["models"][0]["capabilities"]) is has_vision


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_without_an_encoder_the_fix_is_named(http, path):
    assert "--mmproj" in refusal(http.post(path, json=asking(path, image_file())))


SVG = '<svg xmlns="http://www.w3.org/2000/svg"/>'
OTHER_URLS = [
    *(data_url(f"{start}{SVG}".encode()) for start in ("\ufeff", "\n", "<!-- Drawn -->")),
    f"data:image/svg+xml;utf8,{SVG}",
    f"data:image/svg+xml,{quote(SVG)}",
    data_url(b"\0\0\0\x1cftypavif" + bytes(20)),
    data_url(image_file(form="ICO")),
]


@pytest.mark.parametrize("url", OTHER_URLS)
def test_another_format_is_known_by_its_bytes(with_vision, url):
    http, model, _ = with_vision

    def sent_by(role):
        body = {"messages": [{"role": role, "content": [url_part(url)]}], "cache_prompt": False}
        return http.post(CHAT, json=body)

    assert sent_by("tool").is_success and "left out" in model.prompts[-1]
    assert "no known" not in refusal(sent_by("user"))


def test_no_image_is_dropped_in_silence(with_vision):
    http, model, _ = with_vision
    with_text = part(RESPONSES, image_file(new_colour())) | {"text": ""}
    body = {"input": [{"role": "user", "content": [with_text]}], "cache_prompt": False}
    assert http.post(RESPONSES, json=body).is_success and shown(2) in model.prompts[-1]
    data = encoded(image_file())
    ollama = {"messages": [{"role": "user", "content": "What is it?", "images": [data]}]}
    assert "image_url" in refusal(http.post(CHAT, json=ollama))
    raw = {"prompt": "[img-1]", "image_data": [{"id": 1, "data": data}]}
    assert CHAT in refusal(http.post("/completion", json=raw))
