"""From a model's name (a path, a local model, a hub name or `demo`) to its files or its headers."""

import os
from pathlib import Path

from pintpot.formats.checkpoint import Checkpoint
from pintpot.hub.locate import held_model, model_at
from pintpot.hub.names import parse_hub_name
from pintpot.hub.repository import fetch_model, find_or_list
from pintpot.loader.demo import demo_model
from pintpot.loader.local import open_headers
from pintpot.loader.remote_headers import check_config, check_headers, read_remote_headers


def resolve_model(name: str) -> Path:
    """The path of a GGUF or a safetensors folder. A model that cannot run is not downloaded."""
    if name == "demo":  # ./demo is the path
        return demo_model()
    if held := held_model(name):
        return held.path
    if hub := parse_hub_name(name):
        return fetch_model(*hub, check_headers, check_config)
    return model_at(Path(os.path.expanduser(name)))


def read_headers(name: str) -> Checkpoint:
    """Enough to plan with. A model on the hub is not downloaded, and its weights read as zeros."""
    if held_model(name) or (hub := parse_hub_name(name)) is None:
        return open_headers(resolve_model(name))
    found = find_or_list(*hub)
    if isinstance(found, Path):
        return open_headers(found)
    return read_remote_headers(found, found.choose(hub[1]))
