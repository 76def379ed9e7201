"""`make bench-gpu` on Vulkan, beside llama.cpp's Vulkan build. Its times here mean nothing."""

import json
from pathlib import Path

import pytest

from benchmarks.gpu.__main__ import main
from benchmarks.gpu.work import OURS, RIVAL
from tests.benchmarks.test_gpu_benchmark import measured
from tests.oracles import llama_cpp


@pytest.mark.full
def test_both_engines_take_turns(device, standin, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_VULKAN_BIN", str(Path(llama_cpp.program("llama-bench")).parent))
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")  # or llama.cpp leaves out a software device
    monkeypatch.delenv("VK_INSTANCE_LAYERS", raising=False)  # its warnings are not our business
    path, model = tmp_path / "results.json", standin("tiny-llama", "Q8_0")
    flags = ["--device", device, "-d", "0,128", "-p", "16", "-n", "3", "-r", "1", "-t", "1"]
    flags += ["--turns", "ours,rival", "--rival-ubatch", "64", "--json", str(path)]
    assert main(["-m", str(model), *flags]) == 0
    wanted = {(name, depth) for name in ("Decode", "Prefill 16") for depth in (0, 128)}
    assert wanted <= measured(path, OURS) & measured(path, RIVAL), json.loads(path.read_text())
