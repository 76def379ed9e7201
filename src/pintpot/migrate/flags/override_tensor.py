"""Converts the usual `-ot PATTERN=CPU` rules, which keep experts in RAM, to --n-cpu-moe."""

import math
import re

from pintpot.options.flag import UNSUPPORTED
from pintpot.options.parser import shorten
from pintpot.options.values import ALL_LAYERS

LAYERS = 40  # Qwen3.6-35B-A3B's: flags are read before the model is
MAX_RULES = 64

_MATRICES = ("gate", "up", "down")
_RULE = re.compile(r"([^=]+)=([^,]*),?")
_REPEAT = re.compile(r"(?<!\\)(?:[*+]|\{)")
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]")


def cpu_moe_layers(rules: str) -> tuple[int, list[str]]:
    """As many layers as hold the same amount of experts that the rules send to RAM, and notes."""
    unplaced = {
        f"blk.{layer}.ffn_{matrix}_exps.weight" for layer in range(LAYERS) for matrix in _MATRICES
    }
    in_ram: set[str] = set()
    notes = []
    found = _RULE.findall(rules) if "=" in rules[-64:] else []
    if not 0 < len(found) <= MAX_RULES:
        return 0, [f"-ot: {UNSUPPORTED}: it takes 1 to {MAX_RULES} rules such as exps=CPU."]
    for pattern, place in found:  # the first rule that matches a tensor places it
        matched = _matching(pattern, unplaced)
        unplaced -= matched
        if matched and place.upper() in ("CPU", "CUDA_HOST"):
            in_ram |= matched
        else:
            rule = shorten(f"{pattern}={place}")
            notes.append(
                f"-ot {rule!r}: {UNSUPPORTED}: pintpot places whole layers, and only routed "
                "experts apart from them; see --tensor-split and --n-cpu-moe."
            )
    layers = math.ceil(len(in_ram) / len(_MATRICES))
    if layers == LAYERS:
        return ALL_LAYERS, [*notes, "-ot is read as --cpu-moe."]
    if layers:
        notes.append(f"-ot is read as --n-cpu-moe {layers}, which keeps as many experts in RAM.")
    return layers, notes


def _matching(pattern: str, names: set[str]) -> set[str]:
    """Nothing, for a pattern that could take minutes to match: no idiom needs one."""
    for branch in _branches(pattern):
        choices = branch.count("?") + branch.count("(")
        if len(_REPEAT.findall(branch)) > 3 or choices > 6 or _REPEATED_GROUP.search(branch):
            return set()
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError):
        return set()
    return {name for name in names if compiled.search(name)}


def _branches(pattern: str) -> list[str]:
    """Its alternatives at the top level."""
    branches, depth = [""], 0
    for piece in re.findall(r"\\.|\[[^\]]{0,32}\]|.", pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            branches.append("")
        else:
            branches[-1] += piece
    return branches
