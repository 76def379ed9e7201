"""Switching between models, and unloading them."""

import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from pintpot.errors import ModelError
from pintpot.runtime.catalog import Entry, UnknownModelError
from pintpot.runtime.switcher import Switcher
from tests.support.command import served
from tests.support.scripted import scripted_runtime, serving
from tests.support.stores import in_lm_studio, in_ollama, put, store_variables

LONG = "word " * 10


class Scripted:
    """Each model says its own name."""

    def __init__(self):
        self.loads, self.alive, self.most_alive = [], weakref.WeakSet(), 0
        self.may_load = threading.Event()
        self.may_load.set()

    def entries(self):
        return [Entry(name, Path(name)) for name in ("a", "b", "broken")]

    def find(self, name):
        if (entry := Entry(name, Path(name))) not in self.entries():
            raise UnknownModelError(f"There is no {name}.")
        return entry

    def load(self, entry):
        assert self.may_load.wait(30)
        if entry.name == "broken":
            raise ModelError("Its header is damaged.")
        runtime, backend = scripted_runtime(settings={"alias": entry.name})
        backend.say(f"{entry.name} {LONG}", step_seconds=0.003)
        self.loads.append(entry.name)
        self.alive.add(backend)
        self.most_alive = max(self.most_alive, len(self.alive))
        return runtime


@contextmanager
def switching(**options):
    catalog = Scripted()
    with (
        closing(Switcher(catalog, **options)) as models,
        serving(models, keep_alive_seconds=0.05) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=30) as http,
    ):
        yield http, catalog


def ask(http, model, **more):
    return http.post("/v1/completions", json={"model": model, "prompt": "Hi", **more})


def status(http, model):
    return http.get(f"/v1/models/{model}").json()["status"]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_each_request_gets_its_own_models_whole_answer_and_only_one_is_ever_in_memory():
    names = "abbaabab"
    with switching() as (http, catalog), ThreadPoolExecutor(3) as pool:
        replies = [each.json() for each in pool.map(lambda name: ask(http, name), names)]
        assert http.get("/props").json()["totals"]["requests"] == len(names)
    assert [(each["model"], each["choices"][0]["text"]) for each in replies] == [
        (name, f"{name} {LONG}") for name in names
    ]
    assert len(catalog.loads) >= 3 and catalog.most_alive == 1


def test_a_wrong_name_or_a_damaged_model_fails_only_its_own_request():
    with switching() as (http, catalog):
        assert ask(http, "a").status_code == 200
        assert (ask(http, "c").status_code, status(http, "a")["value"]) == (404, "loaded")
        assert "no pooling" in http.post("/v1/embeddings", json={"model": "b", "input": "Hi"}).text
        for name in ("", "claude-haiku-4-5"):
            assert ask(http, name).json()["model"] == "a"
        reply = ask(http, "broken")
        assert reply.status_code == 500 and "header is damaged" in reply.text
        assert status(http, "broken")["failed"] and http.get("/health").status_code == 200
        assert ask(http, "a").status_code == 200
        assert catalog.loads == ["a", "a"]


def test_an_idle_model_is_unloaded_and_looking_at_the_server_does_not_wake_it():
    with switching(idle_seconds=0.05) as (http, catalog):
        ask(http, "a")
        wait_until(lambda: not catalog.alive)
        for path in ("/health", "/props", "/slots", "/metrics", "/v1/models", "/props?model=b"):
            assert http.get(path).status_code == 200
        assert http.get("/props").json()["is_sleeping"] and catalog.loads == ["a"]
        ask(http, "a", keep_alive="1h30m")
        assert 5000 < status(http, "a")["expires_in"] <= 5400
        ask(http, "a", keep_alive=-1)
        assert status(http, "a") == {"value": "loaded"}
        assert ask(http, "a", keep_alive=0).json()["choices"][0]["text"] == f"a {LONG}"
        wait_until(lambda: not catalog.alive)
        assert [ask(http, "a", keep_alive=x).status_code for x in ("soon", "nan")] == [400, 400]


def test_a_stream_is_kept_alive_while_its_model_loads():
    with switching() as (http, catalog):
        catalog.may_load.clear()
        body = {"model": "a", "prompt": "Hi", "stream": True}
        with http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.iter_lines()
            assert next(lines) == ": keep-alive"
            assert status(http, "a")["value"] == "loading"
            catalog.may_load.set()
            assert "data: [DONE]" in list(lines)


def test_a_model_that_is_told_to_unload_while_it_loads_answers_and_then_goes():
    with switching() as (http, catalog), ThreadPoolExecutor(1) as pool:
        catalog.may_load.clear()
        reply = pool.submit(ask, http, "a")
        wait_until(lambda: status(http, "a")["value"] == "loading")
        assert http.post("/models/unload", json={"model": "a"}).json()["success"]
        catalog.may_load.set()
        assert reply.result().json()["choices"][0]["text"] == f"a {LONG}"
        wait_until(lambda: not catalog.alive)
        ask(http, "a")
        assert status(http, "a") == {"value": "loaded"}


