"""A context past the model's own length: the RoPE settings, laid over what its file says."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from pintpot.core.ops import Model
from pintpot.formats.checkpoint import Checkpoint
from pintpot.models import load_model
from pintpot.settings import Settings

# As far as Qwen's makers vouch for.
MOST_FACTOR = 4
MOST_TOKENS = 1_010_000
FACTOR_STEP = 0.25  # so that nearby values of -c share a cache on disk

_KEYS = {
    "rope_scaling": "rope.scaling.type",
    "rope_scale": "rope.scaling.factor",
    "yarn_orig_ctx": "rope.scaling.original_context_length",
    "yarn_ext_factor": "rope.scaling.yarn_ext_factor",
    "yarn_attn_factor": "rope.scaling.attn_factor",
    "yarn_beta_fast": "rope.scaling.yarn_beta_fast",
    "yarn_beta_slow": "rope.scaling.yarn_beta_slow",
}


class Stretched(NamedTuple):
    settings: Settings  # with YaRN switched on, if -c needs it
    checkpoint: Checkpoint
    model: Model
    longest: int  # context
    notices: list[str]


def stretch(given: Settings, checkpoint: Checkpoint, model: Model) -> Stretched:
    """The makers' limit yields only to the file, or to a --rope-scale and a -c that pass it."""
    settings, notices = _choose_rope(given, checkpoint, model)
    stretched = with_rope(settings, checkpoint)
    longer = model if stretched is checkpoint else load_model(stretched)
    insisted = given.ctx_size if given.rope_scale else None
    longest = min(longer.context_length, max(MOST_TOKENS, model.context_length, insisted or 0))
    return Stretched(settings, stretched, longer, longest, notices)


def _choose_rope(
    given: Settings, checkpoint: Checkpoint, model: Model
) -> tuple[Settings, list[str]]:
    """The settings, with YaRN switched on if -c needs it, and what to tell the user."""
    kind, length = _kind(given, checkpoint), _original_length(given, checkpoint)
    asked, file_scales = given.ctx_size or 0, _stated_factor(checkpoint) > 1
    is_free = given.rope_scaling is None and not file_scales
    reach = model.context_length if kind == "yarn" and file_scales else length
    wants_more = asked > (model.context_length if is_free else reach)
    if wants_more and given.rope_scale is None and (is_free or kind == "yarn"):
        factor = min(math.ceil(asked / length / FACTOR_STEP) * FACTOR_STEP, MOST_FACTOR)
        if factor > _stated_factor(checkpoint):
            notice = (
                f"-c {asked} is more than this model's own {length:,} tokens, so YaRN is on, with "
                f"a factor of {factor:g}. It can make answers to short prompts a little worse."
            )
            if asked <= length * (given.parallel or 1):
                notice += (
                    f" Unlike llama-server's, -c is not divided by -np: -c {length} lets any "
                    "request use the model's own length, with no YaRN."
                )
            if given.slot_save_path:
                notice += " Prompts saved without YaRN need --rope-scaling none to be reused."
            chosen = replace(given, rope_scaling="yarn", rope_scale=factor, yarn_orig_ctx=length)
            return chosen, [notice]
    is_stretched = (given.rope_scale or _stated_factor(checkpoint)) > 1
    tuned = any(getattr(given, name) is not None for name in _KEYS if name.startswith("yarn"))
    if (tuned or given.rope_scaling == "yarn") and not (kind == "yarn" and is_stretched):
        return given, [
            "YaRN is off, so its flags do nothing. Add --rope-scaling yarn and --rope-scale, or a "
            "-c past the model's own length."
        ]
    return given, []


def with_rope(settings: Settings, checkpoint: Checkpoint) -> Checkpoint:
    """A cache on disk is named after these values, so flags that have no effect change none."""
    stated, laid = checkpoint.hyperparameters, _scaling(settings, checkpoint)
    if settings.rope_freq_base and settings.rope_freq_base != stated.get("rope.freq_base"):
        laid["rope.freq_base"] = float(settings.rope_freq_base)
    return replace(checkpoint, hyperparameters={**stated, **laid}) if laid else checkpoint


def _scaling(settings: Settings, checkpoint: Checkpoint) -> dict[str, Any]:
    laid: dict[str, Any] = {}
    for name, key in _KEYS.items():
        if (value := getattr(settings, name)) is not None:
            laid[key] = value if name in ("rope_scaling", "yarn_orig_ctx") else float(value)
    if not laid or (_stated_factor(checkpoint) == 1 and not is_scaled(settings)):
        return {}
    kind, length = _kind(settings, checkpoint), _original_length(settings, checkpoint)
    if kind == "yarn" and settings.yarn_ext_factor == 0:  # no dimension keeps its speed
        laid["rope.scaling.type"] = "linear"
    if kind != "none" and settings.rope_scale:
        laid.setdefault("rope.scaling.type", kind)
        laid["rope.scaling.original_context_length"] = length
        laid["context_length"] = int(length * settings.rope_scale)
    elif kind == "none":
        laid["context_length"] = length
    return laid


def is_scaled(settings: Settings) -> bool:
    """By the settings, whatever the file says."""
    return (settings.rope_scale or 1) > 1 and settings.rope_scaling != "none"


def _kind(settings: Settings, checkpoint: Checkpoint) -> str:
    stated = str(checkpoint.hyperparameters.get("rope.scaling.type", "linear"))
    return settings.rope_scaling or (stated if stated == "yarn" else "linear")


def _stated_factor(checkpoint: Checkpoint) -> float:
    stated = checkpoint.hyperparameters
    if stated.get("rope.scaling.type") in ("none", "default"):
        return 1
    return float(stated.get("rope.scaling.factor") or 1)


def _original_length(settings: Settings, checkpoint: Checkpoint) -> int:
    stated = checkpoint.hyperparameters
    original = _stated_factor(checkpoint) > 1 and stated.get("rope.scaling.original_context_length")
    return int(settings.yarn_orig_ctx or original or stated["context_length"])
