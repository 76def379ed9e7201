"""What the planner chooses for full-size models, priced by the back ends' own allocation code."""

import pytest

from pintpot import LLM
from pintpot.core.step import PAGE_TOKENS
from pintpot.errors import SettingsError
from pintpot.formats.quants import QUANT_TYPES
from pintpot.options.values import ALL_LAYERS
from pintpot.plan.hardware.host import Hardware
from pintpot.plan.search.speed import CORE_RATES
from tests.support.model_files.quantised_folder import write_sparse_folder

MIB, GIB, WHOLE = 2**20, 2**30, 262_144
F16, EIGHT_BITS, SMALLEST = ("f16", "f16"), ("turbo8", "turbo8"), ("turbo8", "turbo4")


def resident(made):
    """It fits with nothing read from disk again."""
    return not made.paged_out and all(m.peak <= m.available for m in made.memories)


@pytest.mark.parametrize("vram", [23, 24])
def test_a_24_gb_gpu_holds_everything(plan, full, vram):
    made = plan(full, [vram], ram=16)
    assert (made.ctx_size, made.layout.codecs, made.route) == (WHOLE, F16, "gpus")
    assert (made.choices["n_gpu_layers"], made.choices["n_cpu_moe"], made.warnings) == (41, 0, ())
    assert made.memories[1].parts["kv"] >= WHOLE * 20_480
    assert resident(made)


@pytest.mark.full
@pytest.mark.parametrize(("size", "vram"), [("gemma4-31b", 24), ("qwen3.5-9b", 8)])
def test_a_dense_model_shortens_its_context_to_stay_on_the_gpu(plan, standin, size, vram):
    path = standin(size, "", sparse=True)
    made, longest = plan(path, [vram]), plan(path, [vram], prefer="context")
    assert (made.route, longest.route) == ("gpus", "layers")
    assert 32_768 <= made.ctx_size < longest.ctx_size == WHOLE
    assert resident(made)


@pytest.mark.parametrize(("vram", "ram", "vision"), [(8, 24, True), (7.5, 20, False)])
def test_a_laptop_keeps_attention_on_its_gpu(plan, standin, encoder, vram, ram, vision):
    path = standin("full", "apex_compact", sparse=True)
    made = plan(path, [vram], ram, mmproj=encoder if vision else None)
    assert (made.ctx_size, made.layout.codecs, made.route) == (WHOLE, EIGHT_BITS, "experts")
    assert sum(m.parts.get("vision", 0) for m in made.memories) == 899_283_584 * vision
    assert resident(made)


def test_11_gb_and_16_of_ram(plan, full):
    made = plan(full, [11], ram=16)
    assert (made.ctx_size, made.route, resident(made)) == (WHOLE, "experts", True)


def test_four_gpus_share_q8_0_evenly(plan, standin):
    made = plan(standin("full", "q8_0", sparse=True), [24] * 4)
    assert (made.ctx_size, made.layout.codecs, made.route) == (WHOLE, F16, "gpus")
    assert all(9 <= layers <= 11 for layers in made.choices["tensor_split"])
    assert resident(made)


@pytest.mark.parametrize("mix", ["ud_iq4_xs", "q8_0"])
@pytest.mark.parametrize("flags", [{}, {"ctx_size": WHOLE}])
def test_four_gpus_are_not_left_idle(plan, standin, mix, flags):
    made = plan(standin("full", mix, sparse=True), [24] * 4, **flags)
    assert sum(gpu.available - gpu.peak for gpu in made.memories[1:]) < 16 * GIB
    assert made.layout.full_contexts >= 2 * made.layout.parallel and resident(made)


def test_a_slow_gpu_is_not_added_merely_for_room(plan, full):
    assert plan(full, None, gpu=("RTX 3060", "RTX 3090")).layout.gpu_layers == (0, 40)
    assert plan(full, None, gpu=("L4", "RTX 4090"), parallel=1).layout.gpu_layers == (0, 40)


