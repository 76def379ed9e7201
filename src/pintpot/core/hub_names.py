"""Telling a file on the Hugging Face hub from a path."""

import os
import re


def names_a_hub_file(name: str) -> bool:
    """As in owner/repo:mmproj-F16.gguf. `LLM` may be given a Path."""
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*:[\w./-]+", os.fspath(name)) is not None
