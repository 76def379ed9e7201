"""The sampling that applies when nobody asks for any."""

from collections.abc import Mapping
from typing import Literal

Mode = Literal["raw", "thinking", "answering"]

_LLAMA_SERVER = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}

# From Qwen3.6's model card. Its files record only the first row, and no penalty.
_QWEN_ARCHITECTURES = ("qwen35moe", "qwen35")
_QWEN = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "min_p": 0.0}
_QWEN_MODES: dict[Mode, dict[str, float]] = {
    "raw": {},
    "thinking": {"presence_penalty": 1.5},
    "answering": {"temperature": 0.7, "top_p": 0.8, "presence_penalty": 1.5},
}


def recommended_sampling(
    architecture: str, from_file: Mapping[str, float], mode: Mode
) -> dict[str, float]:
    """Values for the fields of the engine's `Sampling`. "raw" is a prompt with no template."""
    if architecture in _QWEN_ARCHITECTURES:
        values = {**_QWEN, **from_file, **_QWEN_MODES[mode]}
    else:
        values = {**_LLAMA_SERVER, **from_file}
    return values | {"top_k": max(int(values["top_k"]), 0)}