def test_weights_are_repacked_before_the_cache_gets_f16_where_that_is_faster(plan, full):
    two_cores = {"hardware": Hardware(2, 64 * GIB)}
    made, exact = (plan(full, ram=24, prefer=p, **two_cores) for p in ("context", "quality"))
    assert (made.repacked, made.layout.codecs, resident(made)) == (True, EIGHT_BITS, True)
    assert made.speed.decode_empty > 1.05 * exact.speed.decode_empty
    assert made.layout.snapshots == exact.layout.snapshots
    larger = plan(full, ram=27, **two_cores)
    assert (larger.repacked, larger.layout.codecs) == (True, F16)


def test_32_gb_of_ram_alone(plan, full):
    made = plan(full, ram=32)
    assert (made.ctx_size, made.layout.codecs, made.choices["device"]) == (WHOLE, F16, "cpu")
    assert (made.threads, made.layout.parallel, made.layout.ubatch_size, made.warnings) == (
        8,
        4,
        1024,
        (),
    )
    assert resident(made)


def test_apex_quality_at_its_real_size(plan, apex_quality):
    assert apex_quality.stat().st_size == pytest.approx(22.8e9, rel=0.01)
    assert plan(apex_quality, [24], ram=16).ctx_size == WHOLE
    fast = plan(apex_quality, [24], ram=16, prefer="speed")
    assert fast.ctx_size >= 131_072
    assert (fast.route, resident(fast)) == ("gpus", True)


def test_prefer_changes_what_is_given_up(plan, full):
    def outcome(prefer, **machine):
        made = plan(full, prefer=prefer, **machine)
        return made.ctx_size == WHOLE, made.layout.codecs, made.route

    assert outcome("quality", vram=[20.5]) == (True, F16, "experts")
    assert outcome("context", vram=[20.5]) == (True, EIGHT_BITS, "gpus")
    assert outcome("context", vram=[18.5]) == (True, EIGHT_BITS, "experts")
    assert outcome("speed", vram=[24]) == (True, EIGHT_BITS, "gpus")
    assert outcome("speed", vram=[18.5]) == (True, SMALLEST, "gpus")
    assert outcome("speed", vram=[17.5]) == (False, SMALLEST, "gpus")
    assert outcome("context", ram=20.5) == (True, EIGHT_BITS, "cpu")
    assert outcome("quality", ram=20.5) == (False, F16, "cpu")
    assert outcome("quality", vram=[7]) == (True, F16, "layers")


def test_given_flags_are_kept_and_the_rest_fitted_around_them(plan, full):
    assert plan(full, [20.5], n_cpu_moe=0).layout.codecs == EIGHT_BITS
    assert plan(full, [24], n_gpu_layers=30).layout.codecs == F16
    short = plan(full, [20.5], n_gpu_layers=99, n_cpu_moe=0, cache_type_k="f16", cache_type_v="f16")
    assert (short.route, short.layout.codecs) == ("gpus", F16)
    assert 131_072 < short.ctx_size < WHOLE
    made = plan(full, [24], n_cpu_moe=ALL_LAYERS, expert_cache=1000, parallel=3, batch_size=300)
    assert (made.placement.cpu_moe_layers, made.layout.parallel, made.layout.ubatch_size) == (
        40,
        3,
        300,
    )
    assert made.placement.shares[0].expert_cache == 1000 * MIB


@pytest.mark.parametrize(
    ("flags", "gpu_layers"),
    [
        ({}, (20, 20)),
        ({"parallel": 1}, (40, 0)),
        ({"ctx_size": 32_768, "main_gpu": 1}, (0, 40)),
        ({"n_gpu_layers": 0}, ()),
        ({"n_gpu_layers": 1}, (1, 0)),
        ({"n_gpu_layers": 40, "split_mode": "none", "main_gpu": 1}, (0, 39)),
        ({"tensor_split": (3, 1)}, (30, 10)),
        ({"tensor_split": (0, 1)}, (0, 40)),
        ({"tensor_split": (1000, 1), "n_gpu_layers": 11}, (9, 1)),
    ],
)
def test_placement_flags_count_as_llama_cpp_does(plan, full, flags, gpu_layers):
    assert plan(full, [24, 24], **flags).layout.gpu_layers == gpu_layers


