"""From what the user typed to a checkpoint."""

from pathlib import Path

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.gguf_file import open_gguf


def resolve_model(name: str) -> Path:
    """The local path of a model."""
    path = Path(name).expanduser()
    if not path.exists():
        raise ModelError(f"There is no model at {path}. Check the path.")
    return path


def open_checkpoint(path: Path, mmap: bool = True) -> Checkpoint:
    """Read a GGUF, given any of its shards."""
    return open_gguf(path, mmap)
