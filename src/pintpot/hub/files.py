"""Choosing which of a repository's files make up the model that was asked for."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import PurePath

from pintpot.errors import ModelError
from pintpot.formats.gguf.reader import SHARD_NAME

DEFAULT_QUANT = "Q4_K_M"  # as llama.cpp's -hf

_COMPANION = re.compile(r"mmproj|(^|/)imatrix[^/]*$|[-._]imatrix\.gguf$", re.IGNORECASE)
_DRAFT = re.compile(r"(^|/)(mtp|dflash|dspark|eagle3)-[^/]*\.gguf$", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(UD-)?(I?Q\d|BF16|F16|F32|MXFP4|NVFP4|TQ\d)[A-Z0-9_]*$", re.IGNORECASE
)
_BESIDE_WEIGHTS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "model.safetensors.index.json",
    "1_Pooling/config.json",
    "2_Dense/config.json",  # so that the model is refused, and not run without that layer
)


def choose_files(repo: str, names: Collection[str], quant: str | None) -> list[str]:
    """A GGUF's shards in order, or else config.json and the rest of a safetensors folder."""
    weights = sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)
    has_folder = bool(weights) and "config.json" in names
    if quant is None and has_folder:
        slow = ("vocab.json", "merges.txt", "added_tokens.json")
        tokenizer = ("tokenizer.json",) if "tokenizer.json" in names else slow
        return [name for name in (*_BESIDE_WEIGHTS, *tokenizer) if name in names] + weights
    models = _gguf_models(names)
    if not models and not has_folder and any(map(_DRAFT.search, names)):
        raise ModelError(
            f"{repo} holds only drafts for speculation, which run beside a model. Give -m the "
            "model's own repository."
        )
    if not models:
        fix = f"Leave out :{quant} to use its safetensors." if has_folder else "Check the name."
        raise ModelError(f"{repo} has no GGUF model{'' if quant else ' or safetensors'}. {fix}")
    if quant is None and len(models) == 1:
        return next(iter(models.values()))
    matches = _matches(models, quant or DEFAULT_QUANT)
    if len(matches) == 1:
        return models[matches[0]]
    labels = sorted(_labels(matches or list(models)))
    raise ModelError(
        f"{repo} has {'several files for' if matches else 'no'} {quant or DEFAULT_QUANT}. "
        f"Choose one, as in {repo}:{labels[0]}, from: {', '.join(labels)}."
    )


def list_quants(names: Collection[str]) -> dict[str, list[str]]:
    """Each GGUF model's files, by the QUANT that asks for it."""
    models = _gguf_models(names)
    return dict(zip(_labels(list(models)), models.values(), strict=True))


def own_quants(names: Collection[str]) -> dict[str, list[str]]:
    """Like `list_quants`, for only some of a repository: no QUANT is short for another file."""
    models = _gguf_models(names)
    short = [quant_in(_base(stem)) or _base(stem) for stem in models]
    return dict(
        zip(short if len(set(short)) == len(short) else models, models.values(), strict=True)
    )


def quant_in(name: str) -> str | None:
    """The quant that a name ends with, such as UD-IQ4_XS."""
    return quant[0] if (quant := _QUANT.search(name)) else None


def is_companion(name: str) -> bool:
    """Whether a file is named as one that goes with a model: an encoder, a draft or an imatrix."""
    return bool(_COMPANION.search(name) or _DRAFT.search(name))


def is_mmproj_file(name: str) -> bool:
    base = PurePath(name).name.lower()
    return "mmproj" in base and base.endswith(".gguf") and not base.startswith(".")


def is_mtp_file(name: str) -> bool:
    base = PurePath(name).name.lower()
    return base.startswith("mtp-") and base.endswith(".gguf") and not SHARD_NAME.fullmatch(base)


def quant_bits(name: str) -> int | None:
    """The bits per weight that a file's name states: 4 for Q4_K_M, 16 for BF16."""
    quant = _QUANT.search(PurePath(name).stem)
    return int(re.sub(r"\D", "", quant[2])) if quant else None


def _gguf_models(names: Collection[str]) -> dict[str, list[str]]:
    """Each model's files, by their path less shard number and extension."""
    models = defaultdict(list)
    for name in sorted(names):
        if name.lower().endswith(".gguf") and not is_companion(name):
            shard = SHARD_NAME.fullmatch(name)
            models[shard["stem"] if shard else name[: -len(".gguf")]].append(name)
    # A model published both whole and split is taken whole.
    return {
        stem: [name for name in files if not SHARD_NAME.fullmatch(name)] or files
        for stem, files in models.items()
    }


def _matches(stems: Collection[str], quant: str) -> list[str]:
    wanted = re.escape(quant.lower().removesuffix(".gguf"))
    for pattern in (rf"(^|[-._/]){wanted}$", rf"(^|[-._/]){wanted}[-./]"):
        if found := [stem for stem in stems if re.search(pattern, stem.lower())]:
            # NAME-Q4_K_M wins over NAME-UD-Q4_K_M, which has a longer name to be asked by.
            heads = {stem: re.split(pattern, _base(stem).lower())[0] for stem in found}
            shortest = min(heads.values(), key=len)
            if all(head.startswith(shortest) for head in heads.values()):
                return [stem for stem in found if heads[stem] == shortest]
            return found
    return []


def _labels(stems: list[str]) -> list[str]:
    """The shortest names that tell these models apart."""
    bases = [_base(stem) for stem in stems]
    shared = os.path.commonprefix(bases).rfind("-") + 1  # noqa: RUF071 (names, not paths)
    short = [quant_in(base) or base[shared:] for base in bases]
    return short if len(set(short)) == len(short) else stems


def _base(stem: str) -> str:
    return stem.rpartition("/")[2]