def test_a_gpu_too_small_to_help_is_left_out(plan, full):
    assert plan(full, [0.25, 16, 16]).layout.gpu_layers[0] == 0
    alone = plan(full, [0.25])
    assert alone.route == "cpu"
    assert "256 MiB free" in alone.warnings[0]


def test_spare_vram_caches_experts_unless_ram_is_short(plan, full):
    larger, tight = (plan(full, [12], ram, ubatch_size=4096) for ram in (64, 12))
    assert larger.choices["n_cpu_moe"] > tight.choices["n_cpu_moe"] >= larger.cpu_moe_without_cache
    assert larger.choices["expert_cache"] > tight.choices["expert_cache"] + 1024
    assert larger.speed.decode_full > tight.speed.decode_full


def test_unified_memory_is_one_pool(plan, full):
    assert plan(full, None, None, gpu=("GB10",)).route == "gpus"
    made = plan(full, None, ram=20, gpu=("GB10",))
    ram, gpu_info = made.memories
    assert gpu_info.peak < ram.peak <= 20 * GIB
    assert (made.layout.codecs, made.paged_out) == (SMALLEST, 0)


@pytest.mark.full
@pytest.mark.parametrize("packer", ["redhat", "nvidia"])
def test_nvfp4_holds_two_long_streams_on_32_gib(plan, tmp_path, packer):
    flags = {"cache_type_k": "fp8", "cache_type_v": "fp8", "gpu_memory_utilization": 0.93}
    made = plan(
        write_sparse_folder(tmp_path / packer, packer),
        [32],
        16,
        ctx_size=98_304,
        parallel=2,
        **flags,
    )
    assert (made.route, made.has_mtp, resident(made)) == ("gpus", True, True)
    assert made.layout.capacity.pages * PAGE_TOKENS >= 2 * 98_304


def test_spare_vram_holds_a_context_for_each_request_that_was_asked_for(plan, full):
    flags = {"ctx_size": 98_304, "cache_type_k": "fp8", "cache_type_v": "fp8"}
    two, many, unasked = (plan(full, [24], parallel=n, **flags) for n in (2, 12, None))
    assert (two.layout.full_contexts, unasked.layout.full_contexts) == (2, 1)
    assert 2 * 98_304 <= two.layout.capacity.pages * PAGE_TOKENS < 2.1 * 98_304
    assert 2 < many.layout.full_contexts < 12 and resident(many)


def test_blocks_bound_for_the_disk_are_counted(plan, full):
    made = plan(full, cache_ram=0, slot_save_path="saved")
    assert made.memories[0].parts["prefix_cache"] == 3 * made.footprint.slot_bytes


@pytest.mark.parametrize("ctx_size", [2048, 8192, 65_536])
def test_the_cpu_has_room_for_one_contexts_snapshots_and_counts_little_more(plan, full, ctx_size):
    made = plan(full, ctx_size=ctx_size)
    slot, needed = made.footprint.slot_bytes, ctx_size // 1024
    in_slots, in_ram = made.layout.capacity.slots - 1, made.cache_ram * 2**20 // slot
    assert in_slots + in_ram >= needed + 3
    unused = made.memories[0].parts["prefix_cache"] - max(0, needed - in_slots) * slot
    assert unused < 0.02 * made.memories[0].peak


