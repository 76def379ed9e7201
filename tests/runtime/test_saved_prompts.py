"""Saved prompts outlast what happens between two starts, and serve only the weights they are of."""

import errno
import mmap
import os
import shutil
import signal
import stat
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest

from pintpot import LLM
from pintpot.cli.flags import as_served
from pintpot.cli.serve import _with_usable_folder
from pintpot.engine import engine as engines
from pintpot.engine.prefix_cache import files
from pintpot.engine.prefix_cache.folder import folder_name
from pintpot.errors import ModelError
from pintpot.formats.mapped_file import MappedFile
from pintpot.loader import open_checkpoint
from pintpot.options import Options
from pintpot.plan.planner import plan_for
from pintpot.runtime import saved_prompts
from pintpot.runtime.cache_migration import fingerprint
from tests.support.command import served
from tests.support.driver import alone, greedy
from tests.support.model_files.layouts import mtp_alone, without_mtp
from tests.support.released import as_first_released

PROMPT = list(range(5, 75))
SMALL = {"device": "cpu", "ctx_size": 6144, "ubatch_size": 64, "parallel": 1, "threads": 1}
F16 = {"cache_type_k": "f16", "cache_type_v": "f16"}
Q8_0 = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}


@pytest.fixture
def model(standin, tmp_path):
    return shutil.copy(standin(), tmp_path / "model.gguf")


@pytest.fixture
def reused(model, tmp_path):
    def run(path=model, **flags):
        with LLM(path, slot_save_path=str(tmp_path / "cache"), cache_ram=0, **SMALL | flags) as llm:
            return llm.generate(PROMPT, max_tokens=1).cached_tokens

    return run


def ram_for(model, **flags):
    flags |= {"slot_save_path": "any", "cache_ram": 0}
    return plan_for(Options.of(str(model), **SMALL | flags)).fit.memories[0].peak + 2**20


