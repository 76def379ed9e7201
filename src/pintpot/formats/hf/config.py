"""A Hugging Face config.json, under the keys that llama.cpp's converter writes."""

import copy
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pintpot.errors import ModelError
from pintpot.formats.files import unsupported
from pintpot.formats.hf.json_file import read_json
from pintpot.formats.hf.safetensors_file import unsupported_weights


class HfConfig:
    """The text model's settings. Refuses weights that pintpot cannot read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        outer = read_json(path)
        self.values: dict[str, Any] = {**outer, **self._section(outer, "text_config")}
        self._quantisation = self._section(self.values, "quantization_config")
        if isinstance(mlx := self.values.get("quantization"), dict) and "bits" in mlx:
            raise unsupported_weights(path.parent, "MLX")
        if scheme := _unsupported_scheme(self._quantisation):
            raise unsupported_weights(path.parent, scheme)
        self.model_type = str(outer.get("model_type")).removesuffix("_text")

    def size(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key)
        value = default if value is None else value
        if type(value) is not int or not 0 < value < 1 << 31:
            raise self.bad(key, "a positive whole number")
        return value

    def sizes(self, **sources: str) -> dict[str, int]:
        """Each argument maps a GGUF key to the config.json key that has its value."""
        return {key: self.size(source) for key, source in sources.items()}

    def number(self, key: str, default: float | None = None) -> float:
        return self._number(self.values, key, default)

    def inner(self, *keys: str) -> "HfConfig":
        """The settings in a nested object, which has none if it is absent."""
        inner = copy.copy(self)
        for key in keys:
            inner.values = self._section(inner.values, key)
        return inner

    def per_layer(self, key: str) -> list[Any] | None:
        listed, layers = self.values.get(key), self.size("num_hidden_layers")
        if listed is not None and (not isinstance(listed, list) or len(listed) != layers):
            raise self.bad(key, f"a list with an entry for each of the {layers} layers")
        return listed

    def scale_block(self) -> tuple[int, int]:
        """The rows and columns of a block that shares one scale, in block-wise FP8."""
        stated = re.search(
            r'"(?:weight_block_size|block_structure)": \[([1-9]\d{0,8}), ([1-9]\d{0,8})\]',
            json.dumps(self._quantisation),
        )
        return (int(stated[1]), int(stated[2])) if stated else (128, 128)

    def decoder(self, rotary_share: float = 1.0, rounded_ramp: bool = True) -> dict[str, Any]:
        """The keys that all families share. `rotary_share` is the default partial_rotary_factor.

        `rounded_ramp` is whether the family's YaRN truncates, which GGUF has no key for.
        """
        if (activation := self.values.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise self.unsupported(f"the activation {activation!s:.40}")
        hidden, heads = self.size("hidden_size"), self.size("num_attention_heads")
        head_size = self.size("head_dim", hidden // heads)
        return {
            **self.sizes(block_count="num_hidden_layers", context_length="max_position_embeddings"),
            "embedding_length": hidden,
            "attention.head_count": heads,
            "attention.head_count_kv": self.size("num_key_value_heads", heads),
            "attention.key_length": head_size,
            "attention.value_length": head_size,
            "attention.layer_norm_rms_epsilon": self.number("rms_norm_eps", 1e-6),
            **self._rope(head_size, rotary_share, rounded_ramp),
        }

    @property
    def rope(self) -> dict[str, Any]:
        # transformers 5 has these in rope_parameters; 4 has them at the top and in rope_scaling.
        rope = self.values | self._section(self.values, "rope_parameters")
        return rope | self._section(self.values, "rope_scaling")

    def _rope(self, head_size: int, usual_share: float, rounded_ramp: bool) -> dict[str, Any]:
        rope = self.rope
        share = self._number(rope, "partial_rotary_factor", usual_share)
        found: dict[str, Any] = {
            "rope.freq_base": self._number(rope, "rope_theta", 10_000.0),
            "rope.dimension_count": int(head_size * share),
        }
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind not in ("default", "mrope"):
            found["rope.scaling.type"] = kind
        if kind == "linear":
            found["rope.scaling.factor"] = self._number(rope, "factor")
        if kind == "yarn" and (rope.get("truncate") is not False) != rounded_ramp:
            raise self.bad("truncate", f"{json.dumps(rounded_ramp)}, as pintpot takes it")
        return found | self._yarn(rope) if kind == "yarn" else found

    def _yarn(self, rope: Mapping[str, Any]) -> dict[str, Any]:
        length = self.size("max_position_embeddings")
        original = int(self._number(rope, "original_max_position_embeddings", length))
        factor = self._number(rope, "factor", length / max(original, 1))
        found = {"factor": factor, "original_context_length": original}
        for key in ("beta_fast", "beta_slow"):
            if rope.get(key):
                found[f"yarn_{key}"] = self._number(rope, key)

        def gain(strength: float) -> float:
            return 1 + 0.1 * strength * math.log(max(factor, 1))

        # GGUF's number multiplies the usual gain, where transformers' numbers replace it.
        if rope.get("attention_factor") is not None:
            found["attn_factor"] = self._number(rope, "attention_factor") / gain(1)
        elif rope.get("mscale") and rope.get("mscale_all_dim"):
            ratio = gain(self._number(rope, "mscale")) / gain(self._number(rope, "mscale_all_dim"))
            found["attn_factor"] = ratio / gain(1)
        return {f"rope.scaling.{key}": value for key, value in found.items()}

    def _number(self, values: Mapping[str, Any], key: str, default: float | None = None) -> float:
        value = default if values.get(key) is None else values[key]
        if not isinstance(value, int | float) or not 0 < value < 1e30:
            raise self.bad(key, "a positive number")
        return float(value)

    def _section(self, values: Mapping[str, Any], key: str) -> dict[str, Any]:
        section = values.get(key) or {}
        if not isinstance(section, dict):
            raise self.bad(key, "an object")
        return section

    def bad(self, key: str, expected: str) -> ModelError:
        return ModelError(f"In {self.path}, {key} must be {expected}. Restore the published file.")

    def unsupported(self, feature: str) -> ModelError:
        return unsupported(self.path.parent, feature)


def _unsupported_scheme(section: Mapping[str, Any]) -> str | None:
    """Used only to refuse a model before downloading it. Loading goes by the tensors alone."""
    method = str(section.get("quant_method", "")).lower()
    if section.get("transform_config"):
        return "rotated (transform_config)"
    if not method and {"bits", "group_size"} <= section.keys():
        return "MLX"
    if method == "compressed-tensors":
        stated = str(section.get("format"))
        return stated if stated.startswith(("pack", "int", "mx", "marlin")) else None
    if method.startswith("modelopt"):
        stated = str(section.get("quant_algo"))
        return stated if re.search("INT|AWQ|MX", stated) else None
    return None if method in ("", "fp8", "fbgemm_fp8", "mxfp4") else method.upper()
