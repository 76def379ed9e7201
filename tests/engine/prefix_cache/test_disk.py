"""The cache on disk: restarts, bounds, privacy, and every way that a file can go wrong."""

import errno
import itertools
import os
import shutil
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from pintpot.engine import engine as engine_module
from pintpot.engine.prefix_cache import files, persistence
from pintpot.engine.prefix_cache.folder import folder_name, open_folder
from pintpot.errors import SettingsError
from tests.support.driver import Run, alone, greedy, reused

PROMPT = [i % 47 for i in range(2500)]
PAGE_BYTES = 512


@pytest.fixture
def start(make_engine):
    defaults = {"ctx_size": 4096, "ubatch_size": 512, "disk": 9999}
    return lambda **options: make_engine(**{**defaults, **options})[0]


@pytest.fixture
def answer(start):
    """The right answer to PROMPT, from an engine that has closed and saved its cache."""
    engine = start()
    ids = alone(engine, greedy(PROMPT)).ids
    engine.close()
    return ids


def saved(root, suffix=""):
    return sorted(path for path in root.glob(f"*/*{suffix}") if path.name != "lock")


def saved_bytes(root):
    return sum(path.stat().st_size for path in saved(root))


def test_a_restart_resumes_from_private_files(start, answer, tmp_path, caplog):
    assert {stat.S_IMODE(path.stat().st_mode) for path in saved(tmp_path)} == {0o600}
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o700}
    engine = start()
    assert engine.stats().disk.used_bytes == saved_bytes(tmp_path)
    with caplog.at_level("INFO"):
        run = alone(engine, greedy(PROMPT))
    assert (run.ids, run.finish.cached_tokens) == (answer, 2499)
    assert "2499 reused from disk" in caplog.text
    assert reused(engine, [*PROMPT[:1500], 49]) == 1024


def test_closing_saves_a_prompt_that_is_half_read(make_engine, start):
    engine, backend = make_engine(ctx_size=4096, ubatch_size=100, disk=9999)
    backend.before_step = lambda: len(backend.steps) == 2 and engine.close()
    assert "closed" in alone(engine, greedy(PROMPT)).finish.error
    engine.close()
    assert reused(start(), PROMPT) == 300


def flip(offset):
    def damage(path):
        data = bytearray(path.read_bytes())
        data[offset] ^= 1
        path.write_bytes(data)

    return damage


