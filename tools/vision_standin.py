"""Write a vision encoder with random weights, to go with a model from standin.py.

    python tools/vision_standin.py mmproj-F16.gguf --size full --type F16

The language model's width is the encoder's output width.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

FULL = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "out_hidden_size": 2048,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
# Keeps what is awkward in the real one: heads of 72, and rows that are no multiple of 32.
TINY = FULL | {
    "depth": 2,
    "hidden_size": 144,
    "intermediate_size": 208,
    "num_heads": 2,
    "num_position_embeddings": 25,
    "out_hidden_size": 256,
}
SIZES = {"tiny": TINY, "full": FULL}
TYPES = ("F32", "F16", "BF16", "Q8_0")


def shapes(config: dict[str, int]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each module's weight, under Hugging Face's name."""
    width, hidden, patch = (config[f"{key}_size"] for key in ("hidden", "intermediate", "patch"))
    merged = width * config["spatial_merge_size"] ** 2
    yield "patch_embed.proj", (width, 3, 2, patch, patch)
    yield "pos_embed", (config["num_position_embeddings"], width)
    for index in range(config["depth"]):
        yield f"blocks.{index}.norm1", (width,)
        yield f"blocks.{index}.attn.qkv", (3 * width, width)
        yield f"blocks.{index}.attn.proj", (width, width)
        yield f"blocks.{index}.norm2", (width,)
        yield f"blocks.{index}.mlp.linear_fc1", (hidden, width)
        yield f"blocks.{index}.mlp.linear_fc2", (width, hidden)
    yield "merger.norm", (width,)
    yield "merger.linear_fc1", (merged, merged)
    yield "merger.linear_fc2", (config["out_hidden_size"], merged)


def weights(config: dict[str, int], seed: int = 0) -> Iterator[tuple[str, np.ndarray]]:
    """Large enough that each part shows in the result."""
    rng = np.random.default_rng(seed)
    for module, shape in shapes(config):
        noise = rng.standard_normal(shape, np.float32)
        if module == "pos_embed":
            yield "pos_embed.weight", noise
            continue
        gain = 1.5 if module.endswith("qkv") else 1
        values = 1 + 0.2 * noise if len(shape) == 1 else noise * (gain / noise[0].size ** 0.5)
        yield f"{module}.weight", values
        yield f"{module}.bias", 0.3 * rng.standard_normal(shape[0], np.float32)


def write_mmproj(
    path: Path, size: str = "tiny", type: str = "F16", seed: int = 0, **changes: int
) -> Path:
    """`changes` are to the size's config, as in `out_hidden_size=128`."""
    config = SIZES[size] | changes
    writer = gguf.GGUFWriter(path, "clip")
    _add_keys(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, config["depth"])
    merger = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    for name, values in weights(config, seed):
        module, _, part = name.rpartition(".")
        name = f"{merger.get(module) or names.get_name(f'visual.{module}')}.{part}"
        if values.ndim == 5:
            kind = np.float16 if type == "F16" else np.float32
            writer.add_tensor(name, values[:, :, 0].astype(kind))
            writer.add_tensor(f"{name}.1", values[:, :, 1].astype(kind))
        elif values.ndim == 2 and module != "pos_embed":
            whole = type != "Q8_0" or values.shape[1] % 32 == 0
            kind = gguf.GGMLQuantizationType[type if whole else "F16"]
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_keys(writer: gguf.GGUFWriter, config: dict[str, int]) -> None:
    writer.add_type("mmproj")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.QWEN3VL)
    writer.add_vision_use_gelu(True)
    writer.add_vision_block_count(config["depth"])
    writer.add_vision_embedding_length(config["hidden_size"])
    writer.add_vision_feed_forward_length(config["intermediate_size"])
    writer.add_vision_head_count(config["num_heads"])
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_patch_size(config["patch_size"])
    writer.add_vision_image_size(
        round(config["num_position_embeddings"] ** 0.5) * config["patch_size"]
    )
    writer.add_vision_spatial_merge_size(config["spatial_merge_size"])
    writer.add_vision_projection_dim(config["out_hidden_size"])
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_is_deepstack_layers([False] * config["depth"])


def add_to_folder(folder: Path, size: str = "tiny", seed: int = 0, **changes: int) -> Path:
    """Give a safetensors checkpoint that has no encoder the same one, in a shard of its own."""
    from safetensors import safe_open
    from safetensors.numpy import save_file

    config = SIZES[size] | changes
    tensors = {f"model.visual.{name}": values for name, values in weights(config, seed)}
    save_file(tensors, folder / "model_visual.safetensors")
    places = {}
    for shard in folder.glob("*.safetensors"):
        with safe_open(shard, "numpy") as file:
            places |= dict.fromkeys(file.keys(), shard.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"vision_config": config}))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--type", choices=TYPES, default="F16")
    parser.add_argument("--width", type=int, help="the language model's")
    args = parser.parse_args()
    changes = {"out_hidden_size": args.width} if args.width else {}
    write_mmproj(args.path, args.size, args.type, **changes)


if __name__ == "__main__":
    main()
