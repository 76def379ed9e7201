"""The model families, one file each. A new family needs a file here and a row in FAMILIES."""

from pathlib import Path

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.hf.config import HfConfig
from pintpot.models.families.gemma4 import GEMMA4
from pintpot.models.families.gpt_oss import GPT_OSS
from pintpot.models.families.granite_moe import GRANITE_MOE
from pintpot.models.families.llama import LLAMA
from pintpot.models.families.qwen3 import QWEN3, QWEN3_MOE
from pintpot.models.families.qwen3_next import QWEN3_NEXT
from pintpot.models.families.qwen35 import QWEN35, QWEN35_MOE, QWEN38
from pintpot.models.families.smollm3 import SMOLLM3
from pintpot.models.family import Family, Permutation

FAMILIES = (
    *(QWEN35_MOE, QWEN38, QWEN35, QWEN3_NEXT, QWEN3_MOE, QWEN3),
    *(GEMMA4, GPT_OSS, LLAMA, SMOLLM3, GRANITE_MOE),
)


def find_family(checkpoint: Checkpoint) -> Family | None:
    named = checkpoint.architecture
    rows = (each for each in FAMILIES if named in (each.architecture, *each.other_names))
    return next(
        (row for row in rows if row.template_mark in (checkpoint.chat_template or "")), None
    )


def family_of(checkpoint: Checkpoint) -> Family:
    if family := find_family(checkpoint):
        return family
    raise _unknown(checkpoint.path, checkpoint.architecture, [f.architecture for f in FAMILIES])


def family_of_config(config: HfConfig) -> Family:
    for family in FAMILIES:
        if family.model_type == config.model_type:
            return family
    raise _unknown(config.path.parent, config.model_type, [f.model_type for f in FAMILIES])


def gguf_order(checkpoint: Checkpoint, name: str) -> Permutation:
    """Where llama.cpp's converter moves the rows and columns of this tensor."""
    if checkpoint.row_order == "gguf" or not name.startswith("blk."):
        return Permutation()
    role, shape = name.split(".")[2], checkpoint.tensors[name].shape
    order = family_of(checkpoint).gguf_order
    return order(checkpoint, role, shape) if order else Permutation()


def _unknown(path: Path, architecture: str, known: list[str]) -> ModelError:
    return ModelError(
        f"{path} has the architecture {architecture[:60]!r}, which pintpot does not run. "
        f"Use a model of one of these: {', '.join(dict.fromkeys(known))}."
    )
