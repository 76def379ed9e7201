"""The three published quantised checkpoints: what each does to each module, and sparse copies."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

_EXPERTS = r"(experts\.\d+|shared_expert)\.(gate|up|down)_proj"
_ATTENTION = r"self_attn\.[qkvo]_proj"
_DELTA_NET = r"linear_attn\.(in_proj_qkv|in_proj_z|out_proj)"
_SCHEMES = {
    "fp8": {"fp8 blocks": f"{_EXPERTS}|{_ATTENTION}|{_DELTA_NET}"},
    "redhat": {"nvfp4 packed": f"{_EXPERTS}|{_ATTENTION}"},
    "nvidia": {"nvfp4": f"{_EXPERTS}|lm_head", "fp8": f"{_ATTENTION}|{_DELTA_NET}"},
}
DECLARED = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    "redhat": {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
    "nvidia": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
}

Shape = tuple[int, ...]


def keeps_whole(form: str, name: str) -> bool:
    """Left in BF16, with its experts stacked."""
    return "visual." in name or (name.startswith("mtp.") and form != "fp8")


def scheme_of(form: str, name: str) -> str | None:
    for scheme, modules in {} if keeps_whole(form, name) else _SCHEMES[form].items():
        if re.search(rf"({modules})\.weight$", name):
            return scheme
    return None


def _parts(scheme: str | None, rows: int, columns: int) -> dict[str, tuple[str, Shape]]:
    codes, scales = ("U8", (rows, columns // 2)), ("F8_E4M3", (rows, columns // 16))
    fp8, scalar, one = ("F8_E4M3", (rows, columns)), ("F32", ()), ("F32", (1,))
    if scheme == "fp8 blocks":
        return {"weight": fp8, "weight_scale_inv": ("BF16", (rows // 128, columns // 128))}
    if scheme == "fp8":
        return {"weight": fp8, "weight_scale": scalar, "input_scale": scalar}
    if scheme == "nvfp4":
        whole = {"weight_scale_2": scalar, "input_scale": scalar}
        return {"weight": codes, "weight_scale": scales, **whole}
    whole = {"weight_global_scale": one, "input_global_scale": one}
    return {"weight_packed": codes, "weight_scale": scales, **whole}


def _layer(prefix: str, attends: bool, stacked: bool) -> Iterator[tuple[str, Shape]]:
    shapes = {"input_layernorm": (2048,), "post_attention_layernorm": (2048,)}
    if attends:
        heights = {"q": 8192, "k": 512, "v": 512}
        shapes |= {f"self_attn.{part}_proj": (rows, 2048) for part, rows in heights.items()}
        shapes |= {f"self_attn.{part}_norm": (256,) for part in "qk"}
        shapes["self_attn.o_proj"] = 2048, 4096
    else:
        heights = {"qkv": 8192, "z": 4096, "a": 32, "b": 32}
        shapes |= {f"linear_attn.in_proj_{part}": (rows, 2048) for part, rows in heights.items()}
        rest = {"out_proj": (2048, 4096), "conv1d": (8192, 1, 4), "norm": (128,)}
        shapes |= {f"linear_attn.{part}": shape for part, shape in rest.items()}
        yield from ((f"{prefix}.linear_attn.{part}", (32,)) for part in ("A_log", "dt_bias"))
    shapes |= {"mlp.gate": (256, 2048), "mlp.shared_expert_gate": (1, 2048)}
    for expert in ["shared_expert", *(f"experts.{n}" for n in range(0 if stacked else 256))]:
        shapes |= {f"mlp.{expert}.{part}_proj": (512, 2048) for part in ("gate", "up")}
        shapes[f"mlp.{expert}.down_proj"] = 2048, 512
    if stacked:
        yield f"{prefix}.mlp.experts.gate_up_proj", (256, 1024, 2048)
        yield f"{prefix}.mlp.experts.down_proj", (256, 2048, 512)
    yield from ((f"{prefix}.{name}.weight", shape) for name, shape in shapes.items())


def _text_model(form: str, layers: int) -> Iterator[tuple[str, Shape]]:
    text = "model.language_model"
    yield from ((f"{name}.weight", (248_320, 2048)) for name in (f"{text}.embed_tokens", "lm_head"))
    norms = f"{text}.norm", "mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
    yield from ((f"{name}.weight", (2048,)) for name in norms)
    yield "mtp.fc.weight", (2048, 4096)
    for layer in range(layers):
        yield from _layer(f"{text}.layers.{layer}", layer % 4 == 3, stacked=False)
    yield from _layer("mtp.layers.0", True, keeps_whole(form, "mtp."))


def write_sparse_folder(folder: Path, form: str, layers: int = 40) -> Path:
    """Qwen3.6-35B-A3B less its vision encoder and tokenizer, in a sparse file of zeros."""
    header, end = {}, 0
    for name, shape in _text_model(form, layers):
        parts = {name: ("BF16", shape)}
        if scheme := scheme_of(form, name):
            module = name.removesuffix("weight")
            parts = {module + part: each for part, each in _parts(scheme, *shape).items()}
        for part, (dtype, sizes) in parts.items():
            begin, end = end, end + math.prod(sizes) * {"F32": 4, "BF16": 2}.get(dtype, 1)
            header[part] = {"dtype": dtype, "shape": sizes, "data_offsets": (begin, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    sizes = {
        "num_hidden_layers": layers, "max_position_embeddings": 262_144, "hidden_size": 2048,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "rope_theta": 1e7,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }  # fmt: skip
    config = {"model_type": "qwen3_5_moe", "text_config": sizes}
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": DECLARED[form]})
    )
    return folder
