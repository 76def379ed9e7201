import pytest

from pintpot.hub import download
from tests.support.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "shared"))
    monkeypatch.setenv("PINTPOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(download, "RETRY_SECONDS", (0, 0))
    yield server
    server.stop()
