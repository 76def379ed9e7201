"""Checks a card's kernels against the CPU, so that a miscompiled one gives a message."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from pintpot.backends.cpu import CpuBackend
from pintpot.backends.gpu.batch import Shape
from pintpot.backends.gpu.commands import Kernel
from pintpot.backends.gpu.blueprint import Blueprint, draw
from pintpot.backends.gpu.compiler import Target, compile_kernels, kernel_folder
from pintpot.backends.gpu.devices import driver
from pintpot.backends.gpu.offload import HOST_ROWS
from pintpot.backends.gpu.specimens import Excerpt, specimens
from pintpot.backends.gpu.survey import survey
from pintpot.backends.gpu.tiling import Tiling
from pintpot.errors import SettingsError
from pintpot.ops import Model
from pintpot.placement import Card, Placement, Share
from pintpot.step import Capacity, Span, pages_for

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


def check_card(card: Card, device: str = "cuda") -> list[Check]:
    """Every kind of kernel and every quant type, on tiny random weights."""
    counts, placement = (80, 1), Placement((Share(card, 1),))
    trials = [(name, model, _capacity(counts, kv, kv)) for name, model, kv in specimens()]
    if device == "cuda":  # all at once, to use every core
        kernels = {k for _, *trial in trials for k in _kernels(*trial, placement, counts)}
        compile_kernels(kernels, Target("cuda", card.capability))
    return [Check(name, _compare(*trial, placement, counts, device, 1)) for name, *trial in trials]


def check_first_start(card: Card, blueprint: Blueprint, threads: int) -> None:
    """The very kernels that will serve, on one layer of each kind. Passing is remembered."""
    kernels = blueprint.kernels()
    facts = driver.card_uuid(card.index), driver.version(driver.load()), sorted(map(repr, kernels))
    stamp = kernel_folder() / f"checked-{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}"
    if stamp.exists():
        return
    failed = [check for check in check_layers(card, blueprint, threads) if not check.passed]
    if failed:
        raise SettingsError(
            f"{card.name} computes {failed[0].name} wrongly: it is {failed[0].error:.0%} off the "
            "CPU's result. Update the NVIDIA driver, or use --device cpu. `pintpot doctor` checks "
            "each kernel."
        )
    with suppress(OSError):
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.touch()


def check_layers(
    card: Card, blueprint: Blueprint, threads: int, device: str = "cuda"
) -> list[Check]:
    has, layers = blueprint.resources, survey(blueprint.model)
    counts = [n for n in (HOST_ROWS + 44, 100, 20, 8, 4, 2, 1) if n <= has.capacity.step_tokens]
    capacity = _capacity(counts, has.capacity.key_codec, has.capacity.value_codec)
    trials = []
    for layer in blueprint.distinct_layers:
        in_ram = has.offload is not None and layers[layer].experts in has.offload.numbers
        cache = sum(tensor.data.nbytes for tensor in layers[layer].tensors) // 2
        placement = Placement((Share(card, 1, cache),), cpu_moe_layers=int(in_ram))
        trials.append((f"layer {layer}", Excerpt(blueprint.model, layer), capacity, placement))
    if device == "cuda":
        kernels = {kernel for _, *trial in trials for kernel in _kernels(*trial, counts)}
        compile_kernels(kernels | blueprint.kernels(), Target("cuda", card.capability))
    return [Check(name, _compare(*trial, counts, device, threads)) for name, *trial in trials]


def _spans(counts: Sequence[int], capacity: Capacity) -> Iterator[Span]:
    random, start = np.random.default_rng(0), 0
    pages = np.arange(capacity.pages, dtype=np.int32)[::-1].copy()
    for count in counts:
        for _ in range(-(-LEAST_ROWS // count)):
            tokens = random.integers(256, size=count, dtype=np.int32)
            yield Span(tokens, start, pages, 0, min(count, capacity.step_outputs))
            start += count


def _capacity(counts: Sequence[int], key_codec: str, value_codec: str) -> Capacity:
    pages = pages_for(sum(counts) + LEAST_ROWS * len(counts))
    return Capacity(pages, 1, max(counts), 1, min(max(counts), 32), key_codec, value_codec)


def _kernels(
    model: Model, capacity: Capacity, placement: Placement, counts: Sequence[int]
) -> set[Kernel]:
    (blueprint,) = draw(model, capacity, placement, [Tiling(placement.shares[0].card.multiprocessors)])
    return blueprint.kernels({Shape.of([span], capacity) for span in _spans(counts, capacity)})


def _compare(
    model: Model,
    capacity: Capacity,
    placement: Placement,
    counts: Sequence[int],
    device: str,
    threads: int,
) -> float:
    from pintpot.backends.gpu.backend import GpuBackend

    errors: dict[int, list[float]] = {count: [] for count in counts}
    card = GpuBackend(model, capacity, placement, threads, device, pin=False, checked=False)
    with closing(card), closing(CpuBackend(model, capacity, threads)) as cpu:
        for span in _spans(counts, capacity):
            found, expected = card.step([span]), cpu.step([span])
            rows = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
            errors[len(span.tokens)] += np.nan_to_num(rows, nan=np.inf).tolist()
    return float(max(map(np.median, errors.values())))
