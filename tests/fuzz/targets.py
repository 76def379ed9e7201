"""For each of our parsers: inputs to start from, and what must hold whatever the bytes are."""

import json
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from pintpot.backends import cpu
from pintpot.chat import ChatTemplate, Tokenizer
from pintpot.chat.calls import join_calls
from pintpot.core.config import EngineConfig
from pintpot.core.step import Capacity
from pintpot.engine import Engine
from pintpot.engine.prefix_cache import files
from pintpot.engine.prefix_cache.folder import folder_name, open_folder
from pintpot.errors import PintpotError, SettingsError
from pintpot.formats.quants import QUANT_TYPES
from pintpot.loader import load_model, open_checkpoint
from pintpot.migrate.importer import import_text
from tests.chat import test_calls as calls
from tests.engine.prefix_cache.test_stored_format import PROMPT, SAVED
from tests.formats.gguf.test_damage import CASES, VALID
from tests.support.driver import alone, assert_no_leaks, capacity_for, greedy
from tests.support.hash_backend import HashBackend
from tests.support.model_files import hf_folder
from tools import standin

DATA_BYTES = 1 << 20  # of zeros after a header, so that its tensors can exist
LAUNCH_FILES = sorted((Path(__file__).parents[1] / "migrate" / "files").glob("[a-z]*"))
SMALLEST = standin.Shape(
    layers=4,
    hidden=32,
    vocab=8,
    heads=2,
    kv_heads=1,
    head_dim=64,
    key_heads=1,
    value_heads=2,
    state=32,
    experts=2,
    experts_used=1,
    ffn=32,
)


class Target(NamedTuple):
    seeds: Callable[[Path], Iterable[bytes]]
    check: Callable[[bytes, Path], bool]  # whether the input was accepted; both get a spare folder


def replaced(path, data, zeros=0):
    path.unlink(missing_ok=True)  # the last one may still be mapped
    with path.open("wb") as file:
        file.write(data)
        file.truncate(len(data) + zeros)
    return path


def opens_or_is_refused(path):
    try:
        checkpoint = open_checkpoint(path)
    except PintpotError:
        return False
    for tensor in checkpoint.tensors.values():
        row_bytes = QUANT_TYPES[tensor.type].row_bytes(tensor.shape[-1])
        assert tensor.data.shape == (*tensor.shape[:-1], row_bytes)
    with suppress(PintpotError):
        cpu.measure(load_model(checkpoint), Capacity(1, 1, 8, 1, 1), 1)
    with suppress(PintpotError):
        if checkpoint.vocabulary:
            tokenizer = Tokenizer(checkpoint.vocabulary, len(checkpoint.vocabulary.tokens))
            tokenizer.encode("ab <|im_end|>")
            ChatTemplate(checkpoint.chat_template, tokenizer)
    return True


def gguf_seeds(folder):
    with (
        mock.patch.dict(standin.SIZES, smallest=SMALLEST),
        mock.patch.object(standin, "add_tokenizer"),
    ):
        whole = standin.write(folder / "seed.gguf", "smallest", "q8_0", sparse=True).read_bytes()
    return [VALID, whole.rstrip(b"\0"), *(case for case in CASES.values() if len(case) < 999)]


def check_gguf(data, folder):
    return opens_or_is_refused(replaced(folder / "model.gguf", data, DATA_BYTES))


def safetensors_seeds(folder):
    shapes = {"self_attn.o_proj": (64, 64), "mlp.down_proj": (64, 32), "input_layernorm": (64,)}
    shapes |= {"mlp.gate_proj": (32, 64), "mlp.up_proj": (32, 64)}
    shapes |= {"post_attention_layernorm": (64,)}
    named = {f"model.layers.0.{name}.weight": shape for name, shape in shapes.items()}
    tensors = hf_folder.llama_tensors() | hf_folder.random_tensors(named)
    whole = (
        hf_folder.write_folder(folder / "seed", tensors=tensors) / "model.safetensors"
    ).read_bytes()
    header = whole[8 : 8 + int.from_bytes(whole[:8], "little")]
    fp8 = header.replace(b'"F32","shape":[64,32]', b'"F8_E4M3","shape":[64,128]')
    quantised = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    yarn = {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32}}
    for tensors, more in ((header, {}), (header, yarn), (fp8, quantised)):
        texts = hf_folder.LLAMA | more, hf_folder.TOKENIZER
        yield b"\0".join([tensors, *(json.dumps(each).encode() for each in texts)])


