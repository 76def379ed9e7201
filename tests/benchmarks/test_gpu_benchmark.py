import itertools
import json
import os
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from benchmarks.compare.engines import BenchError
from benchmarks.gpu import ours, process, rival, tables
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.standin import provide
from benchmarks.gpu.work import OURS, RIVAL, SECTIONS, Work, samples, within

SMALL = ["--device", "cpu", "-d", "0,128", "-p", "16", "-n", "3", "-r", "1", "-t", "1"]
WORK = Work("m.gguf", "cuda", 8192, [0, 4096], [512], 8, 1, list(SECTIONS))


def measured(path, engine):
    records = json.loads(path.read_text())["records"]
    return {(r["measure"], r["depth"]) for r in records if r["engine"] == engine and "values" in r}


def test_every_measure_is_printed_and_saved(standin, tmp_path, capsys):
    path = tmp_path / "results.json"
    assert main(["-m", str(standin()), *SMALL, "--rival", "", "--json", str(path)]) == 0
    deep = {(name, depth) for name in ("Decode", "Prefill 16") for depth in (0, 128)}
    rest = "Decode, two streams", "First token of 16", "Decode, sampled"
    assert measured(path, OURS) == deep | {(name, 0) for name in (*rest, f"{rest[0]}, sampled")}
    output = capsys.readouterr().out
    for words in ("First token of 16, ms", "copying a page", "Peak of pintpot", "Start-up"):
        assert words in output


@pytest.mark.skipif(not os.environ.get("LLAMA_CPP_BIN"), reason="needs LLAMA_CPP_BIN")
def test_llama_cpp_takes_the_flags_that_it_is_given(standin, tmp_path):
    path = tmp_path / "results.json"
    flags = ["--rival", os.environ["LLAMA_CPP_BIN"], "--turns", "rival", "--json", str(path)]
    flags += ["--rival-ubatch", "64", "--rival-cpu-moe", "2", "--rival-mmap", "off"]
    assert main(["-m", str(standin()), *SMALL, *flags]) == 0
    deep = {(name, depth) for name in ("Decode", "Prefill 16") for depth in (0, 128)}
    assert measured(path, RIVAL) == deep | {("Decode, two streams", 0)}


@pytest.mark.parametrize("lost", [0, 1])
def test_every_round_counts_though_the_rival_may_lose_its_last_line(monkeypatch, lost):
    def run(command, note, *_, **__):
        for speed in range(len(command[command.index("-npl") + 1].split(",")) - lost):
            note({"speed_tg": speed})
        return process.Peak()

    monkeypatch.setattr(process, "run", run)
    work, records = replace(WORK, rounds=3, sections=["streams"]), []
    rival.Rival(work, rival.Choices(Path(), [0], [512], 0, "on"), records.append, 0).take_turn()
    assert [r["values"] for r in records if "values" in r] == [[1, 2, 3]]


