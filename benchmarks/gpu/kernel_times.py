"""Times kernels on the GPU's own clock."""

from collections.abc import Sequence
from dataclasses import dataclass

from pintpot.backends.gpu import GpuBackend
from pintpot.backends.gpu.commands import Buffer, Copy, KernelLaunch
from pintpot.backends.gpu.executor.stage import Batch, Stage
from pintpot.core.ops import Attention, Floats
from pintpot.core.step import PAGE_TOKENS, SHORT_SPAN, Span

# A kernel set gives these labels to its short steps' attention, and to its routing.
_ATTENTION, _ROUTING = "attend", ("route", "group_by_expert")


@dataclass
class KernelTime:
    name: str
    launches: int = 0
    seconds: float = 0
    bytes: int = 0  # of weights, cache or state


def profile(backend: GpuBackend, spans: Sequence[Span]) -> list[KernelTime]:
    """Take a step, and time each kind of kernel in it."""
    times: list[KernelTime] = []
    backend.run_stages(spans, lambda stage, batch, x: _profile_stage(stage, batch, x, times))
    return times


def _profile_stage(stage: Stage, batch: Batch, x: Floats, times: list[KernelTime]) -> Floats:
    """Run the step, then time each kind of launch apart, and add them to `times`.

    A kind's launches run back to back, each on its own layer's weights, with no overlap. So a time
    includes the gap between two launches. Repeating them leaves the step's slots meaningless.
    """
    out, layout = stage.run(batch, x).copy(), stage.plan.layout
    kinds: dict[str, list[KernelLaunch]] = {}
    for launch in stage.recorded(batch.shape).launches:
        kinds.setdefault(launch.label, []).append(launch)
    # Without these, the parts of a fused launch would find their counters full, and not wait.
    copies = [each for each in stage.plan.record(batch.shape) if isinstance(each, Copy)]
    resets = [c for c in copies if isinstance(c.source, Buffer) and c.source.arena == "fixed"]
    layers = [layer for layer in layout.state if isinstance(layer, Attention)]
    page = sum(stage.plan.kernel_set.page_bytes(layer, layout.capacity) for layer in layers)
    depth = sum(s.start + len(s.tokens) for s in batch.spans if len(s.tokens) <= SHORT_SPAN)
    # Routing goes last: repeated on stale activations, it would send every token one way.
    for name, launches in sorted(
        kinds.items(), key=lambda kind: any(w in kind[0] for w in _ROUTING)
    ):
        weights = sum(each.weight_bytes for each in launches)
        read = depth * page // PAGE_TOKENS if name == _ATTENTION else weights
        calls = [*map(stage.memory.bind, resets), *map(stage.memory.bind, launches)]
        seconds = stage.device.time(calls)
        times.append(KernelTime(name, len(launches), seconds, read))
    return out
