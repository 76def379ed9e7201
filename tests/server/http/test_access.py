"""API keys, and the checks on Host and Origin. Every request goes to the test's own server."""

import anthropic
import openai
import pytest
from starlette.datastructures import Headers

from pintpot.errors import SettingsError
from pintpot.server.http.access_flags import access_from
from tests.server.samples import CHAT, HI, ROUTES, USER, own_server

BROWSER = {"user-agent": "Mozilla/5.0"}
PROXIED = {"x-forwarded-for": "192.0.2.1"}
OVER_TLS = BROWSER | {"origin": "https://llm.example.com", "sec-fetch-site": "same-origin"}
REBOUND = BROWSER | {"host": "evil.example:8080"}


def refusal(headers, exposed=False, reads=False, **flags):
    access = access_from("0.0.0.0" if exposed else "127.0.0.1", exposed, **flags)
    return access.refusal(Headers({"host": "127.0.0.1:8080"} | headers), 8080, reads)


@pytest.mark.parametrize("exposed", [False, True])
@pytest.mark.parametrize(
    "headers",
    [
        {},
        *(
            BROWSER | {"host": host, "origin": f"http://{host}"}
            for host in (
                *("localhost:8080", "[::1]:8080", "192.168.1.5:9000", "pintpot:8080", "Box.Local."),
                *("box.lan", "host.docker.internal:8080", "box.tail1234.ts.net"),
            )
        ),
        {"origin": "http://localhost:8080"},
        {"origin": "vscode-webview://1a2b"},
        {"origin": "chrome-extension://abcdef"},
        {"origin": "app://obsidian.md"},
        {"origin": "http://tauri.localhost"},
        PROXIED | {"host": "llm.example.com"},
        PROXIED | {"host": "llm.example.com:8443"},
        {"host": "llm.example.com:8080", "via": "1.1 Caddy"},
        PROXIED | OVER_TLS | {"host": "llm.example.com"},
        PROXIED | BROWSER | {"host": "llm.example.com", "sec-fetch-site": "none"},
        OVER_TLS,  # a proxy that replaces Host, as nginx does by default
    ],
    ids=str,
)
def test_honest_clients_pass(headers, exposed):
    assert refusal(headers, exposed) is None


@pytest.mark.parametrize("exposed", [False, True])
@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://evil.example"},
        {"origin": "null"},
        {"origin": "http://localhost:3000"},
        {"origin": "http://127.0.0.1:3000", "host": "0.0.0.0:8080"},
        {"origin": "http://192.168.1.9:8080"},
        {"origin": "http://127.0.0.1.evil.example:8080"},
        {"origin": "https://evil.example", "sec-fetch-site": "cross-site"},
        {"origin": "http://["},
        REBOUND,
        REBOUND | {"host": "localhost.evil.example"},
        # A page that has rebound its name can set any header but Host, Origin and Sec-*.
        REBOUND | {"origin": "http://evil.example:8080"},
        REBOUND | PROXIED | {"origin": "http://evil.example:8080", "user-agent": "curl"},
    ],
    ids=str,
)
def test_foreign_pages_are_refused(headers, exposed):
    assert "add it to --" in refusal(headers, exposed)


def test_any_name_will_do_for_a_program_on_the_network():
    public = {"host": "gpu.example.edu:8080"}
    assert (refusal(public, exposed=True), bool(refusal(public))) == (None, True)


@pytest.mark.parametrize("more", [{}, PROXIED, {"via": "1.1 Caddy"}], ids=str)
def test_a_get_under_an_unknown_name_needs_more_than_a_programs_headers(more):
    forged = {"host": "evil.example:8080", "user-agent": "curl"} | more
    assert "--allowed-hosts" in refusal(forged, exposed=True, reads=True)
    for flags in ({"api_key": "k"}, {"tls": True}, {"allowed_hosts": "evil.example"}):
        assert refusal(forged, exposed=True, reads=True, **flags) is None


