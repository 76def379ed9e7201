"""Pulling, listing, loading and deleting, over a mock hub. What is loaded is a scripted model."""

import threading
from contextlib import contextmanager
from datetime import UTC, datetime

import httpx
import ollama
import pytest

from pintpot.hub import download
from pintpot.runtime.catalog import LocalModels
from pintpot.runtime.switcher import Switcher
from pintpot.server.http.access import Access
from tests.server.samples import CHAT, USER, wait_until
from tests.support.scripted import CONTEXT, scripted_runtime, serving

NAME = "maker/tiny-GGUF:Q8_0"


@pytest.fixture
def store(hub, standin, tmp_path, monkeypatch):
    """Starts a server with no model. The hub has one."""
    for variable in ("HOME", "OLLAMA_MODELS", "LLAMA_CACHE"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    hub.repos["maker/tiny-GGUF"] = {"tiny-Q8_0.gguf": standin("tiny-llama", "Q8_0").read_bytes()}

    def load(entry):
        runtime, backend = scripted_runtime("llama")
        backend.say("x" * 1000, step_seconds=0.01)
        return runtime

    @contextmanager
    def start(**options):
        with (
            serving(Switcher(LocalModels(load)), 1, **options) as url,
            ollama.Client(url, trust_env=False) as client,
            httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
        ):
            yield client, http

    return start


def test_a_server_of_one_model_neither_pulls_nor_deletes(store):
    with store() as (client, _), serving(scripted_runtime("llama")[0], 1) as url:
        client.pull(NAME)
        for method, path in (("POST", "pull"), ("DELETE", "delete")):
            reply = httpx.request(method, f"{url}/api/{path}", json={"model": NAME})
            assert reply.status_code == 403 and "without -m" in reply.text
        assert len(client.list().models) == 1


def test_from_pull_to_delete(store, hub, tmp_path):
    size = len(hub.repos["maker/tiny-GGUF"]["tiny-Q8_0.gguf"])
    with store() as (client, _):
        first, *steps, last = client.pull(f"hf.co/{NAME}", stream=True)
        assert (first.status, last.status) == ("pulling manifest", "success")
        assert steps[-1].completed == steps[-1].total == size
        assert client.pull(NAME).status == "success"
        (listed,) = client.list().models
        assert (listed.model, listed.size, listed.details.quantization_level) == (
            NAME,
            size,
            "Q8_0",
        )
        shown = client.show(NAME)
        assert shown.capabilities == ["completion", "tools"]
        assert shown.modelinfo["general.architecture"] == shown.details.family == "llama"
        assert shown.modelinfo["llama.context_length"] > 0 and not client.ps().models

        assert client.chat(NAME, keep_alive="10m").done_reason == "load"
        (running,) = client.ps().models
        assert (running.model, running.context_length, running.size_vram) == (NAME, CONTEXT, 0)
        assert 500 < (running.expires_at - datetime.now(UTC)).total_seconds() <= 600
        assert client.show(NAME).modelinfo["llama.context_length"] == CONTEXT
        assert client.generate(NAME, "", keep_alive=0).done_reason == "unload"
        assert not client.ps().models

        answer = client.chat(NAME, USER, stream=True)
        next(answer)
        with pytest.raises(ollama.ResponseError, match=r"in use.*409"):
            client.delete(NAME)
        answer.close()
        wait_until(lambda: not client.ps().models)
        assert client.delete(NAME).status == "success"
        assert not client.list().models and not list(tmp_path.rglob("*.gguf"))
        with pytest.raises(ollama.ResponseError, match=r"no model called.*404"):
            client.delete(NAME)


def test_a_pull_that_fails_says_why(store):
    with store() as (client, _):
        with pytest.raises(ollama.ResponseError, match="owner/repo"):
            list(client.pull("llama3:8b", stream=True))
        with pytest.raises(ollama.ResponseError, match="maker/gone"):
            client.pull("maker/gone")


def test_hanging_up_stops_a_pull_and_the_next_resumes_it(store, hub, monkeypatch, tmp_path):
    monkeypatch.setattr(download, "RETRY_SECONDS", (0.05,) * 10**4)  # it would try for minutes
    hub.fail_from = len(hub.repos["maker/tiny-GGUF"]["tiny-Q8_0.gguf"]) - 1000
    with store() as (client, _):
        steps = client.pull(NAME, stream=True)
        next(step for step in steps if step.completed == hub.fail_from)
        steps.close()
        wait_until(lambda: "pintpot-pull" not in [each.name for each in threading.enumerate()])
        held, hub.fail_from = hub.fail_from, None
        client.pull(NAME)
        assert hub.downloads[-1] == ("tiny-Q8_0.gguf", held)


def test_no_other_request_downloads_or_opens_a_path(store, hub, standin):
    with store() as (_, http):
        for name in (NAME, str(standin("tiny-llama", "Q8_0"))):
            for path in ("/api/chat", "/api/generate", "/api/show", "/api/embed", CHAT):
                response = http.post(path, json={"model": name, "messages": USER, "input": "x"})
                assert response.status_code == 404, path
        assert not hub.downloads


def test_only_the_owner_may_pull_or_delete(store, hub):
    def statuses(http, **headers):
        routes = ("POST", "/api/pull"), ("DELETE", "/api/delete")
        body = {"model": NAME, "stream": False}
        return {http.request(*each, json=body, headers=headers).status_code for each in routes}

    with store(access=Access(origins=["*"])) as (_, http):
        for origin in ("https://example.com", "null", str(http.base_url)):
            assert statuses(http, origin=origin) == {403}
        assert statuses(http, **{"x-forwarded-for": "192.0.2.1"}) == {403}
    with store(access=Access(keys=["k"], origins=["*"])) as (_, http):
        assert statuses(http) == {401}
        assert statuses(http, authorization="Bearer k", origin="https://example.com") == {403}
        assert not hub.downloads
        assert statuses(http, authorization="Bearer k", **{"x-forwarded-for": "192.0.2.1"}) == {200}
