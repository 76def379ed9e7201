"""Fixtures that every test folder shares."""

import os

# Before numpy loads. Its threads spin on tiny matrices, and on a busy machine tests take 4x longer.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Before anything loads Triton, as transformers does. Our compiler runs in processes of its own.
os.environ["TRITON_INTERPRET"] = "1"

import tests.support.lavapipe  # noqa: F401  (before numpy, too)

# isort: split
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hypothesis
import pytest

from pintpot.errors import ModelError
from pintpot.hub import download
from pintpot.loader import resolve_model
from tests.support.mock_hub import MockHub
from tools.standin import write

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],  # a busy machine is no fault
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def standin(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """`standin(size, mix, **options)`: a random-weight GGUF. Shared: copy to change it."""

    @functools.cache
    def cached(size: str, mix: str, options: tuple[tuple[str, Any], ...]) -> Path:
        path = tmp_path_factory.mktemp("standin") / f"{size}-{mix}.gguf"
        return write(path, size, mix, **dict(options))

    def make(size: str = "tiny", mix: str = "ud_iq4_xs", **options: Any) -> Path:
        return cached(size, mix, tuple(sorted(options.items())))

    return make


@pytest.fixture(scope="session")
def shared_dir() -> Path:
    """Data that is not ours to commit, such as Qwen3.6's vocabulary and template."""
    path = Path(__file__).resolve().parents[2] / "shared"
    if not (path / "data" / "qwen3.6").is_dir():
        pytest.skip("needs Qwen3.6's vocabulary and template in ../shared/data/qwen3.6")
    return path


@pytest.fixture(scope="session")
def qwen_template(shared_dir: Path) -> str:
    """Qwen3.6's own chat template, for `standin(template=...)`. A test skips without it."""
    return (shared_dir / "data" / "qwen3.6" / "chat_template.jinja").read_text("utf-8")


@pytest.fixture(scope="session")
def demo_model() -> Path:
    """SmolLM2-360M-Instruct as Q8_0: trained weights."""
    try:
        return resolve_model("demo")
    except ModelError as error:
        pytest.skip(f"the demo model cannot be downloaded: {error}")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--gpu", action="store_true", help="run tests/backends/gpu on a GPU, not emulated"
    )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty mock hub, and cache folders of the test's own."""
    server = MockHub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "shared"))
    monkeypatch.setenv("PINTPOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(download, "RETRY_SECONDS", (0, 0))
    yield server
    server.stop()
