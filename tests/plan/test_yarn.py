"""A context past the model's own length."""

from contextlib import closing

import numpy as np
import pytest

from pintpot.errors import SettingsError
from pintpot.loader import open_checkpoint
from pintpot.options import Options
from pintpot.plan.planner import plan_for
from pintpot.plan.yarn import rope_hyperparameters
from pintpot.runtime import load_backend
from pintpot.runtime.cache_migration import fingerprint

OWN = 262_144
BIG = {"vram": (0,), "ram": 2**37, "threads": 1}


@pytest.mark.parametrize(
    ("flags", "context", "scaling", "said"),
    [
        ({"ctx_size": OWN}, OWN, (None, None), []),
        ({"ctx_size": OWN + 1}, OWN + 1, ("yarn", 1.25), ["YaRN is on"]),
        ({"ctx_size": 2 * OWN}, 2 * OWN, ("yarn", 2), ["factor of 2."]),
        ({"ctx_size": 2 * OWN, "parallel": 2}, 2 * OWN, ("yarn", 2), ["not divided by -np"]),
        ({"ctx_size": 2 * OWN, "slot_save_path": "x"}, 2 * OWN, ("yarn", 2), ["-scaling none"]),
        ({"ctx_size": 1_010_000}, 1_010_000, ("yarn", 4), ["factor of 4."]),
        ({"ctx_size": 4 * OWN}, 1_010_000, ("yarn", 4), ["YaRN is on", "-c 1010000"]),
        ({"ctx_size": 2 * OWN, "rope_scaling": "yarn"}, 2 * OWN, ("yarn", 2), ["YaRN is on"]),
        ({"ctx_size": 2 * OWN, "rope_scaling": "none"}, OWN, ("none", None), ["-c 262144"]),
        ({"rope_scaling": "yarn", "rope_scale": 4}, 1_010_000, ("yarn", 4), []),
        ({"ctx_size": 4 * OWN, "rope_scaling": "yarn", "rope_scale": 4}, 4 * OWN, ("yarn", 4), []),
        ({"ctx_size": 3 * OWN, "rope_scale": 2}, 2 * OWN, (None, 2), ["-c 524288"]),
        ({"yarn_beta_fast": 16}, OWN, (None, None), ["YaRN is off"]),
    ],
)
def test_yarn_is_switched_on_when_the_context_needs_it(standin, flags, context, scaling, said):
    made = plan_for(Options.of(str(standin()), **BIG, **flags))
    assert (made.fit.ctx_size, (made.flags["rope_scaling"], made.flags["rope_scale"])) == (
        context,
        scaling,
    )
    assert len(made.warnings) == len(said)
    assert all(words in warning for words, warning in zip(said, made.warnings, strict=True))
    assert plan_for(Options.of(**made.flags)).flags == made.flags


def test_the_flags_reach_the_model_and_name_its_cache_on_disk(standin):
    def load(**flags):
        path = standin("tiny-llama", "q8_0")  # of 8,192 tokens
        loaded = load_backend(
            Options.of(str(path), device="cpu", threads=1, **{"ctx_size": 64} | flags)
        )
        with closing(loaded.backend):
            return loaded.model.mixers[0].rope, fingerprint(loaded.checkpoint)

    yarn = {"rope_scaling": "yarn", "rope_scale": 2, "yarn_orig_ctx": 8192}
    plain, automatic, asked = load(), load(ctx_size=16384, mmap=False), load(**yarn)
    assert automatic[1] == asked[1]
    ratios = automatic[0].frequencies / plain[0].frequencies
    assert (ratios[0], ratios[-1]) == (1, 0.5)
    np.testing.assert_array_equal(load(rope_scale=2)[0].frequencies, plain[0].frequencies / 2)

    changes = {"yarn_orig_ctx": 2048, "yarn_ext_factor": 0.5, "yarn_attn_factor": 2}
    changes |= {"yarn_beta_fast": 8, "yarn_beta_slow": 4, "rope_freq_base": 500, "rope_scale": 3}
    loads = [plain, asked, *(load(**yarn | {name: value}) for name, value in changes.items())]
    assert len({name for _, name in loads}) == len(loads)
    assert len({(layer.frequencies.tobytes(), layer.magnitude) for layer, _ in loads}) == len(loads)


@pytest.mark.parametrize(
    "flags",
    [
        {"rope_scaling": "none"},
        {"rope_scaling": "none", "rope_scale": 4, "yarn_orig_ctx": 4096},
        {"rope_scaling": "yarn", "yarn_attn_factor": 2},
        {"rope_scale": 1},
        {"rope_freq_base": 10_000_000},
    ],
)
def test_flags_that_have_no_effect_keep_the_cache_on_disk(standin, flags):
    checkpoint = open_checkpoint(standin())
    assert rope_hyperparameters(Options.of(**flags).rope, checkpoint) == {}


def test_a_length_that_does_not_fit_yields_to_the_models_own_unless_yarn_is_asked_for(standin):
    flags = {"cache_type_k": "f16", "cache_type_v": "f16", "mmap": False, "cache_ram": 0} | BIG
    peak = plan_for(Options.of(str(standin()), **flags)).fit.memories[0].peak
    flags |= {"ram": peak, "ctx_size": 4 * OWN}
    made = plan_for(Options.of(str(standin()), **flags))
    assert (made.fit.ctx_size, made.flags["rope_scaling"]) == (OWN, None)
    assert "no YaRN. Not enough memory for -c 1010000" in made.warnings[0]
    for insisted in ({"rope_scaling": "yarn"}, {"ram": peak // 2}):
        with pytest.raises(SettingsError, match="Not enough memory for -c 1010000"):
            plan_for(Options.of(str(standin()), **flags | insisted))
