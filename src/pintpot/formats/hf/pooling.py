"""The pooling that a sentence-transformers folder declares, under GGUF's keys."""

from typing import Any

from gguf import PoolingType

from pintpot.formats.hf.config import HfConfig
from pintpot.formats.hf.json_file import read_json

POOLING_CONFIG = "1_Pooling/config.json"

_MODES = {
    "mean": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
    # The older files have a switch for each.
    "mean_tokens": PoolingType.MEAN,
    "cls_token": PoolingType.CLS,
}


def read_pooling(config: HfConfig) -> dict[str, Any]:
    folder = config.path.parent
    if not (stated := read_json(folder / POOLING_CONFIG, optional=True)):
        return {}
    switches = (key for key, on in stated.items() if on and key.startswith("pooling_mode_"))
    modes = stated.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in switches]
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _MODES:
        raise config.unsupported(f"the pooling {mode!r:.40}")
    if any(folder.glob("*_Dense")):
        raise config.unsupported("a dense layer after its pooling")
    found: dict[str, Any] = {"pooling_type": int(_MODES[mode])}
    if config.values.get("is_causal") is False or config.values.get("use_bidirectional_attention"):
        found["attention.causal"] = False
    return found
