"""Finds the best candidates that fit, and where each of their layers goes."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from pintpot.core.units import MIB
from pintpot.options.declared import FitOptions
from pintpot.plan.search.candidates import Candidate, SearchStage
from pintpot.plan.search.costs import MemoryCosts
from pintpot.plan.search.layout import Layout


class Fitter:
    """`budgets` are bytes of RAM and then of each GPU. If `paging`, mapped weights are free."""

    def __init__(
        self, given: FitOptions, costs: MemoryCosts, budgets: Sequence[int], paging: bool = False
    ) -> None:
        self.given, self.costs = given, costs
        self.paging = paging and given.mmap and costs.inventory.mappable
        self._ram = budgets[0] - costs.disk_write_buffer
        self._vram = budgets[1:]
        self._depth = costs.depth

    def less_ram(self, size: int) -> "Fitter":
        smaller = copy.copy(self)
        smaller._ram -= size
        return smaller

    def best(self, stages: Sequence[SearchStage]) -> Layout | None:
        """Speed aside."""
        return next(self.best_layouts(stages), None)

    def best_layouts(self, stages: Sequence[SearchStage]) -> Iterator[Layout]:
        """All that fit of the best rank that has any, at the longest context."""
        for contexts, candidates in stages:
            fitting = len(contexts)
            if self._too_long(candidates, contexts[-1]):
                fitting = bisect_left(contexts, True, key=partial(self._too_long, candidates))
            if fitting:
                return self._of_best_rank(candidates, contexts[fitting - 1])
        return iter(())

    def fit(self, candidate: Candidate, ctx_size: int) -> Layout | None:
        """The placement that leaves least in RAM, if it fits."""
        layout = candidate.layout._replace(ctx_size=ctx_size)
        placed = layout if candidate.route == "cpu" else self._place(candidate, layout)
        return placed if placed and min(self.spare(placed)) >= 0 else None

    def closest(self, candidate: Candidate, ctx_size: int) -> Layout:
        """A placement that the GPUs can hold, or failing that the one that asks least of them."""
        layout = candidate.layout._replace(ctx_size=ctx_size)
        if candidate.route == "cpu":
            return layout
        if placed := self._place(candidate, layout):
            return placed
        layout = layout._replace(cpu_moe=self._cpu_moe_choices(candidate)[-1])
        layers = self._layer_choices(candidate)[-1]
        gpus = candidate.gpus[:layers]
        by_size = {position: max(1.0, self._vram[position]) for position in gpus}
        gpu_layers = self._given_split(gpus, layers) or self._apportion(by_size, layers)
        return layout._replace(gpu_layers=gpu_layers)

    def spare(self, layout: Layout) -> list[int]:
        """About what is left of RAM and of each GPU. Negative if it does not fit."""
        weights, rest = self.costs.in_ram(layout, self._depth - sum(layout.gpu_layers))
        ram = self._ram - rest - (0 if self.paging else weights)
        if not layout.gpu_layers:
            return [ram, *self._vram]
        vram = self._spare_vram(layout)
        if self.given.expert_cache:
            vram = [
                left - cache for left, cache in zip(vram, self.given_caches(layout), strict=True)
            ]
        each = zip(self.costs.gpus, self._vram, vram, strict=True)
        return [ram - sum(gpu.from_ram(budget - left) for gpu, budget, left in each), *vram]

    def cacheable(self, layout: Layout) -> list[int]:
        """The bytes of experts that each GPU's layers leave in RAM."""
        sizes = [0] * len(layout.gpu_layers)
        for position, start, end in layout.layer_ranges(self._depth):
            sizes[position] = self.costs.routed(start, min(end, layout.cpu_moe))
        return sizes

    def given_caches(self, layout: Layout) -> tuple[int, ...]:
        """--expert-cache, shared among the GPUs in proportion to the room that they have."""
        useful = self.cacheable(layout)
        wanted = min((self.given.expert_cache or 0) * MIB, sum(useful))
        room = [max(0, min(pair)) for pair in zip(useful, self._spare_vram(layout), strict=True)]
        shares = room if sum(room) >= wanted else useful
        return tuple(share and wanted * share // sum(shares) for share in shares)

    def divide(self, layout: Layout, gpus: Sequence[int], layers: int) -> Layout | None:
        """Assign the last `layers` layers to these GPUs, if the GPUs can hold them."""
        gpus, first = gpus[:layers], self._depth - layers
        gpu_layers = self._given_split(gpus, layers) or self._pack(layout, gpus, first, 1)
        layout = layout._replace(gpu_layers=gpu_layers)
        return layout if gpu_layers and min(self.spare(layout)[1:]) >= 0 else None

    def balance(self, layout: Layout) -> Layout:
        """Fill the GPUs to the same share. With experts in RAM they stay packed toward the last,
        so that the spare room is on the first, where the expert cache is."""
        gpus = [position for position, layers in enumerate(layout.gpu_layers) if layers]
        first = self._depth - sum(layout.gpu_layers)
        if len(gpus) < 2 or self.given.tensor_split or layout.cpu_moe > first:
            return layout
        shares = [percent / 100 for percent in range(1, 101)]
        least = bisect_left(shares, True, key=lambda s: bool(self._pack(layout, gpus, first, s)))
        return layout._replace(gpu_layers=self._pack(layout, gpus, first, shares[least]))

    def _spare_vram(self, layout: Layout) -> list[int]:
        run, vram = (
            self.costs.on_gpu(layout, self._depth - sum(layout.gpu_layers)),
            list(self._vram),
        )
        for position, start, end in layout.layer_ranges(self._depth):
            vram[position] -= run(start, end)
        return vram

    def _of_best_rank(self, candidates: Sequence[Candidate], ctx_size: int) -> Iterator[Layout]:
        first: Candidate | None = None
        for candidate in candidates:
            if first and candidate.rank != first.rank:
                return
            if first and first.route == "gpus" and candidate.route != "gpus":
                continue  # moving weights to RAM is no way to gain speed
            if layout := self.fit(candidate, ctx_size):
                first = first or candidate
                yield layout
                if candidate is first and candidate.route == "gpus" and len(self._vram) == 1:
                    return  # nothing is faster, and each other size of step is slow to measure

    def _too_long(self, candidates: Sequence[Candidate], ctx_size: int) -> bool:
        return not any(self.fit(candidate, ctx_size) for candidate in candidates)

    def _place(self, candidate: Candidate, layout: Layout) -> Layout | None:
        """As many layers as can be on the GPUs, and then as many of their experts."""
        moves, counts = self._cpu_moe_choices(candidate), self._layer_choices(candidate)

        def divide(layers: int, cpu_moe: int) -> Layout | None:
            return self.divide(layout._replace(cpu_moe=cpu_moe), candidate.gpus, layers)

        def can_hold(layers: int) -> bool:  # with no experts in RAM, none need streaming
            return bool(divide(layers, moves[-1]) or divide(layers, moves[0]))

        at = bisect_left(counts, True, key=can_hold)
        if at == len(counts):
            return None
        layers = counts[at]
        if unmoved := divide(layers, moves[0]):
            return unmoved
        return divide(
            layers, moves[bisect_left(moves, True, key=lambda n: bool(divide(layers, n)))]
        )

    def _cpu_moe_choices(self, candidate: Candidate) -> Sequence[int]:
        if candidate.route == "gpus" or not self.costs.inventory.has_experts:
            return [0]
        if self.given.n_cpu_moe is not None:
            return [min(self.given.n_cpu_moe, self._depth)]
        return range(int(candidate.route == "experts"), self._depth + 1)

    def _layer_choices(self, candidate: Candidate) -> Sequence[int]:
        if candidate.route != "layers":
            return [self._depth]
        if self.given.n_gpu_layers is not None:
            return [max(1, self.given.n_gpu_layers - 1)]  # the head counts as one
        return range(self._depth - 1, 0, -1)

    def _pack(
        self, layout: Layout, gpus: Sequence[int], first: int, share: float
    ) -> tuple[int, ...]:
        """From the last GPU back, each as full as it can be. Empty if layers are left over."""
        run, gpu_layers, end = self.costs.on_gpu(layout, first), [0] * len(self._vram), self._depth
        for before, position in reversed(list(enumerate(gpus))):
            starts, budget = range(first + before, end), self._vram[position] * share
            at = bisect_left(starts, -budget, key=partial(_negated, run, end))
            if at == len(starts):
                return ()
            gpu_layers[position], end = end - starts[at], starts[at]
        return tuple(gpu_layers) if end == first else ()

    def _given_split(self, gpus: Sequence[int], layers: int) -> tuple[int, ...]:
        split = self.given.tensor_split
        if not split or self.given.split_mode == "none":
            return ()
        return self._apportion({position: split[position] for position in gpus}, layers)

    def _apportion(self, shares: dict[int, float], layers: int) -> tuple[int, ...]:
        """One layer to each GPU, then each further one to the GPU furthest below its share."""
        gpu_layers, total = dict.fromkeys(shares, 1), sum(shares.values())
        for _ in range(layers - len(gpu_layers)):
            gpu_layers[
                max(gpu_layers, key=lambda gpu: shares[gpu] * layers / total - gpu_layers[gpu])
            ] += 1
        return tuple(gpu_layers.get(position, 0) for position in range(len(self._vram)))


def _negated(run: Callable[[int, int], int], end: int, start: int) -> int:
    """A share's size falls as its start rises, and bisection needs a key that rises."""
    return -run(start, end)
