"""`label.json`, in each cache folder: whose prompts it holds.

A folder from before labels has none, until the model that wrote it opens it again.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

NAME = "label.json"


class Label(BaseModel, frozen=True):
    version: Literal[1] = 1
    model: str  # a digest of its weights and hyperparameters
    codecs: tuple[str, str]
    state_format: str
    flags: str  # a digest of the settings that the codecs were chosen for
    files: dict[str, str]  # the digest of each weights file by its stamp, to save reading it again

    @property
    def owner(self) -> str:
        """All that the cache's files depend on."""
        return " ".join([self.model, *self.codecs, self.state_format])


def read_label(folder: Path) -> Label | None:
    with suppress(OSError, ValidationError):
        return Label.model_validate_json((folder / NAME).read_bytes())
    return None


def write_label(folder: Path, label: Label) -> None:
    """Whole or not at all. The caller holds the folder's lock."""
    unfinished = folder / f"{NAME}.unfinished"
    unfinished.touch(0o600)
    unfinished.write_text(label.model_dump_json(), "utf-8")
    os.replace(unfinished, folder / NAME)
