"""Checks a card's kernels against the CPU, so that a miscompiled one gives a message."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from pintpot.backends.cpu import CpuBackend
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


@dataclass(frozen=True)
class Check:
    name: str
    error: float  # of a typical row in the worst step, relative to its length

    @property
    def passed(self) -> bool:
        return self.error < TOLERANCE


def check_card(card: Card, device: str = "cuda") -> list[Check]:
    """Every kind of kernel and every quant type, on tiny random weights."""
    counts = (80, 1, 4) if device == "cuda" else (12, 1)
    trials = []
    for name, model, codec in specimens():
        capacity = _capacity(counts, codec, codec)
        trials.append((name, model, capacity, Placement((Share(card, 1),))))
    if device == "cuda":  # all at once, to use every core
        tiling = [Tiling(card.multiprocessors)]
        kernels = {k for _, *trial in trials for k in draw(*trial, tiling)[0].kernels(counts)}
        compile_kernels(kernels, Target("cuda", card.capability))
    return [Check(name, _compare(*trial, device, counts, threads=1)) for name, *trial in trials]


def check_first_start(card: Card, blueprint: Blueprint, threads: int) -> None:
    """The very kernels that will serve, on one layer of each kind. Passing is remembered."""
    kernels = blueprint.kernels()
    compile_kernels(kernels, Target("cuda", card.capability))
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
        stamp.touch()


def check_layers(
    card: Card, blueprint: Blueprint, threads: int, device: str = "cuda"
) -> Iterator[Check]:
    has, model = blueprint.resources, blueprint.model
    counts = [n for n in (HOST_ROWS + 44, 100, 20, 8, 4, 2, 1) if n <= has.capacity.step_tokens]
    capacity = _capacity(counts, has.capacity.key_codec, has.capacity.value_codec)
    layers = survey(model)
    for layer in blueprint.distinct_layers:
        in_ram = has.offload is not None and layers[layer].experts in has.offload.numbers
        cache = sum(tensor.data.nbytes for tensor in layers[layer].tensors) // 2
        placement = Placement((Share(card, 1, cache),), cpu_moe_layers=int(in_ram))
        excerpt = Excerpt(model, layer)
        yield Check(f"layer {layer}", _compare(excerpt, capacity, placement, device, counts, threads))


def _capacity(counts: Sequence[int], key_codec: str, value_codec: str) -> Capacity:
    return Capacity(pages_for(sum(counts)), 1, max(counts), 1, min(max(counts), 32), key_codec, value_codec)


def _compare(
    model: Model,
    capacity: Capacity,
    placement: Placement,
    device: str,
    counts: Iterable[int],
    threads: int,
) -> float:
    from pintpot.backends.gpu.backend import GpuBackend

    random, errors = np.random.default_rng(0), []
    span = Span(np.empty(0, np.int32), 0, np.arange(capacity.pages, dtype=np.int32)[::-1].copy(), 0)
    with (
        closing(GpuBackend(model, capacity, placement, threads, device, False, checked=False)) as card,
        closing(CpuBackend(model, capacity, threads)) as cpu,
    ):
        for count in counts:
            tokens = random.integers(min(model.vocab_size, 256), size=count, dtype=np.int32)
            start, outputs = span.start + len(span.tokens), min(count, capacity.step_outputs)
            span = replace(span, tokens=tokens, start=start, outputs=outputs)
            found, expected = card.step([span]), cpu.step([span])
            rows = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
            errors.append(np.nan_to_num(rows, nan=np.inf))
    # A near tie may send a token to another expert on each side, so one row proves nothing.
    return float(max(np.median(rows) if len(rows) > 2 else rows.min() / 3 for rows in errors))
