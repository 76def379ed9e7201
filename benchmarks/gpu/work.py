"""What both engines are asked to do, and the names of what they report."""

from dataclasses import dataclass, field
from typing import Any

OURS, RIVAL = "pintpot", "llama.cpp"
SECTIONS = ("decode", "prefill", "streams", "engine", "kernels")

DECODE = "Decode"
STREAMS = "Decode, two streams"
STREAM_PROMPT = 64  # tokens that each of the two streams reads first

Record = dict[str, Any]
"""One line of results. Its `kind` is "samples", "kernels", "facts" or "error"."""


@dataclass(frozen=True)
class Work:
    model: str
    device: str
    ctx_size: int
    depths: list[int]
    prompts: list[int]
    n_gen: int
    rounds: int
    sections: list[str]
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    vram: int | None = None
    threads: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # more of pintpot's own


def prefill(tokens: int) -> str:
    return f"Prefill {tokens}"


def samples(measure: str, depth: int, values: list[float], unit: str = "tokens/s") -> Record:
    return {"kind": "samples", "measure": measure, "depth": depth, "unit": unit, "values": values}


def within(depths: list[int], room: int) -> list[int]:
    """The context must hold the timed tokens too, so the greatest depth is a little less."""
    return sorted({min(depth, room) for depth in depths})
