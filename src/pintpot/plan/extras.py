"""Whether a plan takes the vision encoder and the MTP layer, when nobody asked for them by name.

Each is taken only if the plan loses nothing that matters more.
"""

from collections.abc import Callable
from dataclasses import replace

from pintpot.errors import ModelError, SettingsError
from pintpot.plan.result import Plan
from pintpot.plan.search import kv_pairs
from pintpot.plan.search.costs import ModelProfile
from pintpot.settings import Settings

Planner = Callable[[ModelProfile], Plan]

_NO_ROOM = (
    "Images are not read: the vision encoder would take memory that the context or the weights "
    "need. A lower -c leaves room for it."
)


def choose(settings: Settings, subject: ModelProfile, plan: Planner) -> Plan:
    if subject.with_mtp and settings.spec_type == "mtp":
        subject = _drafting(subject)
    is_optional = subject.encoder and not settings.mmproj
    best = _with_encoder_or_not(settings, subject, plan) if is_optional else plan(subject)
    if subject.with_mtp:
        kept = subject if best.has_vision else subject._replace(encoder=None)
        drafting = _attempt(plan, _drafting(kept))
        if drafting and _loses_nothing(drafting, best, settings):
            best = drafting
    if subject.encoder and not best.has_vision:
        blind = replace(best.settings, no_mmproj=True)
        return replace(best, settings=blind, warnings=(*best.warnings, _NO_ROOM))
    return best


def _with_encoder_or_not(settings: Settings, subject: ModelProfile, plan: Planner) -> Plan:
    sighted, whole = _attempt(plan, subject), subject.inventory.context_length
    if sighted and not sighted.paged_out and (settings.ctx_size or sighted.ctx_size == whole):
        return sighted
    blind = plan(subject._replace(encoder=None))
    return sighted if sighted and _keeps_the_context(sighted, blind) else blind


def _drafting(plain: ModelProfile) -> ModelProfile:
    assert plain.with_mtp is not None
    return plain.with_mtp._replace(encoder=plain.encoder, outputs=plain.outputs)


def _attempt(plan: Planner, subject: ModelProfile) -> Plan | None:
    try:
        return plan(subject)
    except (SettingsError, ModelError):  # the plan without it says what is wrong, if anything is
        return None


def _keeps_the_context(ours: Plan, other: Plan) -> bool:
    """Where weights are read from disk either way, an encoder that is not in use displaces none."""
    return ours.ctx_size >= other.ctx_size and bool(ours.paged_out) <= bool(other.paged_out)


def _loses_nothing(ours: Plan, other: Plan, given: Settings) -> bool:
    """Drafts gain more than f16 does over a nearly exact cache, or than a pool that is unasked."""

    def essentials(plan: Plan) -> tuple[object, ...]:
        layout = plan.layout
        asked_cache = given.cache_ram and plan.cache_ram
        asked_contexts = given.parallel and layout.full_contexts
        room = layout.ctx_size, asked_contexts, layout.parallel > 1, asked_cache
        placement = plan.route, sum(layout.runs), layout.encoder_on_gpu, plan.repacked
        allowed = 0 if given.prefer == "quality" else kv_pairs.NEARLY_EXACT
        return room, max(kv_pairs.divergence(layout.codecs), allowed), placement

    return essentials(ours) == essentials(other) and not ours.paged_out
