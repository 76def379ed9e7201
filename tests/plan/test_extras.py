"""The MTP layer and the vision encoder: when a plan takes them, and that they then run."""

import re
import shutil
from pathlib import Path

import pytest

from pintpot import LLM, backends, vision
from pintpot.backends import cpu
from pintpot.errors import ModelError
from pintpot.loader import load_model, open_checkpoint
from pintpot.options import Options
from pintpot.plan.planner import plan_for
from pintpot.runtime import load_backend, loading
from tests.support.model_files.gguf_edit import rewrite
from tools.vision_standin import write_mmproj

GIB = 2**30
SMALL = {"ctx_size": 128, "threads": 1, "device": "cpu"}


@pytest.fixture(scope="module")
def with_mtp(standin):
    return standin("slice", sparse=True, mtp=True)


def load(path, **fields):
    loaded = load_backend(Options.of(str(path), **SMALL | fields))
    loaded.backend.close()
    if loaded.encoder:
        loaded.encoder.close()
    return loaded


@pytest.mark.parametrize("flags", [{"vram": [0]}, {"vram": [24]}, {"vram": [8], "n_cpu_moe": 99}])
def test_the_mtp_layer_is_counted_as_the_allocator_does(plan, with_mtp, flags):
    made, plain = (
        plan(with_mtp, spec_type=kind, repack=False, **flags) for kind in ("auto", "ngram")
    )
    assert (made.has_mtp, plain.has_mtp) == (True, False)
    assert made.footprint.page_bytes == 2 * plain.footprint.page_bytes
    model = load_model(open_checkpoint(with_mtp), mtp=True)
    usages = backends.usage(model, made.layout.capacity, "cpu", 8, made.placement)
    ours = ("weights", "kv", "state", "scratch", "expert_cache", "draft")
    counted = [sum(m.parts.get(part, 0) for part in ours) for m in made.memories if m.peak]
    assert counted == [usage.total for usage in usages]
    assert [m.parts["kv"] for m in made.memories] == [m.parts["kv"] for m in plain.memories]
    drafted = sum(memory.parts.get("draft", 0) for memory in made.memories)
    layer = model.weight_bytes - load_model(open_checkpoint(with_mtp)).weight_bytes
    assert drafted == pytest.approx(
        layer + made.layout.capacity.pages * plain.footprint.page_bytes, 0.001
    )


def test_unasked_the_mtp_layer_is_worth_f16_but_not_going_below_8_bits(plan, with_mtp):
    def outcome(ram, **flags):
        made = plan(with_mtp, ram=ram, repack=False, **flags)
        assert not made.paged_out
        return made.has_mtp, made.layout.codecs[1]

    flags = {"spec_type": "none", "cache_ram": 0, "parallel": 1, "repack": False}
    ram = plan(with_mtp, **flags).memories[0].peak / GIB + 0.45
    assert outcome(ram, spec_type="none") == outcome(ram, prefer="quality") == (False, "f16")
    assert outcome(ram) == (True, "turbo8")
    less = ram - 0.2
    assert outcome(less, spec_type="mtp") == (True, "turbo4")
    assert outcome(less) == (False, "f16")
    reasons = plan(with_mtp, ram=less).reasons
    assert any("--spec-type mtp takes it" in reason.why for reason in reasons)


def test_unasked_the_mtp_layer_goes_before_repacking(plan, with_mtp):
    plans = [
        [plan(with_mtp, ram=ram / 4, spec_type=kind) for kind in ("none", "auto", "mtp")]
        for ram in range(16, 28)
    ]
    assert all(unasked.repacked == plain.repacked for plain, unasked, _ in plans)
    assert any(plain.repacked and not asked.repacked for plain, _, asked in plans)


def test_no_mmap_reads_no_mtp_layer_that_the_plan_does_not_count(standin, monkeypatch):
    built_from = []

    def watched(checkpoint, *arguments):
        built_from.append(checkpoint)
        return load_model(checkpoint, *arguments)

    monkeypatch.setattr(loading, "load_model", watched)

    def is_copied(spec_type, name):
        load(standin(mtp=True), spec_type=spec_type, mmap=False, repack=False)
        data = next(t.data for t in built_from[-1].tensors.values() if t.name.endswith(name))
        return not is_of_a_file(data)

    assert is_copied("mtp", "eh_proj.weight") and is_copied("ngram", "token_embd.weight")
    assert not is_copied("ngram", "eh_proj.weight")


