"""What an earlier release saved is read rightly, or else its version number has to change."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from pintpot import _native
from pintpot.backends.cpu import CpuBackend
from pintpot.core.step import Capacity, Span
from pintpot.engine.prefix_cache import files
from pintpot.loader import load_model, open_checkpoint
from tests.support.driver import alone, greedy
from tests.support.released import as_first_released
from tools import standin as standins

SAVED = Path(__file__).with_name("cache-version-1")
"""Never regenerate these files: they stand for those on users' disks."""

RELEASED_FOLDER = "pintpot-c66e7df6a52468cf1b3957fb86bb4768"
"""What the first release named the cache of a stand-in with an MTP layer."""

PROMPT = [i % 47 for i in range(100)]

# By `state_format`: sizes, and the numbers in a page and a slot projected on four random vectors.
LAYOUTS = {"cpu-1": [262144, 3010561, -1.24, 0.25, -1.14, -0.39, -1.19, 0.0, -0.24, 0.79]}


def test_version_1_files_are_read(make_engine, tmp_path, caplog):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)
    request = greedy([*PROMPT[:95], *[49] * 20])
    run = alone(make_engine(disk=999)[0], request)
    assert run.finish.cached_tokens == 95
    assert run.ids == alone(make_engine()[0], request).ids
    assert not caplog.records


def test_a_later_versions_file_is_refused_though_it_is_whole(tmp_path, monkeypatch):
    header, identity = files.CacheHeader(bytes(16), bytes(4), 0), bytes(16)
    with monkeypatch.context() as patch:
        patch.setattr(files, "VERSION", files.VERSION + 1)
        files.write(tmp_path, identity, header, np.zeros(8, np.uint8))
    with pytest.raises(files.DamagedError, match="version"):
        files.read_state(tmp_path / header.name, identity, 8)


def projected(values):
    vectors = np.random.RandomState(0).standard_normal((4, len(values)))
    return vectors @ values.astype(float) / np.linalg.norm(values.astype(float))


def layout(path, instruction_set):
    model = load_model(open_checkpoint(path))
    with closing(CpuBackend(model, Capacity(1, 1, 64, 1, 1), 1, instruction_set)) as backend:
        backend.step([Span(np.arange(64, dtype=np.int32), 0, np.zeros(1, np.int32), 0)])
        page, slot = (np.zeros(size, np.uint8) for size in (backend.page_bytes, backend.slot_bytes))
        backend.export_page(0, page)
        backend.export_slot(0, slot)
    numbers = [*projected(page.view(np.float16)), *projected(slot[:-1].view(np.float32))]
    return backend.state_format, [len(page), len(slot), *numbers]


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_every_cpu_lays_out_state_as_its_format_name_says(standin, instruction_set):
    """Rounding moves a projection by under 0.01, and another layout by about 1."""
    name, found = layout(standin("tiny-dense", "f32"), instruction_set)
    assert found == pytest.approx(LAYOUTS[name], abs=0.05)


@pytest.mark.parametrize("today", [{}, {"mmap": False}], ids=["defaults", "no-mmap"])
def test_a_folder_from_before_the_mtp_layer_was_loaded_still_serves(
    real_engine, tmp_path, monkeypatch, today
):
    chatml = standins.CHATML  # the file's size counts
    model = standins.write(tmp_path / "model.gguf", "tiny", "q8_0", mtp=True, template=chatml)
    os.utime(model, ns=(0, 0))
    cache = tmp_path / "cache"

    def run(**chosen):
        engine = real_engine(model, ctx_size=256, slot_save_path=str(cache), **chosen)
        proposers = engine._core._speculator.proposers
        has_layer = any(each.name == "mtp" and each.enabled for each in proposers)
        assert has_layer == ("spec_type" not in chosen)
        with closing(engine):
            return alone(engine, greedy(PROMPT, 6, top_logprobs=2))

    with as_first_released(monkeypatch, cache, RELEASED_FOLDER):
        first = run(spec_type="none")
    for _ in range(2):  # by its name, and then by its label
        again = run(**today)
        assert again.finish.cached_tokens == len(PROMPT) - 1
        assert again.events[:-1] == first.events[:-1]
        assert [folder.name for folder in cache.iterdir()] == [RELEASED_FOLDER]
        os.utime(model)
