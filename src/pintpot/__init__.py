"""An inference engine and server for Qwen3.6-35B-A3B on one machine."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pintpot.llm import LLM

__all__ = ["LLM"]


def __getattr__(name: str) -> object:
    """Import on first use, so that `pintpot --help` does not wait for numpy."""
    if name == "LLM":
        from pintpot.llm import LLM

        return LLM
    raise AttributeError(f"module 'pintpot' has no attribute {name!r}")
