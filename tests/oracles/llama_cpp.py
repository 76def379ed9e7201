"""llama.cpp's programs, from the folder LLAMA_CPP_BIN or from PATH."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

from pintpot.loader import open_checkpoint
from tests.oracles.required import missing
from tests.support.model_files.gguf_edit import rewrite

EXACT = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")
_LOGITS = """
import sys, llama_cpp, numpy
model, target, *tokens = sys.argv[1:]
llm = llama_cpp.Llama(model, n_ctx=512, n_threads_batch=1, flash_attn=True, logits_all=True)
llm.eval(list(map(int, tokens)))
numpy.save(target, llm.scores[: llm.n_tokens])
"""


def rival_python() -> str:
    if not (python := os.environ.get("RIVAL_PYTHON")):
        pytest.skip("needs RIVAL_PYTHON, a Python with llama-cpp-python 0.3.38")
    return python


def newer_logits(model: Path, tokens: list[int]) -> np.ndarray:
    """After each token, from the llama.cpp that `make bench` builds."""
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "logits.npy")
        command = [rival_python(), "-c", _LOGITS, model, target, *map(str, tokens)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stderr[-2000:]
        return np.load(target)


def program(name: str) -> str:
    found = shutil.which(name, path=os.environ.get("LLAMA_CPP_BIN")) or shutil.which(name)
    return found or missing(f"needs llama.cpp's {name}: put it on PATH, or set LLAMA_CPP_BIN")


def model_file(name: str) -> Path:
    """A vocabulary or a template, from the `models` folder of llama.cpp's source."""
    path = Path(os.environ.get("LLAMA_CPP_MODELS", ""), name)
    if not path.is_file():
        pytest.skip(f"needs llama.cpp's models/{name}: set LLAMA_CPP_MODELS to that folder")
    return path


def float32_twin(source: Path, target: Path) -> Path:
    """The same weights, decoded by llama.cpp."""
    command = [program("llama-quantize"), "--allow-requantize", source, target, "F32", "1"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    if any(tensor.type != "F32" for tensor in open_checkpoint(target).tensors.values()):
        # llama-quantize leaves routers as it finds them.
        rewrite(target, target.with_suffix(".all"), as_float32=True).replace(target)
    return target


@contextmanager
def serve(model: Path, *flags: str) -> Iterator[httpx.Client]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [program("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["-c", "512", "-np", "1", "-t", "1", "-ngl", "0", "--no-warmup", "--fit", "off"]
    command += ["--cache-ram", "0", "--ctx-checkpoints", "0", *flags]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
    with tempfile.TemporaryFile() as log, client:
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            if not _wait_until_ready(server, client):
                log.seek(0)
                raise AssertionError(f"llama-server did not start: {log.read()[-2000:].decode()}")
            yield client
        finally:
            server.kill()
            server.wait()


def _wait_until_ready(server: subprocess.Popen, client: httpx.Client) -> bool:
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return True
        time.sleep(0.05)
    return False


def log_probs(model: Path, tokens: np.ndarray, vocab: int, top: int, *flags: str) -> np.ndarray:
    """[tokens, vocab]. Entries below a row's `top` best are only bounded: they get just less."""
    rows = np.empty((len(tokens), vocab), np.float32)
    request = {
        "n_predict": 1,
        "n_probs": top,
        "temperature": 0,
        "cache_prompt": True,
        # The server reports nothing for half a UTF-8 character, so have it emit "a". The
        # probabilities are from before the bias.
        "logit_bias": [["a", 1000]],
    }
    with serve(model, *flags) as client:
        for index, row in enumerate(rows):
            prompt = tokens[: index + 1].tolist()
            answer = client.post("/completion", json={**request, "prompt": prompt})
            best = answer.raise_for_status().json()["completion_probabilities"][0]["top_logprobs"]
            row[:] = best[-1]["logprob"] - 1e-3
            row[[entry["id"] for entry in best]] = [entry["logprob"] for entry in best]
    return rows
