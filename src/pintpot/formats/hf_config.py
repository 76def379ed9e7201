"""A Hugging Face config.json, under the keys that llama.cpp's converter writes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pintpot.errors import ModelError
from pintpot.formats.json_file import read_json
from pintpot.formats.safetensors_file import quantised_safetensors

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
        if quantisation := self.values.get("quantization_config"):
            raise quantised_safetensors(path.parent, _quantisation_name(quantisation))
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
        return found

    def _number(self, values: Mapping[str, Any], key: str, default: float | None = None) -> float:
        value = values.get(key, default)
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


def _quantisation_name(section: Any) -> str:
    text = json.dumps(section).upper()
    return next((name for name in ("NVFP4", "FP8", "AWQ", "GPTQ") if name in text), "quantised")
