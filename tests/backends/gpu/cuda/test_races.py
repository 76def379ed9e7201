"""The interpreter runs programs in turn, so races are looked for in what each one touches."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from pintpot.backends.gpu import INTERPRETER
from pintpot.backends.gpu.cuda.interpreter import InterpreterDevice
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from tests.backends.gpu.steps import CAPACITY, span


def union(arrays):
    return np.unique(np.concatenate([np.empty(0, np.uint64), *arrays]))


@dataclass
class Program:
    reads: list = field(default_factory=list)  # bytes' addresses
    writes: list = field(default_factory=list)  # 256 * a byte's address + its value
    early_reads: list = field(default_factory=list)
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
        if not program.waited:
            program.early_reads.append(touched)
        return inner(pointers, mask, *rest)

    def _store(self, inner, pointers, values, mask, *rest):
        program, stored = self._programs[-1], values.data[mask.data.astype(bool)].view(np.uint8)
        program.writes.append(self._bytes(pointers, mask) * 256 + stored)
        program.wrote_early |= not program.waited
        return inner(pointers, values, mask, *rest)

    def _instruction(self, inner, text, *rest):
        program = self._programs[-1]
        program.waited |= "griddepcontrol.wait" in text
        program.released_dependents |= "launch_dependents" in text and not program.waited
        return inner(text, *rest)

    def _launch(self, inner, kernel, *rest):
        self._programs = programs = []
        inner(kernel, *rest)
        self.launches += 1
        own = [union(each.writes) >> 8 for each in programs]
        written = union(own)
        for program, wrote in zip(programs, own, strict=True):
            foreign = np.setdiff1d(union(program.reads), wrote)
            if np.isin(foreign, written).any():
                self.faults.append(f"{kernel.name} reads what another program writes")
        if len(union([w for each in programs for w in each.writes])) > len(written):
            self.faults.append(f"{kernel.name} writes two values to one place")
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
        early = sum(len(each.tokens) for each in spans) <= 8  # longer steps start nothing early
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
        assert watcher.launches >= 10 * len(steps)
        return found

    return faults


def mixture(kind):
    make = RandomWeights()
    mixer = make.attention(4, 2, 32, True) if kind == "attention" else make.delta_net(1, 2, 32)
    return make.model(mixer, "Q8_0")


STEPS = [[span(0, 73, outputs=1), span(0, 2, slot=1)], [span(73, 2), span(2, 1, slot=1)]]


@pytest.mark.parametrize("kind", ["attention", "delta"])
@pytest.mark.parametrize(
    "tiling", [None, pytest.param(Tiling(4, dequant_from=64), marks=pytest.mark.full)]
)
def test_no_kernel_races(watched, kind, tiling):
    assert watched(mixture(kind), STEPS, tiling) == set()


def test_a_kernel_that_lets_the_next_start_too_soon_is_caught(watched, monkeypatch):
    """`down_proj` reads the routing early, which is safe only because `swiglu` waits first."""
    from pintpot.backends.gpu.cuda.kernels import operands, ptx

    def too_soon(arch):
        ptx.gdc_launch_dependents(arch)
        ptx.gdc_wait(arch)

    monkeypatch.setattr(operands, "gdc_wait", too_soon)
    faults = watched(mixture("attention"), [[span(0, 1)]])
    assert faults == {"experts.down_proj does not wait for an earlier kernel"}


@pytest.mark.full
def test_no_mtp_kernel_races(watched, mtp_model):
    assert watched(mtp_model("tiny", "q8_0"), [*STEPS, [span(75, 3, outputs=1)]]) == set()
