"""The demo model: small, trained, and stored as Q8_0 on first use."""

import os
import sys
from pathlib import Path

from pintpot.formats.cache import cache_dir, require_space, writing_to

DEMO_REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEMO_FILE = "SmolLM2-360M-Instruct-Q8_0.v1.gguf"  # raise the version when the conversion changes


def demo_model() -> Path:
    target = cache_dir() / DEMO_FILE
    if not os.path.isfile(target):
        with writing_to(target.parent):
            if not target.exists():  # another pintpot may have held the lock
                _make(target)
    return target


def _make(target: Path) -> None:
    from pintpot.formats.gguf_writer import write_llama_q8_0
    from pintpot.formats.hf_folder import open_folder
    from pintpot.formats.hub import fetch_model

    checkpoint = open_folder(fetch_model(DEMO_REPO, None), mapped=True)
    stored = sum(tensor.data.size for tensor in checkpoint.tensors.values())
    require_space(target.parent, stored * 6 // 10)  # 8.5 bits for each 16, and the header
    print(f"Storing the demo model as Q8_0 in {target}", file=sys.stderr)
    partial = target.with_suffix(".part")
    try:
        write_llama_q8_0(checkpoint, partial)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
