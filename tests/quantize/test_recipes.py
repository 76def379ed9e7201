"""Recipes and the choice of one, on the full-size model's header."""

import pytest

from pintpot.errors import SettingsError
from pintpot.loader import open_checkpoint
from pintpot.models.weights import trunk_depth
from pintpot.options import Options
from pintpot.plan.planner import plan_for
from pintpot.quantize.best_fit import best_fit, candidate_recipes
from pintpot.quantize.convert import make_writer
from pintpot.quantize.mix import apply_recipe
from pintpot.quantize.recipe import find_recipe

GIB = 2**30


@pytest.fixture(scope="module")
def full(standin):
    return open_checkpoint(standin("full", "ud_iq4_xs", sparse=True))


def types(recipe, checkpoint):
    return {name: kind for name, kind, _ in apply_recipe(find_recipe(recipe), checkpoint).entries}


@pytest.mark.parametrize(
    ("recipe", "published"),
    [
        ("q8_0", 34.4 * GIB),
        ("APEX Quality", 22.8e9),
        ("apex_compact", 16.5e9),
        ("Config-I", 21.6 * GIB),
    ],
)
def test_the_published_sizes(full, recipe, published):
    assert apply_recipe(find_recipe(recipe), full).bytes == pytest.approx(published, rel=0.005)


def test_fractions_give_the_published_layers(full):
    def experts(recipe):
        found = types(recipe, full)
        return [found[f"blk.{layer}.ffn_up_exps.weight"] for layer in range(40)]

    half = ["Q6_K"] * 5 + ["Q5_K"] * 5 + ["IQ4_XS"] * 10
    assert experts("APEX-Quality") == half + half[::-1]
    assert experts("APEX-Compact") == ["Q4_K"] * 5 + ["Q3_K"] * 30 + ["Q4_K"] * 5
    assert experts("Config-I") == ["Q8_0"] * 2 + ["TQ4_1S"] * 36 + ["Q8_0"] * 2


def test_routers_and_vectors_stay_exact(full):
    found = types("Q3_K", full)
    for name in ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "ssm_norm"):
        assert found[f"blk.0.{name}.weight"] == "F32"


def test_a_recipe_as_people_save_it(full, tmp_path):
    text = "version = 1\ndefault = \u201cq5_k\u201d\n[[rule]]\ntensors = 'ssm_out.weight'\n"
    text += "layers = [0, 0.05]\ntype = 'F16'\n"
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "mine.toml").write_text(text, encoding, newline="\r\n")
        found = types(str(tmp_path / "mine.toml"), full)
        assert [found[f"blk.{i}.ssm_out.weight"] for i in range(3)] == ["F16", "F16", "Q5_K"]
    (tmp_path / "mine.toml").write_text(text, "cp1252")
    with pytest.raises(SettingsError, match="is not UTF-8"):
        types(str(tmp_path / "mine.toml"), full)


START = 'version = 1\ndefault = "Q4_K"\n'
RULE = START + '[[rule]]\ntensors = ["output"]\ntype = "Q6_K"\n'


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "version = 1"),
        ("#" * 2**20 + "\n", "limit of 1 MiB"),
        ("version = 2", "version = 1"),
        ("version = 1\ndefault = 'IQ2_S'", "default must be one of"),
        (START + "[[rules]]", "'rules' is not one of"),
        (START + "[rule]", r"start with \[\[rule"),
        (START + "[[rule]]\ntype = 'Q6_K'", "rule 1, tensors must"),
        (RULE + "layers = [[0, 5]]", "fractions from 0 to 1"),
        (RULE + "layers = [nan, 1]", "fractions from 0 to 1"),
        (RULE + "every = 0", "every must"),
        ("version = ", "not a usable recipe"),
        ("a = " + "[" * 5000, "not a usable recipe"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_recipes(tmp_path, text, problem):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(SettingsError, match=problem):
        find_recipe(str(tmp_path / "bad.toml"))


def test_each_candidate_recipe_is_larger_than_the_last(standin):
    tiny = open_checkpoint(standin())
    sizes = [apply_recipe(recipe, tiny).bytes for recipe in candidate_recipes(8)]
    assert sizes == sorted(set(sizes))


def sparse_file(path, checkpoint, recipe):
    writer = make_writer(checkpoint, apply_recipe(recipe, checkpoint))
    with path.open("wb") as file:
        with pytest.raises(ValueError, match="shorter"):  # the header, and no tensors
            writer.write(file, [])
        file.truncate(writer.file_bytes)
    return str(path)


@pytest.mark.parametrize(
    ("size", "gib"), [("slice", 3.7), pytest.param("full", 24, marks=pytest.mark.full)]
)
def test_the_choice_fits_the_gpu_and_the_next_step_does_not(standin, tmp_path, size, gib):
    model = open_checkpoint(standin(size, "ud_iq4_xs", sparse=True))
    settings = Options.of("", ctx_size=262_144, vram=(int(gib * GIB),), ram=64 * GIB)
    recipes = list(candidate_recipes(trunk_depth(model)))
    step = recipes.index(best_fit(settings, model).recipe)
    settings = settings.with_values(cache_type_k="q8_0", cache_type_v="q8_0")
    chosen, larger = (
        plan_for(settings.with_values(model=sparse_file(tmp_path / f"{i}.gguf", model, recipes[i])))
        for i in (step, step + 1)
    )
    assert (chosen.fit.route, chosen.fit.ctx_size) == ("gpus", 262_144)
    assert larger.fit.route != "gpus"


def test_the_choice_leaves_room_to_draft(standin):
    model = open_checkpoint(standin("slice", "ud_iq4_xs", sparse=True, mtp=True))
    plan = best_fit(Options.of("", vram=(4 * GIB,), ram=64 * GIB), model).plan
    assert plan.fit.has_mtp and plan.fit.route == "gpus"


def test_a_small_gpu_gets_four_bits_with_experts_in_ram(standin):
    model = open_checkpoint(standin("slice", "ud_iq4_xs", sparse=True))
    choice = best_fit(Options.of("", vram=(2 * GIB,), ram=64 * GIB), model)
    assert (choice.recipe.name, choice.plan.fit.route) == ("IQ4_XS", "experts")


def test_a_machine_that_nothing_fits(standin):
    model = open_checkpoint(standin("slice", "ud_iq4_xs", sparse=True))
    with pytest.raises(SettingsError, match="Even the smallest mix"):
        best_fit(Options.of("", device="cpu", ram=GIB), model)
