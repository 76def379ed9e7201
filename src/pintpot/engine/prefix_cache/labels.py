"""`label.json` says whose prompts a cache folder holds. The first release wrote none."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pintpot.core.kv_codecs import CODECS
from pintpot.formats.output_file import write_cache_file

NAME = "label.json"
VERSION = 1


@dataclass(frozen=True)
class Label:
    model: str  # a digest of its weights and hyperparameters
    codecs: tuple[str, str]
    state_format: str
    flags: str  # the settings that the codecs were chosen for
    files: dict[str, str]  # the digest of each weights file by its stamp, to save reading it again

    @property
    def owner(self) -> str:
        """All that the cache's files depend on."""
        return " ".join([self.model, *self.codecs, self.state_format])


def read_label(folder: Path) -> Label | None:
    with suppress(OSError, ValueError):
        match json.loads((folder / NAME).read_bytes()):
            case {
                "version": version,
                "model": str(model),
                "codecs": [str(keys), str(values)],
                "state_format": str(state_format),
                "flags": str(flags),
                "files": dict(files),
            } if version == VERSION and {keys, values} <= CODECS.keys():
                return Label(model, (keys, values), state_format, flags, files)
    return None


def write_label(folder: Path, label: Label) -> None:
    """Whole or not at all. The caller holds the folder's lock."""
    write_cache_file(folder / NAME, json.dumps({"version": VERSION, **asdict(label)}).encode())
