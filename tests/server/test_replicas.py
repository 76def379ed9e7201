"""Two servers behind vllm-router, started as docs/guide/replicas.md says."""

import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from tests.support.command import served
from tests.support.paths import ROOT

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not shutil.which("vllm-router"), reason="needs vllm-router on PATH"),
]
PAGE = ROOT / "docs" / "guide" / "replicas.md"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def routed(urls):
    (documented,) = re.findall(
        r"^ +(vllm-router .*?)\s+--worker-urls", PAGE.read_text(), re.M | re.S
    )
    port = free_port()
    command = [*documented.replace("\\", "").split(), "--worker-urls", *urls]
    command += ["--host", "127.0.0.1", "--port", str(port), "--prometheus-port", str(free_port())]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as router,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client,
    ):
        try:
            while router.poll() is None:
                with suppress(httpx.ConnectError):
                    client.get("/health")
                    break
                time.sleep(0.1)
            yield client
        finally:
            router.kill()


class Session:
    def __init__(self, router, number):
        self._router, self._id, self._messages = router, f"session-{number}", []

    def ask(self, path="/v1/chat/completions"):
        """Which replica answered, and how many tokens it reused."""
        self._messages.append({"role": "user", "content": f"{self._id} asks this. " * 10})
        body = {"model": "any", "messages": self._messages, "max_tokens": 1}
        response = self._router.post(path, json=body, headers={"X-Session-ID": self._id})
        answer = response.raise_for_status().json()
        self._messages.append({"role": "assistant", "content": "Yes."})
        return answer["model"], answer["timings"]["cache_n"]


def test_a_conversation_stays_with_its_cache_and_outlives_its_replica(standin):
    with ExitStack() as stack:
        flags = "-m", standin(), "-c", 4096, "-t", 1, "--device", "cpu"
        replicas = {name: stack.enter_context(served(*flags, "--alias", name)) for name in "ab"}
        router = stack.enter_context(routed([url for url, _ in replicas.values()]))
        homes = {}
        for number in range(40):
            session = Session(router, number)
            homes[session.ask()[0]] = session
            if len(homes) == 2:
                break
        assert len(homes) == 2
        for path in ("/v1/chat/completions", "/v1/messages"):
            for home, session in homes.items():
                name, reused = session.ask(path)
                assert (name, reused > 64) == (home, True)

        replicas["a"][1].kill()
        replicas["a"][1].wait()
        name, reused = homes["a"].ask()
        assert (name, reused < 64) == ("b", True)
        for session in homes.values():
            name, reused = session.ask()
            assert (name, reused > 64) == ("b", True)
