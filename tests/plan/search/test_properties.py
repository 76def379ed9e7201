"""What holds of every plan, on machines scaled to models of a few layers."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pintpot import backends
from pintpot.errors import SettingsError
from pintpot.loader import load_model, open_checkpoint
from pintpot.plan.search.kv_pairs import EXACT, NEARLY_EXACT, divergence

GIB = 2**30
ROUTES = ("cpu", "layers", "experts", "gpus")


def sometimes(values):
    return st.sampled_from([None] * 2 * len(values) + values)


GPUS = st.lists(st.integers(8, 64).map(lambda n: n / 16), max_size=3)
RAM = st.integers(8, 80).map(lambda n: n / 16)
MORE = st.integers(0, 16).map(lambda n: n / 16)
FLAGS = st.fixed_dictionaries(
    {
        "ctx_size": sometimes([2, 4096, 200_000]),
        "parallel": sometimes([1, 6]),
        "ubatch_size": sometimes([1, 512]),
        "cache_type_k": sometimes(["f16", "q8_0"]),
        "cache_ram": sometimes([0, 300]),
        "n_gpu_layers": sometimes([0, 1, 3, 99]),
        "n_cpu_moe": sometimes([0, 2, 99]),
        "expert_cache": sometimes([0, 200]),
        "tensor_split": sometimes([(1, 1, 1), (3, 0, 1)]),
        "split_mode": st.sampled_from(["layer", "layer", "none"]),
        "mmap": st.booleans(),
        "prefer": st.sampled_from(["context", "quality", "speed"]),
    }
)


@pytest.fixture(scope="module")
def paths(standin):
    return [standin("slice", sparse=True), standin("slice", sparse=True, mtp=True), standin()]


def attempt(plan, path, gpus, ram, flags):
    try:
        return plan(path, gpus or [0], ram, **flags)
    except SettingsError as error:
        assert " short. " in str(error)
        return None


@pytest.mark.full
@given(st.integers(0, 2), GPUS, RAM, FLAGS)
def test_a_plan_keeps_its_budget_and_the_flags(plan, paths, which, gpus, ram, flags):
    made = attempt(plan, paths[which], gpus, ram, flags)
    assume(made)
    for memory, size in zip(made.memories, [ram, *gpus], strict=False):
        assert min(memory.parts.values()) >= 0
        assert memory.peak <= size * GIB
    assert flags["mmap"] or not made.paged_out
    cut = any("--cache-ram" in warning for warning in made.warnings)
    assert flags["cache_ram"] in (None, made.cache_ram) or (
        cut and made.cache_ram < flags["cache_ram"]
    )
    kept = ["ctx_size", "parallel", "ubatch_size", "cache_type_k"]
    kept += ["n_gpu_layers", "n_cpu_moe", "expert_cache"] if gpus and made.placement else []
    assert all(flags[key] in (None, made.choices.get(key, flags[key])) for key in kept)


@settings(max_examples=8)
@given(GPUS, RAM, FLAGS)
def test_a_plan_counts_what_the_allocator_does(plan, paths, gpus, ram, flags):
    made = attempt(plan, paths[0], gpus, ram, flags | {"repack": False})
    assume(made and not made.paged_out)
    model = load_model(open_checkpoint(paths[0]))
    usages = backends.usage(model, made.layout.capacity, "cpu", 8, made.placement)
    ours = ("weights", "kv", "state", "scratch", "expert_cache")
    counted = [sum(m.parts.get(part, 0) for part in ours) for m in made.memories if m.peak]
    assert counted == [usage.total for usage in usages]


def merit(made, prefer):
    """Larger is better."""
    if made is None:
        return (-1,)
    exact = -divergence(made.layout.codecs)
    enough = min(exact, -NEARLY_EXACT)  # speed decides between f16 and 8 bits
    route = ROUTES.index(made.route)
    order = {
        "context": (made.ctx_size, route > 0, enough, route >= 2),
        "quality": (exact, made.ctx_size, route >= 2),
        "speed": (route == 3, route > 0, made.ctx_size),
    }
    if prefer == "context" and len(made.memories) == 1:
        return made.ctx_size, not made.paged_out, 0 if made.paged_out else enough
    return (0,) if made.paged_out else (1, *order[prefer])


@pytest.mark.full
@given(GPUS, RAM, FLAGS, MORE, MORE)
def test_more_memory_never_gives_a_worse_plan(plan, paths, gpus, ram, flags, vram_more, ram_more):
    before = attempt(plan, paths[0], gpus, ram, flags)
    after = attempt(plan, paths[0], [size + vram_more for size in gpus], ram + ram_more, flags)
    assert merit(after, flags["prefer"]) >= merit(before, flags["prefer"])


def test_a_full_size_plan_only_improves_with_the_gpu(plan, full):
    plans = [plan(full, [vram], ram=32) for vram in (3, 4, 6, 8, 10, 12, 16, 20, 22, 24, 32)]
    assert all(made.ctx_size == 262_144 for made in plans)
    for measure in (
        lambda made: merit(made, "context"),
        lambda made: sum(made.layout.gpu_layers),
        lambda made: made.layout.codecs == EXACT,
    ):
        assert list(map(measure, plans)) == sorted(map(measure, plans))


@settings(max_examples=25)
@given(GPUS, RAM, FLAGS)
def test_a_plans_settings_give_the_same_settings(plan, paths, gpus, ram, flags):
    made = attempt(plan, paths[0], gpus, ram, flags)
    assume(made)
    chosen = flags | made.choices
    again = plan(paths[0], gpus or [0], ram, **chosen | {"threads": None})
    assert again.choices == made.choices
    assert (again.layout.gpu_layers, again.route) == (made.layout.gpu_layers, made.route)
