"""A real server whose GPU, on the stand-in driver, takes a sticky error."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.command import served

ROOT = Path(__file__).parents[3]
LAUNCHER = f"""#!{sys.executable}
import os, sys
sys.path.insert(0, {str(ROOT)!r})
from pintpot import cli
from pintpot.backends import gpu
from tests.backends.gpu.cuda.fake_driver import COARSE_CUDA, FakeLibrary

library = FakeLibrary()
library.install(setattr)
run = library.gpu.run
library.gpu.run = lambda *given: 1 / 0 if os.path.exists(os.environ["FAULT"]) else run(*given)
gpu.CUDA, gpu.check_first_start = COARSE_CUDA, lambda *_: set()
sys.exit(cli.main(sys.argv[3:]))
"""


@pytest.mark.full
def test_the_request_gets_the_cause_the_server_exits_and_its_saved_prompts_serve_again(
    library, standin, tmp_path
):
    import httpx

    python, fault, folder = tmp_path / "python", tmp_path / "fault", tmp_path / "prompts"
    python.write_text(LAUNCHER)
    python.chmod(0o700)
    flags = ["-m", standin("tiny", "f16"), "-c", 256, "-ngl", 2, "--slot-save-path", folder]
    options = {"python": python, "env": os.environ | {"FAULT": str(fault)}}

    def ask(url):
        asked = {"prompt": list(range(100, 112)), "n_predict": 1, "return_tokens": True}
        asked["temperature"] = 0
        return httpx.post(f"{url}/completion", json=asked, timeout=200, trust_env=False)

    def saved():
        return {path: path.read_bytes() for path in folder.glob("*/*.*") if path.suffix != ".json"}

    with served(*flags, **options) as (url, process):
        expected = ask(url).json()["tokens"]
        process.terminate()
        assert process.wait(60) == 0
    assert (before := saved())

    with served(*flags, **options) as (url, process):
        fault.touch()
        reply = ask(url)
        assert reply.status_code >= 500 and "CUDA error 719" in reply.text
        assert process.wait(60) == 1
        log = process.stderr.read()
    assert "The GPU failed" in log and "Traceback" not in log
    assert saved() == before

    fault.unlink()
    with served(*flags, **options) as (url, _):
        again = ask(url).json()
    assert again["tokens"] == expected and again["timings"]["cache_n"] > 0