def test_a_model_is_known_by_its_content(model, reused, tmp_path):
    assert reused() == 0
    os.utime(model)
    assert reused() == reused(shutil.copy(model, tmp_path / "copy.gguf")) == 69

    before = os.stat(model)
    with open(model, "r+b") as file:
        file.seek(-1001, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reused() == 0


@pytest.mark.parametrize("case", ["its own draft", "no madvise"])
def test_models_of_the_same_sizes_share_no_prompts(standin, reused, monkeypatch, case):
    if case == "no madvise":  # as on Windows
        monkeypatch.delattr(mmap, "MADV_DONTNEED")
    for mix, expected in (("q8_0", 0), ("ud_iq4_xs", 0), ("q8_0", 69)):
        path = standin("tiny", mix, mtp=True)
        draft = str(path) if case == "its own draft" else None
        assert reused(path, spec_draft_model=draft) == expected


def test_a_model_that_cannot_be_read_whole_is_named(reused, monkeypatch):
    failure = OSError(errno.EIO, "Input/output error")
    monkeypatch.setattr(MappedFile, "_read_digest", mock.Mock(side_effect=failure))
    with pytest.raises(ModelError, match=r"model\.gguf: Input/output"):
        reused()


def test_a_model_is_read_whole_only_once(reused, monkeypatch):
    reused()
    monkeypatch.delattr(MappedFile, "_read_digest")
    assert reused() == 69


def test_less_free_ram_does_not_change_the_kv_types(model, reused):
    little = ram_for(model, **Q8_0)
    assert plan_for(Options.of(str(model), ram=little, **SMALL)).fit.layout.codecs != ("f16", "f16")
    assert reused() == 0
    with pytest.warns(UserWarning) as warned:
        assert reused(ram=little) == 69
    assert any("Keeping the f16/f16" in str(each.message) for each in warned)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_more_free_ram_ends_a_cache_of_under_eight_bits(model, reused):
    little = ram_for(model, cache_type_k="turbo8", cache_type_v="turbo4", ctx_size=65536)
    assert [reused(ram=ram, ctx_size=65536) for ram in (little, little, None)] == [0, 69, 0]


@pytest.mark.parametrize(("card", "layout"), [("RTX 3090", "gpu-1"), ("RX 7600", "vulkan-1")])
def test_a_gpu_keeps_the_kv_types_of_its_own_apis_prompts(
    model, tmp_path, monkeypatch, card, layout
):
    flags = SMALL | {"device": "auto", "gpu": (card,), "n_gpu_layers": 99}
    options = Options.of(str(model), slot_save_path=str(tmp_path), **flags)
    checkpoint, codecs = open_checkpoint(model), ("q8_0", "q8_0")
    assert plan_for(options).fit.layout.codecs != codecs
    label = SimpleNamespace(flags="", codecs=codecs, state_format=layout)
    saved = SimpleNamespace(root=tmp_path, flags="", labels={tmp_path: label})
    monkeypatch.setattr(saved_prompts, "_Saved", lambda *_: saved)
    layers = checkpoint.hyperparameters["block_count"]
    plan = saved_prompts.keep_saved_kv_types(options, checkpoint, layers, plan_for)
    assert plan.fit.layout.codecs == codecs


def test_other_flags_choose_afresh(reused):
    assert (reused(**Q8_0), reused(), reused(**Q8_0)) == (0, 0, 69)


@pytest.mark.filterwarnings("ignore:Keeping the q8_0/q8_0")
@pytest.mark.parametrize("flags", [{}, Q8_0], ids=["planned", "asked"])
def test_a_released_cache_with_no_rotation_opens(model, reused, tmp_path, monkeypatch, flags):
    name = folder_name(f"{fingerprint(open_checkpoint(model))} q8_0 q8_0 cpu-1")
    with as_first_released(monkeypatch, tmp_path / "cache", name):
        reused(**Q8_0, k_cache_hadamard=False, v_cache_hadamard=False)
    assert reused(**flags) == reused(**flags) == 69
    assert reused(**Q8_0, k_cache_hadamard=True, v_cache_hadamard=True) == 0


@pytest.mark.parametrize("released", [False, True])
def test_an_mtp_file_that_turns_up_keeps_the_prompts(
    standin, reused, tmp_path, monkeypatch, released
):
    (folder := tmp_path / "own").mkdir()
    path = without_mtp(standin(mtp=True), folder / "Tiny.gguf")
    name = folder_name(f"{fingerprint(open_checkpoint(path))} f16 f16 cpu-1")
    with as_first_released(monkeypatch, tmp_path / "cache", name) if released else nullcontext():
        assert reused(path, **F16) == 0
    mtp_alone(standin(mtp=True), folder / "mtp-Tiny.gguf", True)
    assert reused(path, **F16, spec_type="mtp") == 69


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_an_idle_engine_saves_each_file_once_and_a_crash_loses_none(
    make_engine, tmp_path, monkeypatch
):
    written, write = [], files.write
    monkeypatch.setattr(files, "write", lambda *given: (write(*given), written.append(given[2])))
    monkeypatch.setattr(engines, "IDLE_SECONDS", 0.01)
    engine, _ = make_engine(ctx_size=8192, disk=9999, ram=9999)
    prompt = [i % 47 for i in range(6000)]

    def is_saved(tokens):
        disk = engine._tiers.disk
        return not disk._tasks and any(each.end >= tokens for each in list(disk.snapshots))

    alone(engine, greedy(prompt, 1))
    wait_until(lambda: is_saved(6000))
    assert len(engine._tiers.disk.snapshots) < 5  # and not one for every 1,024 tokens

    monkeypatch.setattr(engines, "IDLE_SECONDS", 600)
    alone(engine, greedy([*prompt, *[49] * 100], 1))  # which outgrows the last page
    engine._tiers.disk.flush()
    crashed = tmp_path.with_name(f"{tmp_path.name}-crashed")
    shutil.copytree(tmp_path, crashed)
    engine.close()
    names = [header.name for header in written]
    assert len(names) == len(set(names))

    shutil.rmtree(tmp_path)
    crashed.rename(tmp_path)
    engine, _ = make_engine(ctx_size=8192, disk=9999)
    assert alone(engine, greedy([*prompt, 48], 1)).finish.cached_tokens == 6000


@pytest.fixture
def serve(model, tmp_path):
    @contextmanager
    def start(*flags, cache=tmp_path / "home"):
        env = os.environ | {"PINTPOT_CACHE": str(cache)}
        with served("-m", model, "-c", 256, "-t", 1, *flags, env=env) as (url, process):
            body = {"prompt": PROMPT, "n_predict": 1}
            reply = httpx.post(f"{url}/completion", json=body, timeout=120, trust_env=False)
            yield process, reply.json()["timings"]["cache_n"]

    return start


def test_a_server_keeps_its_prompts_in_private_when_its_terminal_closes(serve, tmp_path):
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        pytest.skip("under nohup, which the server would inherit")
    folder = tmp_path / "home" / "prompts"
    with serve() as (process, cached):
        assert cached == 0 and f"Prompts are kept in {folder}" in process.said
        process.send_signal(signal.SIGHUP)
        assert process.wait(30) == 0
    assert not any(stat.S_IMODE(x.stat().st_mode) & 0o077 for x in [folder, *folder.rglob("*")])
    with serve() as (_, cached):
        assert cached == 69


def test_a_server_that_may_or_can_keep_nothing_still_serves(serve, tmp_path):
    with serve("--cache-disk", 0) as (process, _):
        process.terminate()
        assert process.wait(30) == 0 and not (tmp_path / "home").exists()
    (tmp_path / "file").touch()
    with serve(cache=tmp_path / "file") as (process, _):
        assert "no prompt outlasts a restart" in process.said


def test_users_who_share_a_cache_folder_each_keep_their_prompts(tmp_path, monkeypatch):
    monkeypatch.setenv("PINTPOT_CACHE", str(tmp_path))
    (tmp_path / "prompts").mkdir()
    assert as_served(Options.of("m")).disk_cache.slot_save_path == str(tmp_path / "prompts")
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert as_served(Options.of("m")).disk_cache.slot_save_path == str(tmp_path / "prompts-54321")


@pytest.mark.parametrize("lacks", ["owners", "modes"])
def test_a_disk_that_cannot_be_private_keeps_nothing(tmp_path, monkeypatch, capsys, lacks):
    monkeypatch.setenv("PINTPOT_CACHE", str(tmp_path))
    mkdir = os.mkdir
    if lacks == "owners":
        monkeypatch.setattr(os, "getuid", lambda: 54321)
    else:
        monkeypatch.setattr(os, "mkdir", lambda path, _: (mkdir(path), os.chmod(path, 0o777)))
    assert _with_usable_folder(Options.of("m")).disk_cache.slot_save_path is None
    assert "other users could read" in capsys.readouterr().err
