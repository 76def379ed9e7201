"""python -m benchmarks.growth: how each parser's time and memory grow with its input.

Each reads an input that is large for its kind, and then one ten times as large. Memory is the peak
of what Python and numpy allocate. Prints Markdown.
"""

import json
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGUFWriter
from safetensors.numpy import save_file

from benchmarks import report
from benchmarks.compare.engines import BenchError
from benchmarks.streams import generate
from pintpot.chat import parse_output
from pintpot.chat.output.parser import ParserConfig
from pintpot.chat.output.reader import OutputReader
from pintpot.chat.tools import read_tools
from pintpot.core.config import EngineConfig
from pintpot.core.step import PAGE_TOKENS
from pintpot.engine import Engine, Request
from pintpot.engine.prefix_cache.folder import folder_name, open_folder
from pintpot.loader import open_checkpoint
from pintpot.migrate.importer import import_text
from pintpot.options import Options
from pintpot.runtime import load_backend
from tools import standin

ROUNDS = 5
TOKEN_BYTES = 4
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]

Parse = Callable[[], object]


def gguf(folder: Path, tensors: int) -> Parse:
    """With a hundred tokens and merges for each tensor."""
    writer, tokens = GGUFWriter(path := folder / "model.gguf", "llama"), 100 * tensors
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([f"t{i}" for i in range(tokens)])
    writer.add_token_types([1] * tokens)
    writer.add_token_merges([f"t {i}" for i in range(tokens)])
    writer.add_eos_token_id(0)
    writer.add_tensor("token_embd.weight", np.zeros((tokens, 1), np.float32))
    for i in range(tensors):
        writer.add_tensor(f"blk.{i}.attn_norm.weight", np.zeros(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial(open_checkpoint, path)


def safetensors(folder: Path, tensors: int) -> Parse:
    config = {"model_type": "llama", "num_hidden_layers": tensors, "hidden_size": 8}
    config |= {"num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 1}
    config |= {"max_position_embeddings": 8}
    (folder / "config.json").write_text(json.dumps(config))
    names = [f"model.layers.{i}.input_layernorm.weight" for i in range(tensors)]
    embedding = {"model.embed_tokens.weight": np.zeros((1, 8), np.float32)}
    save_file(
        embedding | dict.fromkeys(names, np.zeros(8, np.float32)), folder / "model.safetensors"
    )
    return partial(open_checkpoint, folder)


def launch(name: str, start: str, part: str, _: Path, count: int) -> Parse:
    return partial(import_text, start + "".join(part.format(i) for i in range(count)), name)


def streamed(start: str, part: str, end: str, _: Path, count: int) -> Parse:
    data = (start + part * count + end).encode()

    def parse() -> None:
        reader = OutputReader(ParserConfig(True, read_tools(TOOLS)))
        for at in range(0, len(data), TOKEN_BYTES):
            reader.feed(data[at : at + TOKEN_BYTES])
        reader.finish(True)

    return parse


def whole(start: str, part: str, _: Path, count: int) -> Parse:
    return partial(parse_output, start + part * count, TOOLS, True)


def cache(folder: Path, pages: int) -> Parse:
    """Starting and closing an engine that finds one long conversation on disk."""
    model, room = standin.write(folder / "tiny.gguf", "tiny", "q8_0"), (pages + 1) * PAGE_TOKENS
    options = Options.of(str(model), device="cpu", ctx_size=room, parallel=1, ubatch_size=512)
    backend = load_backend(options).backend

    def started() -> closing[Engine]:
        kept = open_folder(folder / "cache" / folder_name("tiny"), 1 << 30)
        return closing(Engine(backend, EngineConfig(room, 1, 512), cache_folder=kept))

    def parse() -> None:
        with started() as engine:
            if engine.stats().disk.pages < pages:
                raise BenchError("The saved conversation was not found.")

    with started() as engine:
        list(generate(engine, Request([1] * pages * PAGE_TOKENS, max_tokens=1)))
    return parse


SERVE = "llama-server -m a.gguf"
SERVICE = " s{}:\n  image: vllm/vllm-openai\n  command: --model a/b\n"
OPEN, CLOSE = "<tool_call>\n<function=f>\n<parameter=text>\n", "\n</parameter>\n</function>\n"
CALL = f"{OPEN}x{CLOSE}</tool_call>\n"
CASES: dict[str, tuple[Callable[[Path, int], Parse], int]] = {
    "GGUF: tensors, with 100 tokens each": (gguf, 1000),
    "safetensors: tensors": (safetensors, 1000),
    "A script: variables": (partial(launch, "a.sh", f"{SERVE}\n", "V{0}=$V{0}\n"), 400),
    "A compose file: services": (partial(launch, "a.yml", "services:\n", SERVICE), 25),
    "A post: blocks of code": (partial(launch, "a.md", "", f"```\n{SERVE} -c {{}}\n```\n"), 25),
    "Streamed output: lines of prose": (partial(streamed, "", "Some words.\n", ""), 2000),
    "Streamed output: lines of an argument": (partial(streamed, OPEN, "<b>x</b>\n", CLOSE), 2000),
    "Streamed output: stray tags": (partial(streamed, CALL, "</tool_call>\n", ""), 2000),
    "Whole output: calls": (partial(whole, "</think>", CALL), 500),
    "Whole output: stray tags": (partial(whole, CALL, "</tool_call>\n"), 2000),
    "Cache files: pages": (cache, 50),
}


def seconds(parse: Parse) -> float:
    began = time.process_time()
    parse()
    return time.process_time() - began


def peak_bytes(parse: Parse) -> int:
    tracemalloc.start()
    try:
        parse()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def row(name: str) -> list[str]:
    make, count = CASES[name]
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        small, large = make(Path(first), count), make(Path(second), 10 * count)
        rounds = [(seconds(small), seconds(large)) for _ in range(ROUNDS)]
        quick, slow = map(min, zip(*rounds, strict=True))
        memory = peak_bytes(large) / peak_bytes(small)
    return [name, f"{10 * count:,}", f"{1000 * slow:.0f}", f"{slow / quick:.1f}", f"{memory:.1f}"]


def main() -> None:
    header = ["Input", "The larger count", "Its ms", "Times the time", "Times the memory"]
    print(report.markdown(header, [row(name) for name in CASES]))


if __name__ == "__main__":
    main()
