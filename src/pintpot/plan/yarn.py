"""A context past the model's own length: the RoPE options, laid over what its file says."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from pintpot.core.ops import Model
from pintpot.formats.checkpoint import Checkpoint
from pintpot.loader import load_model
from pintpot.options.declared import Options, RopeOptions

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


class Scaled(NamedTuple):
    rope: RopeOptions  # with YaRN switched on, if -c needs it
    hyperparameters: dict[str, Any]  # to lay over the file's
    checkpoint: Checkpoint
    model: Model
    max_context: int
    notices: list[str]


def scale_rope(options: Options, checkpoint: Checkpoint, model: Model) -> Scaled:
    """The makers' limit yields only to the file, or to a --rope-scale and a -c that pass it."""
    rope, notices = _choose_rope(options, checkpoint, model)
    laid = rope_hyperparameters(rope, checkpoint)
    scaled = checkpoint.with_hyperparameters(laid)
    longer = load_model(scaled) if laid else model
    insisted = options.fit.ctx_size if options.rope.rope_scale else None
    longest = min(longer.context_length, max(MOST_TOKENS, model.context_length, insisted or 0))
    return Scaled(rope, laid, scaled, longer, longest, notices)


def _choose_rope(
    options: Options, checkpoint: Checkpoint, model: Model
) -> tuple[RopeOptions, list[str]]:
    """With YaRN switched on if -c needs it, and what to tell the user."""
    given = options.rope
    kind, length = _kind(given, checkpoint), _original_length(given, checkpoint)
    asked, file_scales = options.fit.ctx_size or 0, _stated_factor(checkpoint) > 1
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
            if asked <= length * (options.fit.parallel or 1):
                notice += (
                    f" Unlike llama-server's, -c is not divided by -np: -c {length} lets any "
                    "request use the model's own length, with no YaRN."
                )
            if options.disk_cache.slot_save_path:
                notice += " Prompts saved without YaRN need --rope-scaling none to be reused."
            chosen = replace(given, rope_scaling="yarn", rope_scale=factor, yarn_orig_ctx=length)
            return chosen, [notice]
    is_scaled = (given.rope_scale or _stated_factor(checkpoint)) > 1
    tuned = any(getattr(given, name) is not None for name in _KEYS if name.startswith("yarn"))
    if (tuned or given.rope_scaling == "yarn") and not (kind == "yarn" and is_scaled):
        return given, [
            "YaRN is off, so its flags do nothing. Add --rope-scaling yarn and --rope-scale, or a "
            "-c past the model's own length."
        ]
    return given, []


def rope_hyperparameters(rope: RopeOptions, checkpoint: Checkpoint) -> dict[str, Any]:
    """A cache on disk is named after these values, so flags that have no effect change none."""
    stated, laid = checkpoint.hyperparameters, _scaling(rope, checkpoint)
    if rope.rope_freq_base and rope.rope_freq_base != stated.get("rope.freq_base"):
        laid["rope.freq_base"] = float(rope.rope_freq_base)
    return laid


def _scaling(rope: RopeOptions, checkpoint: Checkpoint) -> dict[str, Any]:
    laid: dict[str, Any] = {}
    for name, key in _KEYS.items():
        if (value := getattr(rope, name)) is not None:
            laid[key] = value if name in ("rope_scaling", "yarn_orig_ctx") else float(value)
    if not laid or (_stated_factor(checkpoint) == 1 and not rope.is_scaled):
        return {}
    kind, length = _kind(rope, checkpoint), _original_length(rope, checkpoint)
    if kind == "yarn" and rope.yarn_ext_factor == 0:  # no dimension keeps its speed
        laid["rope.scaling.type"] = "linear"
    if kind != "none" and rope.rope_scale:
        laid.setdefault("rope.scaling.type", kind)
        laid["rope.scaling.original_context_length"] = length
        laid["context_length"] = int(length * rope.rope_scale)
    elif kind == "none":
        laid["context_length"] = length
    return laid


def _kind(rope: RopeOptions, checkpoint: Checkpoint) -> str:
    stated = str(checkpoint.hyperparameters.get("rope.scaling.type", "linear"))
    return rope.rope_scaling or (stated if stated == "yarn" else "linear")


def _stated_factor(checkpoint: Checkpoint) -> float:
    stated = checkpoint.hyperparameters
    if stated.get("rope.scaling.type") in ("none", "default"):
        return 1
    return float(stated.get("rope.scaling.factor") or 1)


def _original_length(rope: RopeOptions, checkpoint: Checkpoint) -> int:
    stated = checkpoint.hyperparameters
    original = _stated_factor(checkpoint) > 1 and stated.get("rope.scaling.original_context_length")
    return int(rope.yarn_orig_ctx or original or stated["context_length"])