def test_a_request_that_gives_up_leaves_the_queue():
    with switching() as (http, catalog):
        catalog.may_load.clear()
        for name in "ab":
            body = {"model": name, "prompt": "Hi", "stream": True}
            with http.stream("POST", "/v1/completions", json=body):
                pass
        wait_until(lambda: not http.get("/props").json()["requests"]["waiting"])
        catalog.may_load.set()
        assert ask(http, "a").status_code == 200 and catalog.loads == ["a"]


@contextmanager
def real_server(root, *flags):
    env = os.environ | store_variables(root)
    with (
        served("-c", 2048, "-t", 1, *flags, env=env, cwd=root) as (url, process),
        httpx.Client(base_url=url, trust_env=False, timeout=120) as http,
    ):
        threading.Thread(target=process.stderr.read, daemon=True).start()
        yield http, psutil.Process(process.pid)


def complete(http, model, **more):
    body = {"model": model, "prompt": [7, 8, 9] * 100, "n_predict": 8, "temperature": 0}
    return http.post("/completion", json=body | {"ignore_eos": True} | more)


@pytest.mark.full
def test_other_programs_models_are_served_in_place_and_prompts_outlive_a_switch(
    standin, tmp_path, hub
):
    tmp_path /= "user"  # with a cache of its own, `served` lets it save prompts
    one, other = standin("tiny", "q8_0").read_bytes(), standin().read_bytes()
    files = [
        in_ollama(tmp_path, "tiny:latest", one),
        in_lm_studio(tmp_path, "some/Tiny-GGUF", "Tiny-IQ4_XS.gguf", other),
    ]
    hub.repos["some/remote"] = {"remote-Q8_0.gguf": one}
    stray = put(tmp_path / "stray.gguf", one)
    with real_server(tmp_path) as (http, process):
        listed = {each["id"] for each in http.get("/v1/models").json()["data"]}
        assert listed == {"tiny:latest", "some/Tiny-GGUF:IQ4_XS"}
        for name in ("some/remote", "some/remote:Q8_0", "demo", str(stray), stray.name, ""):
            assert complete(http, name).status_code == 404
        first = complete(http, "tiny").json()
        assert complete(http, "some/Tiny-GGUF").json()["timings"]["cache_n"] == 0
        mapped = {each.path for each in process.memory_maps()}
        assert [str(file) in mapped for file in files] == [False, True]
        again = complete(http, "tiny").json()
        assert (again["content"], again["model"]) == (first["content"], "tiny:latest")
        assert again["timings"]["cache_n"] >= 256
    assert hub.downloads == []


@pytest.mark.full
def test_a_server_of_one_model_sleeps_and_wakes(standin, tmp_path):
    model = standin("tiny", "q8_0")
    with real_server(tmp_path, "-m", model, "-a", "mine", "--sleep-idle-seconds", 1) as running:
        http, process = running
        first = complete(http, "any").json()
        wait_until(lambda: str(model) not in {each.path for each in process.memory_maps()})
        again = complete(http, "other").json()
        assert (again["model"], again["content"]) == ("mine", first["content"])
        assert again["timings"]["cache_n"] >= 256


@pytest.mark.full
def test_fifty_switches_under_load_fail_no_request_and_leak_nothing(standin, tmp_path):
    in_ollama(tmp_path, "a:latest", standin("tiny", "q8_0").read_bytes())
    in_ollama(tmp_path, "b:latest", standin().read_bytes())
    with real_server(tmp_path) as (http, process), ThreadPoolExecutor(4) as pool:
        expected = {name: complete(http, name).json()["content"] for name in "ab"}

        def client(name, done):
            while not done.is_set():
                assert complete(http, name).json()["content"] == expected[name]

        def held_after(switches):
            """Every answer of this client's is from the other model than its last."""
            done = threading.Event()
            others = [pool.submit(client, name, done) for name in "aab"]
            try:
                for name in "ab" * (switches // 2):
                    assert complete(http, name).json()["content"] == expected[name]
            finally:
                done.set()
            for each in others:
                each.result()
            complete(http, "a")
            assert http.post("/models/unload", json={"model": "a"}).json()["success"]
            wait_until(lambda: http.get("/props").json()["is_sleeping"])
            return process.memory_info().rss, len(process.open_files()), process.num_threads()

        before, after = held_after(10), held_after(50)
    print(before, after)
    assert after[0] - before[0] < 8 << 20
    assert after[1] == before[1] and after[2] <= before[2] + 4  # the pool grows with the load
