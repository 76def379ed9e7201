"""`pintpot plan` and `pintpot doctor`."""

import json
import math
import re
import subprocess
import sys

import pytest

from pintpot.backends import gpu
from pintpot.backends.gpu.selfcheck.run import Check
from pintpot.cli import main
from pintpot.core.placement import Gpu
from pintpot.errors import SettingsError
from pintpot.plan.hardware import nvidia

GIB = 2**30


@pytest.fixture
def pintpot(capsys):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


def test_json_has_the_settings_and_each_peak(pintpot, full):
    status, out, _ = pintpot(
        "plan", "-m", full, "--vram", "12GiB,16GiB", "--ram", "32GiB", "--json"
    )
    plan = json.loads(out)
    assert (status, plan["settings"]["ctx_size"], plan["settings"]["device"]) == (0, 262144, "cuda")
    assert sum(plan["settings"]["tensor_split"]) == 40
    peaks = [plan["memory"]["ram"], *plan["memory"]["vram"]]
    assert peaks == [sum(device["parts"].values()) for device in plan["memory"]["devices"]]
    assert all(0 < peak <= size * GIB for peak, size in zip(peaks, (32, 12, 16), strict=True))


def test_bars_are_to_scale_and_every_choice_has_a_reason(pintpot, full):
    status, out, err = pintpot("plan", "-m", full, "--gpu", "RTX 3090", "--ram", "32GiB")
    gpu, ram = re.findall(r"\[(.*)\]", out)
    assert (status, err, len(gpu), len(ram)) == (0, "", 60, 60)
    assert gpu.count("#") == pytest.approx(60 * 15.8 / 24, abs=1)
    assert gpu.count("=") == pytest.approx(60 * 5.1 / 24, abs=1)
    for part in ("weights", "KV", "state", "scratch", "free"):
        assert re.search(rf"{part} [\d.]+ [MG]iB", out)
    for choice in ("context", "KV cache", "placement", "prompt step", "concurrency", "threads"):
        assert re.search(rf"^{choice}  +\S.*  \w", out, re.MULTILINE)
    assert re.search(r"Predicted decode: \d+ tokens/s .* empty, \d+ with it full", out)
    assert re.search(r"Predicted prefill: [\d,]+ tokens/s .* 30,000 tokens takes \d+ seconds", out)


def test_a_refusal_is_one_line(pintpot, full):
    status, out, err = pintpot("plan", "-m", full, "--vram", "8GiB", "-ngl", 99, "--n-cpu-moe", 0)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert re.search(r"GiB short\. This would fit: --n-cpu-moe \d+", err)


def test_planning_imports_nothing_slow(standin):
    script = (
        "import sys; from pintpot.cli import main; status = main(sys.argv[1:]);"
        "slow = {'torch', 'triton', 'fastapi', 'tokenizers', 'huggingface_hub'} & set(sys.modules);"
        "sys.exit(status or ', '.join(slow) or 0)"
    )
    arguments = ["plan", "-m", standin(), "--vram", "8GiB"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def checks(monkeypatch):
    gpu_info = Gpu(0, "RTX 3090", 24 * GIB, 20 * GIB, 86, 82)
    results = [Check("attention", 0.001)]
    monkeypatch.setattr(nvidia, "detect", lambda: nvidia.DetectedGpus((gpu_info,), seen=True))
    monkeypatch.setattr(gpu, "check_gpu", lambda *arguments: results)
    return results


def test_doctor_reports_the_gpu_and_its_checks(pintpot, checks, standin):
    status, out, _ = pintpot("doctor", "-m", standin())
    assert status == 0
    for text in ("sm_86, 20.0 GiB free of 24.0 GiB", "ok      attention", "8 layers on the GPU"):
        assert text in out


def test_doctor_fails_on_a_wrong_kernel(pintpot, checks):
    checks.append(Check("experts", math.inf))
    status, out, _ = pintpot("doctor")
    assert (status, "FAILED  experts" in out, "--device cpu" in out) == (1, True, True)
    report = json.loads(pintpot("doctor", "--json")[1])
    assert report["cards"][0]["checks"][1] == {"name": "experts", "error": None, "passed": False}


def test_doctor_fails_if_the_check_cannot_run(pintpot, checks, monkeypatch):
    def refuse(*arguments):
        raise SettingsError("The GPU is busy.")

    monkeypatch.setattr(gpu, "check_gpu", refuse)
    status, out, _ = pintpot("doctor")
    assert (status, "FAILED  The GPU is busy." in out) == (1, True)


def test_a_bug_report_has_the_findings_and_no_secrets(
    pintpot, checks, standin, tmp_path, monkeypatch
):
    checks.append(Check("experts", 0.7))
    monkeypatch.chdir(tmp_path)
    for name in ("HF_TOKEN", "LLAMA_API_KEY", "PINTPOT_API_KEY"):
        monkeypatch.setenv(name, "SECRET")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    flags = ["-m", standin(), "-c", 512, "--chat-template-kwargs", '{"system": "SECRET"}']
    status, _, err = pintpot("doctor", *flags, "--report")
    text = (tmp_path / "pintpot-report.json").read_text()
    report = json.loads(text)
    assert (status, report["finished"], "pintpot-report.json" in err) == (1, True, True)
    assert report["cards"][0]["checks"][1] == {"name": "experts", "error": 0.7, "passed": False}
    assert (report["settings"]["ctx_size"], report["model"]) == (512, standin().name)
    assert report["environment"] == {"CUDA_VISIBLE_DEVICES": "0"} and report["packages"]["numpy"]
    assert "SECRET" not in text


def test_a_bug_report_is_written_whatever_fails(pintpot, checks, tmp_path, monkeypatch):
    file = tmp_path / "out.json"
    monkeypatch.setenv("HOME", str(tmp_path))
    assert pintpot("doctor", "-m", tmp_path / "absent.gguf", "--report", file)[0] == 1
    assert "~/absent.gguf" in json.loads(file.read_text())["failure"]
    monkeypatch.setattr(gpu, "check_gpu", lambda *_: sys.exit("the driver crashed"))
    with pytest.raises(SystemExit):
        pintpot("doctor", "--report", file)
    assert json.loads(file.read_text())["finished"] is False
    status, _, err = pintpot("doctor", "--report", tmp_path)
    assert status == 1 and "Give --report another file" in err


def test_doctor_without_a_driver_says_what_to_install(pintpot, monkeypatch):
    monkeypatch.setattr(
        nvidia, "detect", lambda: nvidia.DetectedGpus(obstacle="Install the driver.")
    )
    status, out, _ = pintpot("doctor")
    assert status == 0
    assert all(text in out for text in ("physical core", "on the CPU", "the driver."))


@pytest.mark.full
@pytest.mark.skipif(bool(gpu.missing()), reason="needs the gpu extra")
def test_doctor_checks_real_kernels_under_the_interpreter(pintpot):
    status, out, _ = pintpot("doctor", "--device", "interpret")
    assert (status, bool(re.search(r"(\d+) of \1 checks", out))) == (0, True)
