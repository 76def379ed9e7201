"""Of the layouts that fit, picks the most accurate that is nearly as fast as the fastest."""

from collections.abc import Sequence
from typing import NamedTuple

from pintpot.core.units import MIB
from pintpot.plan.hardware.machine import Machine
from pintpot.plan.search.fitting import Fitter
from pintpot.plan.search.kv_pairs import EXACT
from pintpot.plan.search.layout import Layout
from pintpot.plan.search.repacking import Repacking, choose_repacking
from pintpot.plan.search.spare_memory import (
    reserved_for_prefix_cache,
    use_spare_memory,
    wanted_contexts,
)
from pintpot.plan.search.speed import Predictor

TOLERANCE = 0.05
TURN_PROMPT_TOKENS, TURN_ANSWER_TOKENS = 4096, 512  # an agent reads a file, and answers

# Experts in RAM are page-locked, so this share of RAM is left unless that costs real speed.
RAM_HEADROOM, LEAST_RAM_HEADROOM = 0.1, 512 * MIB

# Choices rest on these, and not on a measurement, so that every run gives the same plan.
TYPICAL_BANDWIDTH, TYPICAL_CORE_BANDWIDTH = 50e9, 15e9


class TimedLayout(NamedTuple):
    minimal: Layout  # as it was found to fit
    layout: Layout  # with the spare memory put to use
    repacking: Repacking
    prefill: float  # the seconds of a turn's prompt
    decode: float  # and of its answer

    @property
    def turn(self) -> float:
        return self.prefill + self.decode


def choose(
    fitter: Fitter, layouts: Sequence[Layout], machine: Machine, threads: int
) -> TimedLayout:
    """`layouts` fit, have one context, and come in the order that is preferred, speed aside."""
    bandwidth = min(TYPICAL_BANDWIDTH, TYPICAL_CORE_BANDWIDTH * min(threads, machine.cores))
    predictors = {
        repacked: Predictor(fitter.costs, machine, threads, bandwidth, repacked=repacked)
        for repacked in (False, True)
    }

    def timed(minimal: Layout, headroom: float) -> TimedLayout:
        repacking = _repacking(fitter, minimal, threads)
        predictor = predictors[bool(repacking.growth)]
        layout = use_spare_memory(fitter.less_ram(repacking.growth), minimal, predictor, headroom)
        # A cache is judged by the memory that it takes from the weights, and not by its depth.
        prefill = predictor.prefill_seconds(layout._replace(codecs=EXACT), 0, TURN_PROMPT_TOKENS)
        decode = predictor.decode_seconds(layout, 0) * TURN_ANSWER_TOKENS
        return TimedLayout(minimal, layout, repacking, prefill, decode)

    headrooms = [RAM_HEADROOM * machine.ram]
    if headrooms[0] > LEAST_RAM_HEADROOM and any(layout.cpu_moe for layout in layouts):
        headrooms.append(LEAST_RAM_HEADROOM)
    choices = [timed(layout, headroom) for headroom in headrooms for layout in layouts]
    if fitter.given.repack:
        choices = [each for each in choices if each.repacking.growth] or choices
    least = min(each.turn for each in choices)
    fast = [each for each in choices if _is_near(each.turn, least)]
    # A wider cache must keep up in both kinds of work: it may not buy decode with smaller steps.
    narrow = next(each for each in fast if each.layout.codecs == fast[-1].layout.codecs)
    fast = [
        each
        for each in fast
        if _is_near(each.decode, narrow.decode) and _is_near(each.prefill, narrow.prefill)
    ]
    alike = [each for each in fast if _kind(each) == _kind(fast[0])]
    wanted = wanted_contexts(fitter, fast[0].layout, gpus=1)
    return max(alike, key=lambda each: min(each.layout.full_contexts, wanted))


def _is_near(seconds: float, least: float) -> bool:
    return seconds <= least * (1 + TOLERANCE)


def _kind(choice: TimedLayout) -> tuple[object, ...]:
    """All but which GPUs it uses."""
    layout = choice.layout
    batch = layout.ubatch_size, layout.parallel
    return layout.codecs, batch, layout.encoder_on_gpu, bool(layout.cpu_moe)


def _repacking(fitter: Fitter, layout: Layout, threads: int) -> Repacking:
    given, costs = fitter.given, fitter.costs
    on_cpu = not layout.gpu_layers and given.device != "reference"
    tensors = costs.inventory.in_ram(costs.depth, 0) if on_cpu else []
    spare = (
        0 if fitter.paging else fitter.spare(layout)[0] - reserved_for_prefix_cache(fitter, layout)
    )
    return choose_repacking(given.repack, tensors, threads, spare)