def is_of_a_file(data):
    if not (maps := Path("/proc/self/maps")).exists():
        pytest.skip("needs Linux")
    layer_ranges = re.findall(r"(?m)^(\w+)-(\w+) .*\.gguf$", maps.read_text())
    return any(int(low, 16) <= data.ctypes.data < int(high, 16) for low, high in layer_ranges)


@pytest.mark.parametrize("mmap", [True, False])
def test_repacking_locking_and_drafting_go_together(standin, monkeypatch, mmap):
    def answer(**flags):
        with LLM(standin(mtp=True), **SMALL, **flags) as llm:
            return llm.generate([5, 6, 7] * 3, max_tokens=8, temperature=0, ignore_eos=True)

    locked = []
    monkeypatch.setattr(cpu, "lock", locked.extend)
    expected = answer(repack=False, spec_type="none")
    assert answer(repack=True, spec_type="mtp", mlock=True, mmap=mmap).tokens == expected.tokens
    assert {is_of_a_file(data) for data in locked} == {False, mmap}


def test_the_back_end_drafts_only_if_the_plan_says_so(standin):
    path = standin(mtp=True)
    assert load(path).model.mtp and load(path, mmap=False).model.mtp
    assert not load(path, spec_type="ngram").model.mtp
    assert "has no MTP layer" in load(standin(), spec_type="mtp").plan.warnings[0]


@pytest.mark.parametrize(("least", "most", "warns"), [(5, 3, True), (3, 3, False), (48, 16, False)])
def test_bounds_that_allow_no_draft_are_pointed_out(standin, least, most, warns):
    plan = load(standin(), spec_draft_n_min=least, spec_draft_n_max=most).plan
    assert any("--spec-draft-n-min" in each for each in plan.warnings) == warns


def test_a_damaged_mtp_layer_stops_only_those_who_ask_for_it(standin, tmp_path):
    path = rewrite(
        standin(mtp=True), tmp_path / "m.gguf", rename=lambda name: name.replace("hnorm", "lost")
    )
    loaded = load(path)
    assert not loaded.model.mtp and "MTP layer is not used" in loaded.plan.warnings[0]
    with pytest.raises(ModelError, match="hnorm"):
        load(path, spec_type="mtp")


@pytest.fixture(scope="module")
def sighted(standin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sighted")
    write_mmproj(folder / "mmproj-F16.gguf")
    return shutil.copy(standin(), folder / "model.gguf")


def test_the_encoder_beside_a_model_is_found_and_started(sighted):
    loaded = load(sighted, image_max_tokens=100)
    assert loaded.plan.flags["mmproj"] == str(sighted.parent / "mmproj-F16.gguf")
    assert loaded.encoder.reader.tokens.maximum == 100
    peak, _ = vision.measure_encoder(loaded.encoder.model, loaded.encoder.reader.tokens, "cpu", 1)
    assert loaded.plan.fit.memories[0].parts["vision"] > peak.total
    blind = load(sighted, no_mmproj=True)
    assert blind.encoder is None and "vision" not in blind.plan.fit.memories[0].parts


def test_an_encoder_may_be_named_by_a_path(standin, sighted):
    assert load(standin(), mmproj=sighted.parent / "mmproj-F16.gguf").encoder


def test_the_encoders_peak_is_reserved_where_it_runs(plan, sighted):
    def on_gpu(**flags):
        return plan(sighted, [24], **flags).memories[1].parts.get("vision", 0)

    assert on_gpu(image_max_tokens=8192) > on_gpu(image_max_tokens=256) > 0
    assert on_gpu(no_mmproj_offload=True) == 0


def test_unasked_the_encoder_goes_before_the_context(plan, sighted):
    flags = {"cache_type_k": "f16", "cache_type_v": "f16", "parallel": 1, "ubatch_size": 128}
    ram = plan(sighted, no_mmproj=True, cache_ram=0, **flags).memories[0].peak / GIB
    made = plan(sighted, ram=ram, **flags)
    assert (made.has_vision, made.choices["no_mmproj"], made.paged_out) == (False, True, 0)
    assert "Images are not read" in made.warnings[0]
    assert plan(sighted, ram=ram, ctx_size=4096, **flags).has_vision


def test_an_encoder_that_is_named_but_missing_or_damaged(standin, encoder):
    loaded = load(standin(), mmproj="elsewhere.gguf")
    assert loaded.encoder is None and "images are not read" in loaded.plan.warnings[0]
    with pytest.raises(ModelError, match="mmproj-F16"):
        load(standin(), mmproj=encoder)
    assert "Counting 858 MiB" in plan_for(Options.of(str(standin()), mmproj=encoder)).warnings[0]
