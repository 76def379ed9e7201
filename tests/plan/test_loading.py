"""A plan, carried out."""

import errno
import mmap
from contextlib import closing

import numpy as np
import psutil
import pytest

from pintpot import LLM
from pintpot.backends import cpu, gpu
from pintpot.core.step import Span
from pintpot.errors import ModelError, SettingsError
from pintpot.formats import files
from pintpot.loader import open_checkpoint
from pintpot.options import Options
from pintpot.plan.hardware import nvidia
from pintpot.runtime import load_backend
from tests.support.model_files.hf_folder import random_tensors, write_folder

SMALL = {"ctx_size": 128, "threads": 1, "parallel": 1, "ubatch_size": 16}


def load(path, **fields):
    loaded = load_backend(Options.of(str(path), **SMALL | fields))
    loaded.backend.close()
    return loaded


def logits(path, **fields):
    loaded = load_backend(Options.of(str(path), **SMALL, **fields))
    with closing(loaded.backend) as backend:
        # No router is near a tie on this token, so rounding cannot change its experts.
        span = Span(np.array([6], np.int32), 0, np.zeros(1, np.int32), 0)
        found = backend.step([span])[0].copy()
        return loaded, found, getattr(backend, "kernel_launches", 0)


@pytest.mark.skipif(bool(gpu.missing()), reason="needs the gpu extra")
def test_every_placement_flag_reaches_the_interpreter(standin):
    path = standin("tiny", "q8_0")
    flags = {"n_gpu_layers": 3, "tensor_split": (1, 1), "n_cpu_moe": 7, "expert_cache": 1}
    loaded, found, launches = logits(path, device="interpret", mmap=False, **flags)
    shares = [(share.layers, share.expert_cache) for share in loaded.plan.fit.placement.shares]
    assert (shares, loaded.plan.backend.device) == ([(1, 2**20), (1, 0)], "interpret")
    assert launches > 0
    _, expected, _ = logits(path, device="cpu")
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


@pytest.fixture
def folders(tmp_path):
    """One model twice: as it can be mapped, and after a header that leaves it out of alignment."""
    attention = {"q": (64, 64), "k": (32, 64), "v": (32, 64), "o": (64, 64)}
    mlp = {"gate": (32, 64), "up": (32, 64), "down": (64, 32)}
    shapes = {
        "embed_tokens": (8, 64),
        "lm_head": (8, 64),
        "norm": (64,),
        "layers.0.input_layernorm": (64,),
        "layers.0.post_attention_layernorm": (64,),
        **{f"layers.0.self_attn.{name}_proj": shape for name, shape in attention.items()},
        **{f"layers.0.mlp.{name}_proj": shape for name, shape in mlp.items()},
    }
    tensors = random_tensors({f"model.{name}.weight": shape for name, shape in shapes.items()})
    mapped, copied = (write_folder(tmp_path / name, tensors=tensors) for name in "ab")
    data = (copied / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    shifted = (end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:]
    (copied / "model.safetensors").write_bytes(shifted)
    return mapped, copied


@pytest.mark.parametrize("mapping", [True, False])
def test_weights_that_need_a_copy_get_it_after_the_plan(folders, mapping):
    expected, found = (logits(folder, device="cpu", mmap=mapping)[1] for folder in folders)
    assert expected.any()
    np.testing.assert_array_equal(found, expected)


def test_weights_that_need_a_copy_cannot_be_left_on_disk(folders):
    mapped, copied = folders
    flags = {"device": "cpu", "cache_ram": 0, "cache_type_k": "q8_0", "cache_type_v": "q8_0"}
    ram = load(mapped, **flags).plan.fit.memories[0].peak - 50_000
    assert load(mapped, ram=ram, **flags).plan.fit.paged_out
    with pytest.raises(SettingsError, match="Not enough memory"):
        load(copied, ram=ram, **flags)


def test_without_a_driver_cuda_runs_on_the_cpu_with_advice(standin, monkeypatch):
    monkeypatch.setattr(
        nvidia, "detect", lambda: nvidia.DetectedGpus(obstacle="Install the driver.")
    )
    loaded = load(standin(), device="cuda", n_gpu_layers=99, n_cpu_moe=4)
    assert isinstance(loaded.backend, cpu.CpuBackend)
    assert loaded.plan.warnings == (
        "Running on the CPU. Install the driver.",
        "With no GPU in use, these do nothing: --n-gpu-layers (-ngl), "
        "--n-cpu-moe (--cpu-moe, -ot).",
    )


def test_a_model_that_the_kernels_cannot_run_goes_to_the_cpu(plan, standin, monkeypatch):
    def refuse(*arguments):
        raise ModelError("Its heads are 96 wide.")

    monkeypatch.setattr(gpu, "measure", refuse)
    path = standin("tiny-dense", "q4_0")
    made = plan(path, [24])
    assert (made.route, made.warnings) == ("cpu", ("Running on the CPU. Its heads are 96 wide.",))
    with pytest.raises(ModelError, match="96 wide"):
        plan(path, [24], device="cuda")


def test_mlock_locks_what_stays_in_ram(standin, monkeypatch):
    locked = []
    monkeypatch.setattr(cpu, "lock", locked.extend)
    monkeypatch.setattr(
        gpu, "GpuBackend", lambda model, capacity, *_, **__: cpu.CpuBackend(model, capacity, 1)
    )
    loaded = load(standin(), device="interpret", n_cpu_moe=3, mlock=True)
    assert len(locked) == 1 + 3 * 3
    assert sum(data.nbytes for data in locked) == loaded.plan.fit.memories[0].parts["weights"]


def test_mlock_refused_is_a_warning_with_the_fix(standin, monkeypatch):
    def refuse(arrays):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(cpu, "lock", refuse)
    assert "ulimit -l unlimited" in load(standin(), device="cpu", mlock=True).plan.warnings[0]


@pytest.mark.skipif(not hasattr(mmap, "MADV_DONTNEED"), reason="needs madvise")
@pytest.mark.parametrize("mapped", [True, False])
def test_released_weights_leave_memory_and_read_the_same(standin, mapped):
    tensors = open_checkpoint(standin(fused=True), mapped).tensors.values()
    sums = [int(tensor.data.sum()) for tensor in tensors]
    before = psutil.Process().memory_info().rss
    for tensor in tensors:
        files.release_pages(tensor.data)
    assert before - psutil.Process().memory_info().rss > sum(t.data.nbytes for t in tensors) / 2
    assert [int(files.copy_to_ram(tensor).data.sum()) for tensor in tensors] == sums


def test_a_cache_saved_with_other_kv_types_is_kept_and_its_flags_are_named(
    standin, tmp_path, caplog
):
    def reused(codec):
        caplog.clear()
        flags = {"cache_type_k": codec, "cache_type_v": codec, "slot_save_path": str(tmp_path)}
        with LLM(standin(), device="cpu", **SMALL, **flags) as llm:
            return llm.generate(list(range(5, 75)), max_tokens=1).cached_tokens

    assert (reused("q8_0"), caplog.text) == (0, "")
    assert reused("turbo8") == 0 and "-ctk q8_0 -ctv q8_0 reuses them" in caplog.text
    assert (reused("q8_0"), caplog.text) == (69, "")


def test_repack_says_when_it_can_do_nothing(plan, standin):
    assert not plan(standin(), repack=True).warnings
    for made in (plan(standin(), [24], repack=True), plan(standin("tiny", "q8_0"), repack=True)):
        assert "--repack does nothing" in made.warnings[0]