@pytest.mark.parametrize("size", ["tiny", "tiny-llama"])
@pytest.mark.parametrize(("ram", "least"), [(22, 8192), (4, 1024)])
def test_the_ram_tier_gets_spare_memory_on_the_cpu(plan, standin, size, ram, least):
    made = plan(standin(size, "q8_0"), ram=ram, ctx_size=8192)
    assert made.cache_ram >= least
    assert made.memories[0].parts["prefix_cache"] + made.cache_growth == made.cache_ram * MIB
    assert made.memories[0].peak + made.cache_growth < ram * GIB


def test_a_chat_is_still_cached_after_another_has_filled_the_context(standin):
    first, second = ([5 + (i * step) % 700 for i in range(2000)] for step in (7, 11))

    def reused(**flags):
        with LLM(standin("tiny-llama", "q8_0"), ctx_size=2048, device="cpu", **flags) as llm:
            return [llm.generate(x, max_tokens=1).cached_tokens for x in (first, second, first)][2]

    assert reused() == 1999
    assert reused(cache_ram=1) < 1000


def test_snapshots_need_recurrent_state(plan, standin):
    assert plan(standin("tiny-llama", "q8_0")).layout.capacity.slots == 4
    assert plan(standin(), cache_ram=0).layout.capacity.slots == 4 + 2


def test_a_faster_gpu_and_a_shorter_context_are_predicted_faster(plan, full):
    slow, fast = (plan(full, None, gpu=(name,)).speed for name in ("RTX 3090", "RTX 5090"))
    assert slow.decode_full < slow.decode_empty < fast.decode_empty
    assert slow.decode_empty < 936e9 / 2.49e9


def test_every_weight_type_has_a_rate():
    assert set(CORE_RATES) == set(QUANT_TYPES)


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ({"threads": 9}, "8 physical cores"),
        ({"ctx_size": 2 * WHOLE}, "Using its whole context, -c 262144"),
        ({"cache_ram": 10**6}, "--cache-ram 1000000 is more than"),
        ({"tensor_split": (1, 1)}, "2 values for 1 GPU"),
        ({"expert_cache": 100}, "--expert-cache does nothing"),
        ({"device": "cpu", "n_gpu_layers": 99}, "do nothing: --n-gpu-layers (-ngl)."),
    ],
)
def test_a_flag_that_cannot_be_followed_warns(plan, standin, flags, warning):
    (said,) = plan(standin(), [24], **flags).warnings
    assert warning in said


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("ctx_size", 0, "-c"),
        ("threads", 10**6, "-t"),
        ("parallel", -1, "-np"),
        ("ubatch_size", 0, "-ub"),
        ("cache_ram", -5, "--cache-ram"),
        ("cache_type_k", "q3", "-ctk.*f16, .*turbo2"),
        ("cache_type_v", "", "-ctv"),
        ("spec_type", "eagle", "--spec-type"),
        ("rope_scale", 0.5, "--rope-scale"),
        ("yarn_beta_fast", float("nan"), "--yarn-beta-fast"),
        ("image_max_tokens", 10**6, "--image-max-tokens"),
        ("allowed_media_domains", "a.test", "takes a list of host names"),
        ("device", "tpu", "--device"),
        ("prefer", "all", "--prefer"),
        ("n_gpu_layers", "all", "-ngl.*whole number"),
        ("main_gpu", 1, "--main-gpu 1 .* 1 GPU"),
        ("tensor_split", (0, 0), "--tensor-split"),
        ("tensor_split", (0, 1), "--tensor-split gives nothing"),
        ("tensor_split", (1, float("nan")), "--tensor-split"),
        ("tensor_split", "3,2", "--tensor-split .* takes a list"),
        ("gpu_memory_utilization", 90, "at most 1"),
        ("gpu", ("RTX 3091",), "Did you mean 'RTX 3090'"),
    ],
)
def test_bad_settings_name_their_flag(plan, standin, field, value, message):
    with pytest.raises(SettingsError, match=message):
        plan(standin(), [24], **{field: value})
