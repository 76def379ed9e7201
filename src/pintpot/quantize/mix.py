"""A recipe applied to one model: the type of each of its tensors."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.gguf.writer import TensorEntry
from pintpot.formats.quants import QUANT_TYPES
from pintpot.models.weights import trunk_depth
from pintpot.quantize.recipe import Recipe, Rule

# For rows that are no multiple of 256, llama.cpp's choices: blocks of 32, with no fewer bits.
FALLBACKS = {"Q3_K": "IQ4_NL", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}

# general.file_type, which programs only show, by the recipe's default type.
_FILE_TYPES = {
    "F32": 0, "F16": 1, "Q8_0": 7, "Q5_0": 8, "Q5_1": 9, "Q3_K": 12, "Q4_K": 15, "Q5_K": 17,
    "Q6_K": 18, "IQ4_NL": 25, "IQ4_XS": 30, "BF16": 32, "TQ4_1S": 44,
}  # fmt: skip
# Small, and an error in a router picks other experts.
_EXACT = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d")
_NAME = re.compile(r"(?:blk\.(\d+)\.|(?=output|token_embd))(.+?)(?:\.weight)?")


@dataclass(frozen=True)
class QuantMix:
    recipe: Recipe
    entries: list[TensorEntry]
    fallbacks: Counter[tuple[str, str]]  # tensors, by the type asked for and the type given
    unused_rules: list[int]  # counted from 1

    @property
    def file_type(self) -> int:
        return _FILE_TYPES[self.recipe.default]

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in self.entries)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.bytes / sum(math.prod(entry.shape) for entry in self.entries)


def role_of(name: str) -> str:
    parts = _NAME.fullmatch(name)
    return parts[2] if parts else name


def apply_recipe(recipe: Recipe, checkpoint: Checkpoint) -> QuantMix:
    depth, tied = trunk_depth(checkpoint), "output.weight" not in checkpoint.tensors
    entries: list[TensorEntry] = []
    fallbacks: Counter[tuple[str, str]] = Counter()
    used: set[Rule | None] = set()
    for name, tensor in checkpoint.tensors.items():
        parts = _NAME.fullmatch(name)
        if parts is None:  # no part of the language model
            kind = tensor.type
        elif len(tensor.shape) == 1 or parts[2] in _EXACT or parts[2].endswith(("norm", ".bias")):
            kind = "F32"
        else:
            role = "output" if tied and parts[2] == "token_embd" else parts[2]
            # The MTP layer gets the last layer's types.
            layer = min(int(parts[1]), depth - 1) if parts[1] else None
            used.add(rule := recipe.rule_for(role, layer, depth))
            asked = rule.type if rule else recipe.default
            kind = _with_fallback(asked, tensor.shape[-1])
            if kind != asked:
                fallbacks[asked, kind] += 1
        entries.append(TensorEntry(name, kind, tensor.shape))
    unused = [number for number, rule in enumerate(recipe.rules, 1) if rule not in used]
    return QuantMix(recipe, entries, fallbacks, unused)


def _with_fallback(kind: str, columns: int) -> str:
    choices = kind, FALLBACKS.get(kind, kind), "F16"
    return next(each for each in choices if columns % QUANT_TYPES[each].block_weights == 0)
