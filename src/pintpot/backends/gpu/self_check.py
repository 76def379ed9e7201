"""Checks a card's kernels against the CPU, so that a miscompiled one gives a message."""

import hashlib
import logging
from collections.abc import Iterator, Sequence, Set
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np

from pintpot.backends.cpu import CpuBackend
from pintpot.backends.gpu.batch import Shape
from pintpot.backends.gpu.blueprint import Blueprint, draw
from pintpot.backends.gpu.commands import Kernel
from pintpot.backends.gpu.compiler import kernel_folder
from pintpot.backends.gpu.devices import driver, open_device
from pintpot.backends.gpu.specimens import Excerpt, specimens
from pintpot.backends.gpu.survey import LayerSurvey, survey
from pintpot.backends.gpu.tiling import Tiling
from pintpot.errors import SettingsError
from pintpot.formats.checkpoint import Tensor, filled
from pintpot.ops import Model
from pintpot.placement import Card, Placement, Share
from pintpot.step import Capacity, Span, pages_for

log = logging.getLogger(__name__)

TOLERANCE = 0.06
"""Both sides round activations to eight bits, each in its own way. A wrong kernel errs by 0.5."""

LEAST_ROWS = 5
"""A near tie may send a token to another expert on each side, so one row proves nothing."""


@dataclass(frozen=True)
class Check:
    name: str
    error: float  # of a typical row in the worst size of step, relative to its length

    @property
    def passed(self) -> bool:
        return self.error < TOLERANCE


def check_card(
    card: Card, device: str = "cuda", model: Model | None = None, capacity: Capacity | None = None
) -> list[Check]:
    """Every kind of kernel and every quant type on tiny random weights, or else a model's own."""
    if model and capacity:
        whole = Placement((Share(card, len(model.mixers)),))
        (blueprint,) = draw(model, capacity, whole, [Tiling.of(card)])
        return _run(list(_layer_trials(card, blueprint)), card, device, threads=2)
    placement = Placement((Share(card, 1),))
    trials = [_Trial(name, tiny, placement, (80, 1), kv, kv) for name, tiny, kv in specimens()]
    return _run(trials, card, device, threads=1)


def check_first_start(card: Card, blueprint: Blueprint, threads: int) -> None:
    """The very kernels that will serve, on one layer of each kind. Passing is remembered."""
    kernels = blueprint.kernels()
    facts = driver.card_uuid(card.index), driver.version(driver.load()), sorted(map(repr, kernels))
    stamp = kernel_folder() / f"checked-{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}"
    if stamp.exists():
        return
    checks = _run(list(_layer_trials(card, blueprint)), card, "cuda", threads, kernels)
    for check in checks:
        log.info(
            "%s on %s is %.1f%% off the CPU's result", check.name, card.name, 100 * check.error
        )
        if not check.passed:
            raise SettingsError(
                f"{card.name} computes {check.name} wrongly: it is {check.error:.0%} off the CPU's "
                "result. Update the NVIDIA driver, or use --device cpu. `pintpot doctor` checks "
                "each kernel."
            )
    with suppress(OSError):
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.touch()


@dataclass(frozen=True)
class _Trial:
    name: str
    model: Model
    placement: Placement
    counts: tuple[int, ...]  # tokens in each size of step
    key_codec: str
    value_codec: str

    @property
    def capacity(self) -> Capacity:
        pages, most = pages_for(sum(self.counts) + LEAST_ROWS * len(self.counts)), max(self.counts)
        return Capacity(pages, 1, most, 1, min(most, 8), self.key_codec, self.value_codec)

    def spans(self) -> Iterator[Span]:
        random, start, capacity = np.random.default_rng(0), 0, self.capacity
        pages = np.arange(capacity.pages, dtype=np.int32)[::-1].copy()
        for count in self.counts:
            for _ in range(-(-LEAST_ROWS // count)):
                tokens = random.integers(
                    min(self.model.vocab_size, 256), size=count, dtype=np.int32
                )
                yield Span(tokens, start, pages, 0, min(count, capacity.step_outputs))
                start += count

    def kernels(self, card: Card) -> set[Kernel]:
        (blueprint,) = draw(self.model, self.capacity, self.placement, [Tiling.of(card)])
        return blueprint.kernels({Shape.of([span], self.capacity) for span in self.spans()})

    def error(self, device: str, threads: int) -> float:
        from pintpot.backends.gpu.backend import GpuBackend

        errors: dict[int, list[float]] = {count: [] for count in self.counts}
        model, capacity = self.model, self.capacity
        with (
            filled(_matrices(model)),
            closing(
                GpuBackend(
                    model, capacity, self.placement, threads, device, pin=False, checked=False
                )
            ) as card,
            closing(CpuBackend(model, capacity, threads)) as cpu,
        ):
            for span in self.spans():
                found, expected = card.step([span]), cpu.step([span])
                rows = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
                errors[len(span.tokens)] += np.nan_to_num(rows, nan=np.inf).tolist()
        return max(float(np.median(rows)) for rows in errors.values())


def _matrices(model: Model) -> list[Tensor]:
    """The CPU's side needs even those that are otherwise only on the card."""
    notes = LayerSurvey()
    model.forward(notes)
    return notes.tensors


def _layer_trials(card: Card, blueprint: Blueprint) -> Iterator[_Trial]:
    has, layers = blueprint.resources, survey(blueprint.model)
    sizes = has.tiling.lift_from + 8, 100, 20, 8, 4, 2, 1
    counts = tuple(sorted({min(size, has.capacity.step_tokens) for size in sizes}, reverse=True))
    codecs = has.capacity.key_codec, has.capacity.value_codec
    for layer in blueprint.distinct_layers:
        in_ram = has.offload is not None and layers[layer].experts in has.offload.numbers
        cache = sum(tensor.data.nbytes for tensor in layers[layer].tensors) // 2
        placement = Placement((Share(card, 1, cache),), cpu_moe_layers=int(in_ram))
        yield _Trial(f"layer {layer}", Excerpt(blueprint.model, layer), placement, counts, *codecs)


def _run(
    trials: Sequence[_Trial],
    card: Card,
    device: str,
    threads: int,
    others: Set[Kernel] = frozenset(),
) -> list[Check]:
    # Held open, or each trial would open the card anew.
    with driver.explaining_failure(), closing(open_device(device, card)) as opened:
        if device == "cuda":  # all at once, to use every core
            opened.prepare({kernel for trial in trials for kernel in trial.kernels(card)} | others)
        return [Check(trial.name, trial.error(device, threads)) for trial in trials]
