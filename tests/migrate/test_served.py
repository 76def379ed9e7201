"""Each sample command, once imported, serves a request on the CPU and names its idle GPU flags."""

import json
import os
import re
import shlex
from pathlib import Path

import httpx
import pytest

from pintpot.core.text import decode_text
from pintpot.migrate.importer import import_text
from tests.support.command import served

FILES = Path(__file__).parent / "files"
SAMPLES = json.loads((FILES / "expected.json").read_text())
GPU_FLAGS = {
    "--n-gpu-layers", "--n-cpu-moe", "--cpu-moe", "--tensor-split", "--expert-cache",
    "--gpu-memory-utilization", "--no-mmproj-offload",
}  # fmt: skip


def flags_of(name):
    imported = import_text(decode_text((FILES / name).read_bytes()), name)
    words = shlex.split(imported.command.replace("\\\n", " "))
    return words[words.index("serve") + 1 :]


@pytest.mark.parametrize("name", SAMPLES)
def test_each_gpu_flag_of_a_sample_gets_a_notice_on_the_cpu(cli, standin, name):
    flags = flags_of(name)
    result = cli("plan", *flags, "-m", standin(), "--vram", 0)
    idle = " ".join(re.findall(r"With no GPU in use, these do nothing: (.*)", result.err))
    assert result.status == 0
    assert [flag for flag in GPU_FLAGS.intersection(flags) if flag not in idle] == []
    assert bool(idle) == bool((GPU_FLAGS | {"--override-tensor"}).intersection(flags))


@pytest.mark.full
@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_serves_a_stand_in(standin, name):
    here = "-m", standin(), "--host", "127.0.0.1", "--port", 0
    with served(*flags_of(name), *here, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) as (url, _):
        body = {"prompt": "Hello", "n_predict": 3, "ignore_eos": True}
        assert (
            httpx.post(f"{url}/completion", json=body, timeout=60).json()["tokens_predicted"] == 3
        )
