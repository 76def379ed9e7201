"""The table of the families that pintpot runs."""

from pathlib import Path

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.hf.config import HfConfig
from pintpot.models.family import Family
from pintpot.models.granite_moe import GRANITE_MOE
from pintpot.models.llama import LLAMA
from pintpot.models.qwen35 import QWEN35, QWEN35_MOE
from pintpot.models.smollm3 import SMOLLM3

FAMILIES = (QWEN35_MOE, QWEN35, LLAMA, SMOLLM3, GRANITE_MOE)


def find_family(checkpoint: Checkpoint) -> Family | None:
    return next((each for each in FAMILIES if each.architecture == checkpoint.architecture), None)


def family_of(checkpoint: Checkpoint) -> Family:
    if family := find_family(checkpoint):
        return family
    raise _unknown(checkpoint.path, checkpoint.architecture, [f.architecture for f in FAMILIES])


def family_of_config(config: HfConfig) -> Family:
    for family in FAMILIES:
        if family.model_type == config.model_type:
            return family
    raise _unknown(config.path.parent, config.model_type, [f.model_type for f in FAMILIES])


def _unknown(path: Path, architecture: str, known: list[str]) -> ModelError:
    return ModelError(
        f"{path} has the architecture {architecture[:60]!r}, which pintpot does not run. "
        f"Use a model of one of these: {', '.join(known)}."
    )
