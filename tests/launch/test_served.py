"""Each sample command, once imported, serves a request on the CPU."""

import json
import shlex
from pathlib import Path

import httpx
import pytest

from pintpot.cli.importing import import_text
from pintpot.cli.streams import decode
from tests.support.command import served

FILES = Path(__file__).parent / "files"


@pytest.mark.full
@pytest.mark.parametrize("name", json.loads((FILES / "expected.json").read_text()))
def test_a_sample_serves_a_stand_in(standin, name):
    imported = import_text(decode((FILES / name).read_bytes()), name)
    words = shlex.split(imported.command.replace("\\\n", " "))
    here = "-m", standin(), "--host", "127.0.0.1", "--port", 0
    with served(*words[words.index("serve") + 1 :], *here) as (url, _):
        body = {"prompt": "Hello", "n_predict": 3, "ignore_eos": True}
        assert (
            httpx.post(f"{url}/completion", json=body, timeout=60).json()["tokens_predicted"] == 3
        )