def test_a_page_cannot_read_through_a_proxy_or_by_passing_for_one(http):
    def status(method, path, port):
        headers = PROXIED | {"host": f"evil.example:{port}", "user-agent": "curl"}
        return http.request(method, path, headers=headers, json=HI).status_code

    for path in ("/props", "/metrics", "/v1/models", "/openapi.json", "/"):
        assert status("GET", path, 443) == status("HEAD", path, 443) == 403
    assert status("GET", "/health", 443) == status("POST", CHAT, 443) == 200
    assert status("POST", CHAT, http.base_url.port) == 403


def test_the_flags_let_more_in():
    page = REBOUND | {"origin": "http://evil.example:8080"}
    for hosts in ("a.example, EVIL.example:8080", "http://evil.example/", "*"):
        assert refusal(page, allowed_hosts=hosts) is None
    for origins in ("https://Chat.example:443/", "*"):
        assert refusal({"origin": "https://chat.example"}, cors_origins=origins) is None
    assert refusal({"origin": "https://chat.example"}, allowed_hosts="*")


def test_a_refused_request_does_no_work(http, model):
    for headers in ({"origin": "https://evil.example"}, REBOUND):
        for response in (
            *(http.post(path, json=HI, headers=headers) for path in ROUTES),
            http.get("/props", headers=headers),
            http.options(CHAT, headers=headers | {"access-control-request-method": "POST"}),
        ):
            assert response.status_code == 403
            assert "access-control-allow-origin" not in response.headers
    assert model.steps == 0


@pytest.fixture(scope="module")
def locked():
    access = access_from("127.0.0.1", False, "one, two", cors_origins="https://chat.example")
    with own_server(access=access) as (http, _):
        yield http


def test_every_route_but_health_needs_the_key(locked):
    described = locked.get("/openapi.json", headers={"x-api-key": "one"}).json()["paths"]
    routes = [(method, path) for path, methods in described.items() for method in methods]
    routes += [("post", "/chat/completions"), ("get", "/models"), ("get", "/openapi.json")]
    statuses = {path: locked.request(method, path).status_code for method, path in routes}
    assert (statuses.pop("/health"), set(statuses.values())) == (200, {401})
    assert {*ROUTES, "/props", "/metrics"} < set(statuses)


@pytest.mark.parametrize("value", [b"Bearer on", b"Bearer ", b"one", b"Basic one", b"Bearer \xe9"])
def test_wrong_keys(locked, value):
    assert locked.get("/props", headers={"authorization": value.strip()}).status_code == 401


def test_the_official_clients_keys(locked):
    url, ask = str(locked.base_url), {"model": "", "messages": USER, "max_tokens": 1}
    for key in ({"api_key": "one"}, {"auth_token": "two"}):
        assert anthropic.Anthropic(base_url=url, **key).messages.create(**ask).type == "message"
    assert openai.OpenAI(base_url=f"{url}/v1", api_key="two").chat.completions.create(**ask).id
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic.Anthropic(base_url=url, api_key="three").messages.create(**ask)
    with pytest.raises(openai.AuthenticationError, match="key is wrong"):
        openai.OpenAI(base_url=f"{url}/v1", api_key="three").models.list()


@pytest.mark.parametrize("origin", ["https://chat.example", "vscode-webview://1a2b"])
def test_an_invited_page_can_ask_and_read(locked, origin):
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    responses = [
        locked.options(CHAT, headers={"origin": origin} | asks),
        locked.post(
            CHAT, json=HI | {"stream": True}, headers={"origin": origin, "x-api-key": "one"}
        ),
        locked.post(CHAT, json=HI, headers={"origin": origin}),
    ]
    assert [response.status_code for response in responses] == [200, 200, 401]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {origin}


def test_a_key_file_as_notepad_saves_it(tmp_path):
    (path := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone \r\n\r\n# old\r\ntwo")
    assert access_from("", False, "zero", str(path)).keys == ["zero", "one", "two"]


def test_mistakes_in_the_flags_are_named(tmp_path):
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "ansi").write_text("cl\u00e9", "cp1252")
    for name, problem in (("empty", "no key"), ("ansi", "UTF-8"), ("absent", "Cannot read")):
        with pytest.raises(SettingsError, match=problem):
            access_from("", False, api_key_file=str(tmp_path / name))
    with pytest.raises(SettingsError, match="such as http://"):
        access_from("", False, cors_origins="chat.example")
