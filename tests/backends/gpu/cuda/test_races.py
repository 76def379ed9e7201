"""The interpreter runs programs in turn, so races are looked for in what each one touches."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pytest

from pintpot.backends.gpu import INTERPRETER
from pintpot.backends.gpu.cuda.interpreter import InterpreterDevice
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.executor.batch import MATVEC_ROWS
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from tests.backends.gpu.steps import CAPACITY, span

pytestmark = pytest.mark.cuda


def union(arrays):
    return np.unique(np.concatenate([np.empty(0, np.uint64), *arrays]))


@dataclass
class Program:
    reads: list = field(default_factory=list)  # bytes' addresses
    writes: list = field(default_factory=list)  # 256 * a byte's address + its value
    early_reads: list = field(default_factory=list)
    counted: int = 0  # the programs of an earlier part that it saw finish
    uncounted_reads: list = field(default_factory=list)  # made before it saw that
    wrote_uncounted: bool = False
    waited: bool = False
    wrote_early: bool = False
    released_dependents: bool = False


class Watcher:
    """Notes a fault for each race that the order of real programs could bring out."""

    def __init__(self, interpreter, monkeypatch):
        from pintpot.backends.gpu.cuda import emulation

        self.faults, self.launches = [], 0
        self.constant = range(0)
        self._programs, self._unfinished = [], union([])
        builder = emulation._builder
        for owner, name, wrapper in (
            (interpreter, "_run", self._launch),
            (builder, "set_grid_idx", self._begin),
            (builder, "create_masked_load", self._load),
            (builder, "create_masked_store", self._store),
            (builder, "create_inline_asm", self._instruction),
            (builder, "create_atomic_rmw", self._atomic),
        ):
            inner = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *a, w=wrapper, f=inner: w(f, *a))

    def _begin(self, inner, *index):
        self._programs.append(Program())
        inner(*index)

    def _bytes(self, pointers, mask):
        addresses = pointers.data[mask.data.astype(bool)]
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        if addresses.size and int(addresses[0]) in self.constant:
            addresses = addresses[:0]
        return (addresses[:, None] + np.arange(size, dtype=np.uint64)).ravel()

    def _load(self, inner, pointers, mask, *rest):
        program, touched = self._programs[-1], self._bytes(pointers, mask)
        program.reads.append(touched)
        if not program.counted:
            program.uncounted_reads.append(touched)
        if not program.waited:
            program.early_reads.append(touched)
        return inner(pointers, mask, *rest)

    def _store(self, inner, pointers, values, mask, *rest):
        program, stored = self._programs[-1], values.data[mask.data.astype(bool)].view(np.uint8)
        program.writes.append(self._bytes(pointers, mask) * 256 + stored)
        program.wrote_early |= not program.waited
        program.wrote_uncounted |= not program.counted
        return inner(pointers, values, mask, *rest)

    def _instruction(self, inner, text, *rest):
        program = self._programs[-1]
        program.waited |= "griddepcontrol.wait" in text
        program.released_dependents |= "launch_dependents" in text and not program.waited
        return inner(text, *rest)

    def _atomic(self, inner, operation, pointer, value, *rest):
        old = inner(operation, pointer, value, *rest)
        if not value.data.any():
            self._programs[-1].counted = int(old.data.item())
        return old

    def _check_parts(self, name, parts, after):
        """A part is ordered with those that it waits for, directly or not, and with no other."""
        earlier = []
        for awaited in after:
            earlier.append(set() if awaited < 0 else earlier[awaited] | {awaited})
        writes = [union([w for each in part for w in each.writes]) for part in parts]
        for index, part in enumerate(parts):
            later = {other for other in range(len(parts)) if index in earlier[other]}
            unordered = union([w for i, w in enumerate(writes) if i not in earlier[index] | later])
            awaited = union([writes[i] for i in earlier[index]]) >> 8
            if len(unordered) > len(written := np.unique(unordered >> 8)):
                self.faults.append(f"{name} writes two values to one place")
            for each in part:
                foreign = np.setdiff1d(union(each.reads), union(each.writes) >> 8)
                if np.isin(foreign, written).any():
                    self.faults.append(f"{name} reads what another program writes")
                if not earlier[index]:
                    continue
                if each.wrote_uncounted or np.isin(union(each.uncounted_reads), awaited).any():
                    self.faults.append(f"{name} runs ahead of an earlier part")
                if each.counted not in (0, len(parts[after[index]])):
                    self.faults.append(f"{name} has a counter that was used before")

    def _launch(self, inner, kernel, grid, arguments, *rest):
        self._programs = programs = []
        inner(kernel, grid, arguments, *rest)
        self.launches += 1
        after = dict(kernel.constants).get("AFTER", (-1,))
        ends = [0, *(arguments.get(f"ends.{index}") for index in range(len(after)))]
        self._check_parts(kernel.name, [programs[a:b] for a, b in pairwise(ends)], after)
        written = union([w for each in programs for w in each.writes]) >> 8
        if any(each.waited for each in programs):  # so it is launched early
            early = union([reads for each in programs for reads in each.early_reads])
            if np.isin(early, self._unfinished).any() or any(e.wrote_early for e in programs):
                self.faults.append(f"{kernel.name} does not wait for an earlier kernel")
        chained = any(each.released_dependents for each in programs)
        self._unfinished = union([self._unfinished, written]) if chained else written

    def step(self, backend, spans):
        (stage,) = backend._stages
        first = stage.memory._bases["weights"]
        self.constant = range(first, first + stage.plan.arena_bytes()["weights"])
        self._unfinished = union([])
        backend.step(spans)
        early = sum(len(each.tokens) for each in spans) <= MATVEC_ROWS
        return {fault for fault in self.faults if early or "wait" not in fault}


@pytest.fixture
def watched(start, device, monkeypatch):
    if device == "cuda":
        pytest.skip("needs the interpreter")

    def faults(model, steps, tiling=None):
        interpreter = InterpreterDevice(arch=90)
        platform = replace(INTERPRETER, open=lambda _: interpreter)
        backend = start(model, CAPACITY, tiling=tiling, platform=platform)
        watcher, found = Watcher(interpreter, monkeypatch), set()
        for spans in steps:
            watcher.faults = []
            found |= watcher.step(backend, spans)
        assert watcher.launches >= 6 * len(steps)
        return found

    return faults


def mixture(kind):
    make = RandomWeights()
    mixer = make.attention(4, 2, 32, True) if kind == "attention" else make.delta_net(1, 2, 32)
    return make.model(mixer, "Q8_0")


STEPS = [
    [span(0, 73, outputs=1), span(0, 2, slot=1)],
    [span(73, 9, outputs=2), span(2, 1, slot=1)],
    [span(82, 1)],
]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["attention", "delta"])
@pytest.mark.parametrize(
    "tiling", [None, pytest.param(Tiling(4, dequant_from=64), marks=pytest.mark.full)]
)
def test_no_kernel_races(watched, kind, tiling):
    assert watched(mixture(kind), STEPS, tiling) == set()


def test_a_part_that_does_not_wait_is_caught(watched, monkeypatch):
    from pintpot.backends.gpu.cuda.kernels import operands

    monkeypatch.setattr(operands, "wait", lambda after, arch: None)
    faults = watched(mixture("attention"), [[span(0, 1)]])
    assert "operands.glu+experts.expert_matvec does not wait for an earlier kernel" in faults
    assert "experts.add_choices+operands.norm+matvec.matvec runs ahead of an earlier part" in faults


@pytest.mark.full
def test_no_mtp_kernel_races(watched, mtp_model):
    assert watched(mtp_model("tiny", "q8_0"), [*STEPS, [span(83, 3, outputs=1)]]) == set()