def test_under_a_cap_the_rival_goes_deep_at_its_best_flags_that_fit(standin, monkeypatch):
    """A fake llama.cpp: a greater -ub reads faster and takes room from the experts."""
    tensors = gguf.GGUFReader(standin()).tensors
    layer = sum(t.n_bytes for t in tensors if t.name.startswith("blk.0.") and "_exps" in t.name)

    def run(command, note, *_, **__):
        given = dict(zip(command[1::2], command[2::2], strict=True))
        ubatch, in_ram = int(given["-ub"]), int(given["-ncmoe"])
        for depth in map(int, given["-d"].split(",")) if "-d" in given else ():
            test = {"n_ubatch": ubatch, "n_depth": depth, "build_commit": ""}
            if given["-p"] != "0":
                note(test | {"n_prompt": 512, "samples_ts": [ubatch]})
            if given["-n"] != "0":
                note(test | {"n_prompt": 0, "samples_ts": [100 - in_ram]})
        if "-npl" in given:
            note({"speed_tg": 1})
            note({"speed_tg": 2})
        return process.Peak(vram=(ubatch // 512 + 8 - in_ram) * layer)

    monkeypatch.setattr(process, "run", run)
    monkeypatch.setattr(process, "gpu_memory", lambda: (0, 2**40))
    work = replace(WORK, model=str(standin()), vram=6 * layer)
    choices = rival.Choices(Path(), [0, 4096], [512, 2048, 4096], mmap="on")
    records = []
    rival.Rival(work, choices, records.append, 0).take_turn()
    assert {r["measure"]: r["flags"] for r in records if r.get("depth")} == {
        "Prefill 512": "-ub 2048 -ncmoe 6",
        "Decode": "-ub 512 -ncmoe 3",
    }
    assert {"kind": "facts", "-ub 4096": "does not fit"} in records
    assert [r["peak_vram"] for r in records if "peak_vram" in r] == [6 * layer]


@pytest.mark.parametrize(("spare", "layers"), [(-1, None), (0, 3), (4, 2), (5, 1), (99, 0)])
def test_the_last_layers_experts_fill_the_spare_memory(spare, layers):
    assert rival.fewest_cpu_layers([9, 3, 2], spare) == layers


def test_the_greatest_depth_leaves_room_for_the_timed_tokens():
    assert within([0, 32768, 260000, 262144], 258048) == [0, 32768, 258048]


def test_turns_are_pooled_and_compared_with_the_rivals_best_flags():
    records = [samples("Decode", 0, [n]) | {"engine": OURS} for n in (200, 300, 700)]
    for flags, values in (("-ub 1", [100, 100, 900]), ("-ub 2", [150])):
        records.append(samples("Decode", 0, values) | {"engine": RIVAL, "flags": flags})
    row = " ".join(tables.speeds(records)[1].split())
    assert row == "Decode, tokens/s 0 300 (200-700) 150 (150-150) 2.00 -ub 2"


def test_kernels_are_ranked_beside_the_bandwidth_and_the_summary_stays_short():
    kernels = [
        {"name": f"{n}_{'long' * 9}", "launches": 2, "seconds": n * 1e-6, "bytes": n * 500}
        for n in range(1, 101)
    ]
    records = [{"kind": "facts", "engine": OURS, "bandwidth": 1e9}]
    for depth in range(9):
        profile = {"kind": "kernels", "measure": "Decode", "depth": depth, "kernels": kernels}
        records.append(profile | {"engine": OURS})
    text = tables.summary(WORK, records)
    rows = [line.split() for line in text.splitlines()]
    assert rows[4][0].startswith("100_")
    assert rows[4][1:] == ["2", "100", "50%"]
    assert rows[-1] == ["All", "200", "5050", "50%"]
    assert len(text) < 5000


@pytest.mark.parametrize(
    ("ending", "seconds", "message"),
    [("sys.exit('no luck')", 600, "status 1\nno luck"), ("time.sleep(600)", 0.3, "--timeout")],
)
def test_a_crash_or_a_hang_is_reported(ending, seconds, message):
    command = [sys.executable, "-c", f"import sys, time; {ending}"]
    with pytest.raises(BenchError, match=message):
        process.run(command, print, time.monotonic() + seconds, quiet=True)


def test_a_stand_in_filled_in_parallel_has_each_tensor_in_its_place(standin, tmp_path):
    path = provide(tmp_path, "tiny", "every")
    serial = gguf.GGUFReader(standin("tiny", "every")).tensors
    for filled, theirs in zip(gguf.GGUFReader(path).tensors, serial, strict=True):
        a, b = (gguf.dequantize(t.data[:2], t.tensor_type) for t in (filled, theirs))
        assert (filled.name, filled.tensor_type) == (theirs.name, theirs.tensor_type)
        if a.size >= 256:
            assert 0.4 < np.std(a) / np.std(b) < 2.5, filled.name
    written = path.stat().st_mtime_ns
    assert provide(tmp_path, "tiny", "every").stat().st_mtime_ns == written


def test_profiles_are_added_up_by_name_and_the_median_is_kept(standin, monkeypatch):
    work = replace(WORK, model=str(standin()), device="cpu", ctx_size=256, threads=1)
    work = replace(work, depths=[0, 64, 128], prompts=[16])
    loaded, seconds, asked = ours.load(work), itertools.cycle([9, 1, 2]), set()

    def profile(_, spans):
        asked.add((spans[0].start, len(spans[0].tokens)))
        return [SimpleNamespace(name="matvec", launches=5, seconds=next(seconds), bytes=7)] * 2

    monkeypatch.setattr(ours, "profile", profile)
    with closing(loaded.backend) as cpu:
        gpu = SimpleNamespace(kernel_launches=0, read_bandwidth=lambda: 1e9)
        gpu.step, gpu.capacity, gpu.vocab_size = cpu.step, cpu.capacity, cpu.vocab_size
        facts, *profiles = ours.Turn(work, replace(loaded, backend=gpu)).kernels()
    assert (facts["bandwidth"], asked) == (1e9, {(0, 1), (128, 1), (0, 16)})
    expected = [{"name": "matvec", "launches": 10, "seconds": 4, "bytes": 14}]
    assert [record["kernels"] for record in profiles] == [expected] * 3