def check_safetensors(data, folder):
    header, config, tokenizer, *_ = *data.split(b"\0"), b"", b""
    replaced(folder / "model.safetensors", len(header).to_bytes(8, "little") + header, DATA_BYTES)
    replaced(folder / "config.json", config)
    replaced(folder / "tokenizer.json", tokenizer)
    return opens_or_is_refused(folder)


def launch_seeds(_):
    return [path.name.encode() + b"\n" + path.read_bytes() for path in LAUNCH_FILES]


def check_launch(data, _):
    name, _, text = data.decode(errors="replace").partition("\n")
    try:
        imported = import_text(text, name)
    except SettingsError:
        return False
    json.dumps(vars(imported), allow_nan=False)
    assert imported.command.count("\n") == 1 or any(
        "\n" in str(v) for v in imported.settings.values()
    )
    return True


def output_seeds(_):
    return [bytes([i, 3]) + case["text"].encode() for i, case in enumerate(calls.CASES)]


def check_output(data, _):
    """However it is cut into tokens, it parses alike, and every finished call is JSON."""
    choice, size, text = *data.ljust(2, b"\0")[:2], data[2:]
    case = calls.CASES[choice % len(calls.CASES)]
    options = case["tools"], case["thinking"], choice < 128
    size = size % 9 + 1
    whole = calls.stream([text], *options)
    cut = calls.stream([text[at : at + size] for at in range(0, len(text), size)], *options)
    assert calls.output_of(cut) == calls.output_of(whole)
    joined = [join_calls(calls.pieces_of(deltas)) for deltas in (cut, whole)]
    assert [c.arguments for c in joined[0]] == [c.arguments for c in joined[1]]
    json.dumps([call.arguments for call in calls.output_of(whole).calls], allow_nan=False)
    return True


def saved_files():
    return sorted(path for path in SAVED.glob("*/*") if path.suffix in files.SUFFIXES)


def cache_seeds(_):
    return [b"".join(path.read_bytes()[: files.HEADER_BYTES] for path in saved_files())]


def check_cache(data, folder):
    """Headers get a right checksum and name, or nothing past those checks would be tried."""
    shutil.rmtree(folder / "cache", ignore_errors=True)
    backend = HashBackend(capacity_for(1024, 2, 32, 4))
    kept = open_folder(folder / "cache" / folder_name("model"), 999 * backend.page_bytes)
    for number, saved in enumerate(saved_files()):
        fields = data[number * files.HEADER_BYTES :][: files.HEADER_BYTES - 4]
        name = saved.name
        with suppress(files.struct.error):
            _, _, _, parent, count, _, kind, *_, tokens = files._FIELDS.unpack(fields)
            name = replace(files.CacheHeader(parent, tokens[: 4 * count], 0), kind=kind).name
        sealed = fields + zlib.crc32(fields).to_bytes(4, "little")
        (kept.path / name).write_bytes(sealed + saved.read_bytes()[files.HEADER_BYTES :])
    engine = Engine(backend, EngineConfig(1024, 2, 32), cache_folder=kept)
    try:
        finish = alone(engine, greedy([*PROMPT[:95], *[49] * 20])).finish
    finally:
        engine.close()
    assert finish.reason == "length", finish.error
    assert_no_leaks(engine)
    return finish.cached_tokens > 0


TARGETS = {
    "gguf": Target(gguf_seeds, check_gguf),
    "safetensors": Target(safetensors_seeds, check_safetensors),
    "launch": Target(launch_seeds, check_launch),
    "output": Target(output_seeds, check_output),
    "cache": Target(cache_seeds, check_cache),
}