DAMAGE = {
    "version": flip(8),
    "tokens": flip(100),
    "state": flip(files.HEADER_BYTES + 9),
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "deleted": Path.unlink,
    "swapped": lambda path: path.write_bytes(
        next(p for p in path.parent.glob(f"*{path.suffix}") if p != path).read_bytes()
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", [files.PAGE, files.SNAPSHOT])
@pytest.mark.parametrize("while_running", [False, True])
def test_a_damaged_file_costs_only_its_tokens(
    start, answer, tmp_path, damage, suffix, while_running
):
    engine = start() if while_running else None
    page = files.CacheHeader(bytes(16), b"", 0)
    tokens = b"".join(token.to_bytes(4, "little") for token in PROMPT)
    for first in range(0, 1500 if suffix == files.PAGE else 2500, 64):
        parent = bytes.fromhex(page.name[:32]) if first else page.parent
        page = files.CacheHeader(parent, tokens[4 * first : 4 * first + 256], 0)
    DAMAGE[damage](next(tmp_path.glob(f"*/{page.name[:32]}{suffix}")))
    engine = engine or start()
    run = alone(engine, greedy(PROMPT))
    assert (run.ids, run.finish.cached_tokens) == (answer, 1024 if suffix == files.PAGE else 2048)
    engine.close()
    assert reused(start(), PROMPT) == 2499


def test_what_a_killed_process_left_is_cleared_and_other_files_are_not(start, answer, tmp_path):
    folder, before = next(tmp_path.iterdir()), saved(tmp_path)
    (folder / f"x{files.UNFINISHED}").write_bytes(b"half")
    (folder / f"y{files.PAGE}").mkdir()
    (folder / "notes.txt").write_text("mine")
    assert alone(start(), greedy(PROMPT)).ids == answer
    assert {path.name for path in {*saved(tmp_path)} - {*before}} == {"notes.txt", "y.page"}


def test_a_full_disk_loses_only_the_cache(start, answer, tmp_path, monkeypatch, caplog):
    def full(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = saved(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        engine = start(snapshots=0)
        first = alone(engine, greedy([49] * 4000)).ids
        assert alone(engine, greedy(PROMPT)).ids == answer
        assert alone(engine, greedy([49] * 4000)).ids == first
        engine.close()
    assert "No space left" in caplog.text and "--cache-disk" in caplog.text
    assert {*saved(tmp_path)} <= {*before}
    assert reused(start(), PROMPT) >= 2048


def test_a_disk_too_full_for_a_folder_is_a_warning(tmp_path, monkeypatch, caplog):
    def full(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "mkdir", full)
    assert open_folder(tmp_path / folder_name("model"), 1) is None
    assert "is full" in caplog.text


def test_a_path_that_cannot_be_a_private_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match="--slot-save-path"):
        open_folder(tmp_path / "file" / folder_name("model"), 1)
    folder = open_folder(tmp_path / folder_name("model"), 1)
    folder.close()
    folder.path.symlink_to(folder.path.rename(tmp_path / "elsewhere"))
    with pytest.raises(SettingsError, match="a link"):
        open_folder(tmp_path / folder_name("model"), 1)


def test_a_restart_waits_for_the_last_engine_to_save(start, monkeypatch):
    first, save, began = start(), persistence.save, threading.Event()
    reused(first, PROMPT)
    monkeypatch.setattr(
        persistence, "save", lambda *given: (began.set(), time.sleep(2), save(*given))
    )
    threading.Thread(target=first.close).start()
    assert began.wait(60)
    monkeypatch.undo()
    assert reused(start(), PROMPT) == 2499


def test_a_folder_that_is_locked_for_a_moment_is_not_given_up(tmp_path):
    other = open_folder(tmp_path / folder_name("model"), 1)
    threading.Timer(0.1, other.close).start()
    open_folder(other.path, 1).close()


def test_a_second_engine_leaves_a_busy_folder_alone(start, answer, caplog):
    first, second = start(), start()
    assert "another process is using" in caplog.text
    assert (reused(second, PROMPT), reused(first, PROMPT)) == (0, 2499)


@pytest.mark.parametrize(("disk", "least"), [(20, 0), (100, 1024), (140, 2492), (400, 2499)])
def test_the_limit_holds_and_keeps_the_most_useful(start, tmp_path, disk, least):
    engine = start(disk=disk)
    reused(engine, [49] * 300)
    reused(engine, PROMPT)
    engine.close()
    assert saved_bytes(tmp_path) <= disk * PAGE_BYTES
    assert reused(start(disk=disk), PROMPT) >= least


def test_a_lower_limit_applies_to_what_is_there(start, answer, tmp_path):
    start(disk=150).close()
    assert 0 < saved_bytes(tmp_path) <= 150 * PAGE_BYTES


def test_another_models_files_stay_until_their_room_is_needed(start, answer, tmp_path):
    before = {*saved(tmp_path)}
    for disk, kept in [(9999, before), (400, set())]:
        engine = start(owner=f"another {disk}", disk=disk)
        assert reused(engine, PROMPT) == 0
        engine.close()
        assert before & {*saved(tmp_path)} == kept
    assert saved_bytes(tmp_path) <= 400 * PAGE_BYTES


def test_a_save_that_runs_out_of_time_leaves_somewhere_to_resume(start, monkeypatch, caplog):
    engine = start()
    reused(engine, PROMPT)
    times = itertools.chain([0] * 36, itertools.repeat(float("inf")))
    with monkeypatch.context() as patch:
        patch.setattr(persistence, "SNAPSHOT_SPACING", 0.25)
        patch.setattr(persistence, "time", SimpleNamespace(monotonic=times.__next__))
        engine.close()
    assert "time ran out" in caplog.text
    assert reused(start(), PROMPT) == 2048


def test_a_disk_that_hangs_delays_neither_steps_nor_closing(start, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(files, "write", lambda *args: released.wait())
    monkeypatch.setattr(engine_module, "SAVE_SECONDS", 0.05)
    engine = start(parallel=1, snapshots=0)
    try:
        assert alone(engine, Run(greedy(PROMPT[:1100]))).finish.reason == "length"
        assert engine.stats().disk.snapshots == 2
        engine.close()
    finally:
        released.set()


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """A disk of `size` bytes under `tmp_path`, which refuses what does not fit."""
    disk, write = SimpleNamespace(size=0), files.write

    def usage(path=None):
        sizes = []
        for each in saved(tmp_path):
            with suppress(FileNotFoundError):
                sizes.append(each.stat().st_size)
        return SimpleNamespace(free=max(0, disk.size - sum(sizes)))

    def write_if_it_fits(folder, identity, header, state):
        if files.HEADER_BYTES + len(state) > usage().free:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(folder, identity, header, state)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    monkeypatch.setattr(files, "write", write_if_it_fits)
    return disk


@pytest.mark.parametrize("owner", ["model", "another model"])
@pytest.mark.parametrize("fills_later", [False, True])
def test_on_a_small_disk_old_files_make_way(
    start, answer, tmp_path, small_disk, owner, fills_later
):
    size, prompt = saved_bytes(tmp_path), [49] * 2500
    small_disk.size = 10**9 if fills_later else size
    engine = start(owner=owner)
    small_disk.size = size
    reused(engine, prompt)
    engine.close()
    assert saved_bytes(tmp_path) <= 0.9 * size
    assert reused(start(owner=owner), prompt) >= 2492


@pytest.mark.parametrize("everything", [False, True])
def test_saving_makes_up_for_files_that_were_deleted(start, answer, tmp_path, caplog, everything):
    engine = start()
    reused(engine, PROMPT)
    for path in saved(tmp_path):
        path.unlink()
    if everything:
        shutil.rmtree(tmp_path)
    assert reused(engine, [*PROMPT[:2100], 49]) == 0
    assert reused(engine, PROMPT) == 2100
    assert caplog.text.count("cannot use") == 1
    engine.close()
    assert "cannot write" not in caplog.text
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o700}
    assert reused(start(), PROMPT) == 2499


def test_a_snapshot_that_the_back_end_refuses_fails_only_once(make_engine, answer, monkeypatch):
    engine, backend = make_engine(ctx_size=4096, ubatch_size=512, disk=9999)
    prompt, accept, refused = [*PROMPT[:1500], 49], backend.import_slot, []

    def import_slot(slot, data):
        if not refused or refused[0] == data.tobytes():
            refused.append(data.tobytes())
            raise ValueError("the saved slot is damaged")
        accept(slot, data)

    monkeypatch.setattr(backend, "import_slot", import_slot)
    assert "damaged" in alone(engine, greedy(prompt)).finish.error
    assert alone(engine, greedy(prompt)).finish.error is None
