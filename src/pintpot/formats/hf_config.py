"""A Hugging Face config.json, under the keys that llama.cpp's converter writes."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pintpot.errors import ModelError
from pintpot.formats.json_file import read_json
from pintpot.formats.safetensors_file import unsupported_weights

ARCHITECTURES = {"qwen3_5_moe": "qwen35moe", "qwen3_5": "qwen35", "llama": "llama"}

_COMMON = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_DELTANET = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_DENSE = {"feed_forward_length": "intermediate_size"}
_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_SIZES = {
    "llama": {**_COMMON, **_DENSE, "vocab_size": "vocab_size"},
    "qwen35": {**_COMMON, **_DELTANET, **_DENSE},
    "qwen35moe": {**_COMMON, **_DELTANET, **_EXPERTS},
}


class Config:
    """The text model's settings. Refuses a model that pintpot cannot run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        outer = read_json(path)
        self.values: dict[str, Any] = {**outer, **self._section(outer, "text_config")}
        self._quantisation = self._section(self.values, "quantization_config")
        if scheme := _foreign_scheme(self._quantisation):
            raise unsupported_weights(path.parent, scheme)
        model_type = str(outer.get("model_type")).removesuffix("_text")
        if model_type not in ARCHITECTURES:
            raise ModelError(
                f"{path.parent} has the architecture {model_type!r}, and pintpot runs "
                f"{', '.join(ARCHITECTURES)}. Choose a Qwen3.6 or Qwen3.5 model."
            )
        self.architecture = ARCHITECTURES[model_type]

    def size(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key)
        value = default if value is None else value
        if type(value) is not int or not 0 < value < 1 << 31:
            raise self._bad(key, "a positive whole number")
        return value

    def scale_block(self) -> tuple[int, int]:
        """The rows and columns of FP8 weights that share a scale, where blocks do."""
        stated = re.search(
            r'"(?:weight_block_size|block_structure)": \[([1-9]\d{0,8}), ([1-9]\d{0,8})\]',
            json.dumps(self._quantisation),
        )
        return (int(stated[1]), int(stated[2])) if stated else (128, 128)

    def hyperparameters(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            key: self.size(source) for key, source in _SIZES[self.architecture].items()
        }
        heads = found["attention.head_count"]
        head_size = self.size("head_dim", found["embedding_length"] // heads)
        found |= {
            "attention.head_count_kv": self.size("num_key_value_heads", heads),
            "attention.key_length": head_size,
            "attention.value_length": head_size,
            "attention.layer_norm_rms_epsilon": self._number(self.values, "rms_norm_eps", 1e-6),
            **self._rope(head_size),
        }
        if self.architecture != "llama":
            found |= self._hybrid(found["block_count"])
        return found

    def _hybrid(self, layers: int) -> dict[str, Any]:
        values = self.size("linear_num_value_heads") * self.size("linear_value_head_dim")
        found: dict[str, Any] = {
            "ssm.inner_size": values,
            "full_attention_interval": self.size("full_attention_interval", 4),
        }
        if (kinds := self.values.get("layer_types")) is not None:
            if not isinstance(kinds, list) or len(kinds) != layers:
                raise self._bad("layer_types", f"a list of {layers} names")
            found["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
        return found

    def _rope(self, head_size: int) -> dict[str, Any]:
        # transformers 4 spreads over the top level and rope_scaling what 5 has in rope_parameters.
        rope = self.values | self._section(self.values, "rope_parameters")
        rope |= self._section(self.values, "rope_scaling")
        llama = self.architecture == "llama"
        share = self._number(rope, "partial_rotary_factor", 1.0 if llama else 0.25)
        found: dict[str, Any] = {
            "rope.freq_base": self._number(rope, "rope_theta", 10_000.0),
            "rope.dimension_count": int(head_size * share),
        }
        if not llama:
            sections = rope.get("mrope_section", [11, 11, 10])
            if not isinstance(sections, list) or not all(type(n) is int for n in sections):
                raise self._bad("mrope_section", "a list of whole numbers")
            found["rope.dimension_sections"] = [*sections, 0, 0, 0, 0][:4]
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind not in ("default", "mrope"):
            found["rope.scaling.type"] = kind
        if kind == "linear":
            found["rope.scaling.factor"] = self._number(rope, "factor")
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
        if rope.get("truncate") is False:
            raise self._bad("truncate", "true, as llama.cpp and pintpot take it")
        return {f"rope.scaling.{key}": value for key, value in found.items()}

    def _number(self, values: Mapping[str, Any], key: str, default: float | None = None) -> float:
        value = default if values.get(key) is None else values[key]
        if not isinstance(value, int | float) or not 0 < value < 1e30:
            raise self._bad(key, "a positive number")
        return float(value)

    def _section(self, values: Mapping[str, Any], key: str) -> dict[str, Any]:
        section = values.get(key) or {}
        if not isinstance(section, dict):
            raise self._bad(key, "an object")
        return section

    def _bad(self, key: str, expected: str) -> ModelError:
        return ModelError(f"In {self.path}, {key} must be {expected}. Restore the published file.")


def _foreign_scheme(section: Mapping[str, Any]) -> str | None:
    """Only to refuse a model before its download. The tensors say what each matrix is."""
    method = str(section.get("quant_method", "")).lower()
    if section.get("transform_config"):
        return "rotated (transform_config)"
    if method == "compressed-tensors":
        stated = str(section.get("format"))
        return stated if stated.startswith(("pack", "int", "mx", "marlin")) else None
    if method.startswith("modelopt"):
        stated = str(section.get("quant_algo"))
        return stated if re.search("INT|AWQ|MX", stated) else None
    return None if method in ("", "fp8", "fbgemm_fp8") else method.upper()
