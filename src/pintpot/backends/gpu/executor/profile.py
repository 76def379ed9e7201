"""Times kernels on the GPU's own clock."""

from dataclasses import dataclass

from pintpot.backends.gpu.cuda import Call
from pintpot.backends.gpu.executor.commands import Buffer, Command, KernelLaunch, launch
from pintpot.backends.gpu.executor.sizes import page_bytes
from pintpot.backends.gpu.executor.stage import Batch, Stage
from pintpot.core.ops import Attention, Floats
from pintpot.core.step import PAGE_TOKENS, SHORT_SPAN

_BLOCK = 8192
_ROUTING = ("route", "group_by_expert")


@dataclass
class KernelTime:
    name: str
    launches: int = 0
    seconds: float = 0
    bytes: int = 0  # of weights, cache or state


def profile(stage: Stage, batch: Batch, x: Floats, times: list[KernelTime]) -> Floats:
    """Run the step, then time each kind of launch apart, and add them to `times`.

    A kind's launches run back to back, each on its own layer's weights, with no overlap. So a time
    includes the gap between two launches. Repeating them leaves the step's slots meaningless.
    """
    kinds: dict[str, list[KernelLaunch]] = {}

    def note(command: Command, call: Call) -> Call:
        if isinstance(command, KernelLaunch):
            kinds.setdefault(command.label, []).append(command)
        return call

    out = stage.run(batch, x, note).copy()
    has = stage.blueprint.resources
    layers = [layer for layer in has.state if isinstance(layer, Attention)]
    per_token = sum(page_bytes(layer, has.capacity) for layer in layers) // PAGE_TOKENS
    depth = sum(s.start + len(s.tokens) for s in batch.spans if len(s.tokens) <= SHORT_SPAN)
    # Routing goes last: repeated on stale activations, it would send every token one way.
    for name, launches in sorted(kinds.items(), key=lambda kind: kind[0] in _ROUTING):
        read = depth * per_token if name == "attend" else sum(e.weight_bytes for e in launches)
        seconds = stage.device.time([stage.memory.bind(each) for each in launches])
        times.append(KernelTime(name, len(launches), seconds, read))
    return out


def read_bandwidth(stage: Stage) -> float:
    words = min(stage.blueprint.arena_bytes()["weights"], 4 << 30) // 4
    command = launch(
        "operands.read_through",
        (words // _BLOCK,),
        warps=8,
        x=Buffer("weights", 0, "i32"),
        out=Buffer("scratch", 0, "i32"),
        BLOCK=_BLOCK,
    )
    stage.device.enter()
    stage.device.prepare({command.kernel})
    return 4 * _BLOCK * command.grid[0] / stage.device.time([stage.memory.bind(command)])
