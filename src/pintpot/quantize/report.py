"""A quant mix's table of sizes, and the warnings to show before it is written."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from pintpot.core.units import amount, counted
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.gguf.writer import TensorEntry
from pintpot.formats.quants import FLOAT_TYPES, QUANT_TYPES
from pintpot.quantize.imatrix import Imatrix
from pintpot.quantize.mix import QuantMix, role_of


def table(mix: QuantMix) -> Iterator[str]:
    """A line for each kind of matrix, the largest first."""
    roles: dict[str, list[TensorEntry]] = defaultdict(list)
    for entry in mix.entries:
        roles[role_of(entry.name) if entry.type != "F32" else "(the rest)"].append(entry)
    sizes = {role: sum(entry.bytes for entry in entries) for role, entries in roles.items()}
    width = max(map(len, roles))
    for role in sorted(roles, key=lambda role: -sizes[role]):
        types = Counter(entry.type for entry in roles[role]).most_common()
        listed = ", ".join(f"{count} {kind}" for kind, count in types)
        yield f"  {role:{width}} {amount(sizes[role]):>9}  {listed}"


def warnings(mix: QuantMix, checkpoint: Checkpoint, imatrix: Imatrix | None) -> Iterator[str]:
    for (asked, given), count in mix.fallbacks.items():
        yield (
            f"{given} stands in for {asked} in {counted(count, 'tensor')} whose rows are no "
            f"multiple of {QUANT_TYPES[asked].block_weights}."
        )
    if mix.recipe.path:
        for number in mix.unused_rules:
            yield f"Rule {number} of the recipe decides no tensor. --dry-run lists their names."
    stored = {name: tensor.type for name, tensor in checkpoint.tensors.items()}
    encoded = [name for name, kind, _ in mix.entries if kind not in (*FLOAT_TYPES, stored[name])]
    if coarse := {stored[name] for name in encoded} - {*FLOAT_TYPES, "Q8_0", "FP8"}:
        yield (
            f"The source is quantised already ({', '.join(sorted(coarse))}), so the errors add up. "
            "For better quality, start from BF16 or Q8_0."
        )
    if any(entry.type == "TQ4_1S" for entry in mix.entries):
        yield "TQ4_1S runs in pintpot and in the TurboQuant fork, but not in llama.cpp itself."
    if checkpoint.path.is_dir() and checkpoint.vocabulary is None:
        yield "The folder has no byte-level BPE tokenizer, so the file will take token ids only."
    if imatrix:
        layered = [name for name in encoded if name.startswith("blk.")]
        if missing := [name for name in layered if not imatrix.find(name)]:
            yield (
                f"The importance matrix lacks {counted(len(missing), 'tensor')}, such as "
                f"{missing[0]}. Their columns count equally."
            )
