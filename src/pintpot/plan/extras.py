"""Whether a plan takes the vision encoder and the MTP layer, when no flag asks for them.

Each is loaded only if that costs no context, and pushes no weights out of memory.
"""

from collections.abc import Callable
from dataclasses import replace

from pintpot.errors import ModelError, SettingsError
from pintpot.options.declared import FitOptions, Options
from pintpot.plan.fit import Fit
from pintpot.plan.search import kv_pairs
from pintpot.plan.search.costs import ModelProfile

Planner = Callable[[ModelProfile], Fit]

_NO_ROOM = (
    "Images are not read: the vision encoder would take memory that the context or the weights "
    "need. A lower -c leaves room for it."
)


def choose(options: Options, profile: ModelProfile, plan: Planner) -> Fit:
    if profile.with_mtp and options.speculation.spec_type == "mtp":
        profile = _with_mtp(profile)
    is_optional = profile.encoder and not options.vision.mmproj
    best = _with_encoder_or_not(options.fit, profile, plan) if is_optional else plan(profile)
    if profile.with_mtp:
        kept = profile if best.has_vision else profile._replace(encoder=None)
        drafting = _attempt(plan, _with_mtp(kept))
        if drafting and _loses_nothing(drafting, best, options.fit):
            best = drafting
    if profile.encoder and not best.has_vision:
        choices = {**best.choices, "no_mmproj": True}
        return replace(best, choices=choices, warnings=(*best.warnings, _NO_ROOM))
    return best


def _with_encoder_or_not(given: FitOptions, profile: ModelProfile, plan: Planner) -> Fit:
    with_it, whole = _attempt(plan, profile), profile.inventory.context_length
    if with_it and not with_it.paged_out and (given.ctx_size or with_it.ctx_size == whole):
        return with_it
    without = plan(profile._replace(encoder=None))
    return with_it if with_it and _keeps_the_context(with_it, without) else without


def _with_mtp(plain: ModelProfile) -> ModelProfile:
    assert plain.with_mtp is not None
    return plain.with_mtp._replace(encoder=plain.encoder, outputs=plain.outputs)


def _attempt(plan: Planner, profile: ModelProfile) -> Fit | None:
    try:
        return plan(profile)
    except (SettingsError, ModelError):  # the plan without it says what is wrong, if anything is
        return None


def _keeps_the_context(ours: Fit, other: Fit) -> bool:
    """Where weights are read from disk either way, an encoder that is not in use displaces none."""
    return ours.ctx_size >= other.ctx_size and bool(ours.paged_out) <= bool(other.paged_out)


def _loses_nothing(ours: Fit, other: Fit, given: FitOptions) -> bool:
    """Drafts gain more than f16 does over a nearly exact cache, or than a larger pool does."""

    def essentials(plan: Fit) -> tuple[object, ...]:
        layout = plan.layout
        asked_cache = given.cache_ram and plan.cache_ram
        asked_contexts = given.parallel and layout.full_contexts
        room = layout.ctx_size, asked_contexts, layout.parallel > 1, asked_cache
        placement = plan.route, sum(layout.gpu_layers), layout.encoder_on_gpu, plan.repacked
        allowed = 0 if given.prefer == "quality" else kv_pairs.NEARLY_EXACT
        return room, max(kv_pairs.divergence(layout.codecs), allowed), placement

    return essentials(ours) == essentials(other) and not ours.paged_out
