import json
import subprocess
import tomllib

import httpx
import pytest

from pintpot.server.http.access import Access
from pintpot.server.page.clients import Endpoint, setups
from pintpot.server.page.markdown import MAX_CHARACTERS
from tests.support.paths import ROOT
from tests.support.scripted import serving


def status(method, url, **options):
    return httpx.request(method, url, trust_env=False, timeout=60, **options).status_code


def test_only_the_files_need_no_key(runtime):
    with serving(runtime, 0.1, access=Access(keys=["secret"])) as url:
        assert status("HEAD", url) == status("GET", f"{url}/page/main.js") == 200
        assert status("POST", f"{url}/page/markdown", json={"text": "a"}) == 401
        assert status("POST", f"{url}/page/clients", json={"address": url}) == 401


def test_the_page_can_be_turned_off(runtime):
    with serving(runtime, 0.1, page=False) as url:
        assert status("GET", url) == 404
        assert status("POST", f"{url}/page/markdown", json={"text": "a"}) == 404


@pytest.mark.parametrize("name", ["routes.py", "..%2Froutes.py", "nothing.js"])
def test_no_other_file_is_served(url, name):
    assert status("GET", f"{url}/page/{name}") == 404


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("markdown", {"text": "a" * (MAX_CHARACTERS + 1)}),
        ("markdown", {"text": 1}),
        ("clients", {"address": "localhost"}),
        ("clients", {}),
    ],
)
def test_a_bad_body_gets_400(url, route, body):
    assert status("POST", f"{url}/page/{route}", json=body) == 400


def test_any_model_name_stays_text_in_each_clients_syntax():
    name = 'it\'s "$(echo odd)" \\ `true` 🍺\x7f'
    text = {s.client: s.text for s in setups(Endpoint("http://[::1]:80", name, 4096, False))}
    assert list(json.loads(text["OpenCode"])["provider"]["pintpot"]["models"]) == [name]
    assert tomllib.loads(text["Codex"])["model"] == name
    script = text["Claude Code"] + '\nprintf %s "$ANTHROPIC_MODEL"'
    assert subprocess.check_output(["sh", "-c", script]).decode() == name


def test_the_manual_gives_the_settings_that_the_page_does():
    manual = (ROOT / "docs" / "guide" / "connect-an-agent.md").read_text("utf-8")
    for setup in setups(Endpoint("http://127.0.0.1:8080", "qwen3.6", 262_144, False)):
        assert setup.text in manual
        assert all(f"| {label} | `{value}` |" in manual for label, value in setup.fields)
