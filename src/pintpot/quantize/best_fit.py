"""The largest quant mix that fits a machine, found by bisecting recipes with the planner."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from pintpot.core.tensor import LazyBuffer, Tensor
from pintpot.errors import SettingsError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import stored_bytes
from pintpot.loader import load_model
from pintpot.loader.local import has_mtp
from pintpot.models.weights import trunk_depth
from pintpot.options import Options
from pintpot.plan.planner import plan_model, this_machine
from pintpot.plan.resolve import Plan
from pintpot.quantize.mix import apply_recipe
from pintpot.quantize.recipe import Recipe, Rule

_EXPERTS = ("ffn_*_exps", "ffn_gate", "ffn_up", "ffn_down")
_EXPERT_TYPES = ("Q3_K", "IQ4_XS", "Q5_K", "Q6_K", "Q8_0")
# Every token passes through the other matrices, and they are few, so they gain bits first.
_OTHER_TYPES = {"Q3_K": ("Q4_K", "Q5_K"), "IQ4_XS": ("Q5_K", "Q6_K"), "Q5_K": ("Q6_K", "Q8_0")}
# Otherwise the planner would compress the KV cache further to make room for more weights.
_KV_CODEC = "q8_0"


class BestFit(NamedTuple):
    recipe: Recipe
    plan: Plan
    why: str


def candidate_recipes(depth: int) -> Iterator[Recipe]:
    """From the smallest up. Experts gain bits from both ends of the model inwards, as in APEX."""
    for middle, ends in pairwise(_EXPERT_TYPES):
        others = _OTHER_TYPES.get(middle, ("Q8_0",))
        yield from (_recipe(other, middle, ends, 0, depth) for other in others)
        for count in range(1, (depth + 1) // 2):
            yield _recipe(others[-1], middle, ends, count, depth)
    yield Recipe("Q8_0", "Q8_0")


def _recipe(other: str, middle: str, ends: str, count: int, depth: int) -> Recipe:
    rules = (
        Rule(_EXPERTS, middle, ((count / depth, 1 - count / depth),)),
        Rule(_EXPERTS, ends),
        Rule(("output", "ffn_*_shexp"), "Q8_0" if other == "Q8_0" else "Q6_K"),
    )
    return Recipe(f"{middle} to {ends}" if count else middle, other, rules)


def best_fit(options: Options, checkpoint: Checkpoint) -> BestFit:
    """Raises SettingsError, with the planner's reason, if even the smallest mix does not fit."""
    machine = this_machine(options, imagined=True)
    options = options.with_values(
        ctx_size=options.fit.ctx_size or load_model(checkpoint).context_length,
        cache_type_k=options.fit.cache_type_k or _KV_CODEC,
        cache_type_v=options.fit.cache_type_v or _KV_CODEC,
    )
    recipes = list(candidate_recipes(trunk_depth(checkpoint)))

    @cache
    def plan(recipe: Recipe) -> Plan | SettingsError:
        result = _header_only(recipe, checkpoint)
        try:
            return plan_model(options, result, load_model(result), machine)
        except SettingsError as refusal:
            return refusal

    def largest(among: list[Recipe], good: Callable[[Plan], bool], why: str) -> BestFit | None:
        def too_large(recipe: Recipe) -> bool:
            found = plan(recipe)
            return not isinstance(found, Plan) or bool(found.fit.paged_out) or not good(found)

        count = bisect_left(among, True, key=too_large)
        found = plan(among[count - 1]) if count else None
        return BestFit(among[count - 1], found, why) if isinstance(found, Plan) else None

    if not machine.gpus:
        choice = largest(recipes, lambda _: True, "the largest mix that fits in RAM")
    else:
        why, choice = "the largest mix that fits on the GPU", None
        if has_mtp(checkpoint):  # drafting is worth more than the bits that would displace it
            choice = largest(
                recipes, lambda p: p.fit.route == "gpus" and p.fit.has_mtp, f"{why} with MTP"
            )
        choice = choice or largest(recipes, lambda p: p.fit.route == "gpus", why)
        # Each token then reads weights from RAM, so more bits would cost speed.
        modest = recipes[: max(i for i, each in enumerate(recipes) if each.name == "IQ4_XS") + 1]
        why = "no mix fits on the GPU whole, so about four bits a weight at most"
        choice = choice or largest(modest, lambda _: True, why)
    if choice is None:
        outcome = plan(recipes[0])
        problem = outcome if isinstance(outcome, SettingsError) else "Its weights exceed RAM."
        raise SettingsError(
            f"Even the smallest mix does not fit. {problem} To go on anyway, name a --recipe."
        )
    return choice


def _header_only(recipe: Recipe, checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint that the recipe would produce, with zeros for its matrices."""
    tensors = {}
    for name, kind, shape in apply_recipe(recipe, checkpoint).entries:
        if len(shape) == 1:  # the model checks these values
            tensors[name] = checkpoint.tensors[name]
        else:
            data = LazyBuffer((*shape[:-1], stored_bytes(kind, shape[-1:])), lambda _: None).data
            tensors[name] = Tensor(name, kind, shape, data)
    return replace(checkpoint, tensors=tensors, mappable=True)
