"""Readers for how other servers ask for speculation, a longer context and images."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pintpot.migrate.flags import translate
from pintpot.options import values
from pintpot.options.flag import NOT_NEEDED, REFUSED, UNSUPPORTED, Outcome, declined

PIXELS_PER_TOKEN = 32 * 32  # of Qwen3.6's encoder, after it merges its patches

_Keys = Mapping[str, tuple[str, Callable[[str], Any]]]
_NO_DRAFT_MODEL = "pintpot drafts from the MTP layer and from n-grams, with no second model"
_OTHER_DRAFTERS = re.compile(
    r"draft|eagle|medusa|mlp|dflash|dspark|lookahead|recycle|custom_class|extract_hidden"
)
ROPE_KEYS: _Keys = {
    "factor": ("rope_scale", values.number),
    "rope_theta": ("rope_freq_base", values.number),
    "original_max_position_embeddings": ("yarn_orig_ctx", values.whole),
    "beta_fast": ("yarn_beta_fast", values.number),
    "beta_slow": ("yarn_beta_slow", values.number),
    "attn_factor": ("yarn_attn_factor", values.number),
}
# The model's own values, which its makers' example repeats.
_REPEATED = ("mrope_interleaved", "mrope_section", "partial_rotary_factor")


def spec_type(text: str) -> Outcome:
    """llama-server takes a list of drafters, and ik_llama.cpp options, as in mtp:n_max=4."""
    names, _, options = text.lower().partition(":")
    sources = {_source(name.strip()) for name in names.split(",")}
    remark = f"{UNSUPPORTED}: {_NO_DRAFT_MODEL}" if None in sources else ""
    wanted = sources - {None, "none"} or sources - {None}
    found: dict[str, Any] = {}
    if wanted:
        found["spec_type"] = wanted.pop() if len(wanted) == 1 else "auto"
    for limit, count in re.findall(r"\bn_(max|min)=([^,]*)", options):
        found[f"spec_draft_n_{limit}"] = values.at_least(0)(count)
    return Outcome(found, remark)


def _source(name: str) -> str | None:
    if name in ("auto", "none"):
        return name
    if "mtp" in name:
        return "mtp"
    if name.startswith(("ngram", "suffix", "copyspec", "[ngram")):
        return "ngram"
    if _OTHER_DRAFTERS.match(name):
        return None
    raise values.WrongValueError("auto, none, ngram or mtp")


def draft_model(text: str) -> str | Outcome:
    """llama-server takes any kind of draft here. An MTP layer says so in its path."""
    if "mtp" in text.lower():
        return values.text(text)
    return declined(UNSUPPORTED, _NO_DRAFT_MODEL)


def mtp(text: str) -> str:
    return "mtp" if values.switch(text) else "none"


def no_mtp(text: str) -> str:
    return "none" if values.switch(text) else "mtp"


def spec_default(text: str) -> str:
    return "auto" if values.switch(text) else "none"


def speculative_config(text: str) -> Outcome:
    config = values.json_object(text)
    if "method" not in config and config.get("model", "[ngram]") not in ("ngram", "[ngram]"):
        return declined(UNSUPPORTED, _NO_DRAFT_MODEL)
    method = config.get("method", config.get("model"))
    found, remark = Outcome({}) if method is None else spec_type(str(method))
    if "num_speculative_tokens" in config:
        most = values.at_least(0)(str(config["num_speculative_tokens"]))
        found = {**found, "spec_draft_n_max": most}
    others = ", ".join(sorted(config.keys() - {"method", "model", "num_speculative_tokens"}))
    return Outcome(found, remark or (others and f"{NOT_NEEDED}: {others}: pintpot tunes drafting"))


def rope_scaling(text: str) -> str | Outcome:
    """vLLM takes JSON here."""
    if text.lstrip().startswith("{"):
        return _rope(values.json_object(text))
    return values.one_of("none", "linear", "yarn")(text)


def rope_freq_scale(text: str) -> float:
    if not 1e-6 <= (scale := values.number(text)) <= 1 and scale:
        raise values.WrongValueError("a number above 0 and at most 1, such as 0.25")
    return scale and 1 / scale


def hf_overrides(text: str) -> Outcome:
    config = values.json_object(text)
    if isinstance(config.get("text_config"), dict):
        config |= config.pop("text_config")
    for name in ("rope_parameters", "rope_scaling"):
        if isinstance(config.get(name), dict):
            config |= config.pop(name)
    config.pop("max_position_embeddings", None)  # -c alone sets the length
    if others := sorted(config.keys() - {*ROPE_KEYS, *_REPEATED, "rope_type", "type"}):
        return declined(REFUSED, f"pintpot cannot change the model's {', '.join(others)}")
    return _rope(config)


def _rope(config: dict[str, Any]) -> Outcome:
    kind = config.pop("rope_type", config.pop("type", None))
    found, remark = _known({k: v for k, v in config.items() if k not in _REPEATED}, ROPE_KEYS)
    if kind in ("yarn", "linear", "default"):
        found = {"rope_scaling": "none" if kind == "default" else kind, **found}
    elif kind is not None:
        return declined(UNSUPPORTED, "RoPE can be scaled by yarn or linear only")
    return Outcome(found, remark)


def mmproj_url(text: str) -> str | Outcome:
    found = translate.model_url(text)
    if isinstance(found, Outcome):
        return declined(UNSUPPORTED, "pintpot downloads from Hugging Face only; see --mmproj")
    return found


def mmproj_device(text: str) -> bool | Outcome:
    if text.lower() in ("none", "cpu"):
        return True
    return declined(NOT_NEEDED, "the plan chooses the vision encoder's GPU")


def limit_per_prompt(text: str) -> bool | Outcome:
    if re.search(r"""image\W{0,4}[:=]\s*(\{\W*count\W+)?0\b""", text):
        return True
    return declined(NOT_NEEDED, "a prompt may hold as many images as fit in the context")


def processor_kwargs(text: str) -> Outcome:
    def tokens(pixels: str) -> int:
        return max(values.at_least(1)(pixels) // PIXELS_PER_TOKEN, 1)

    config = values.json_object(text)
    if isinstance(config.get("size"), dict):
        config |= config.pop("size")
    least, most = ("image_min_tokens", tokens), ("image_max_tokens", tokens)
    keys = {"min_pixels": least, "shortest_edge": least, "max_pixels": most, "longest_edge": most}
    return _known(config, keys)


def _known(config: Mapping[str, Any], keys: _Keys) -> Outcome:
    found = {key: read(str(config[name])) for name, (key, read) in keys.items() if name in config}
    unknown = ", ".join(name for name in config if name not in keys)
    return Outcome(found, unknown and f"{UNSUPPORTED}: {unknown}")
