"""Reading Ollama's store.

MODELS/manifests/HOST/NAMESPACE/MODEL/TAG    JSON that lists layers; also under manifests-v2/
MODELS/blobs/sha256-HEX                      a layer, such as a whole GGUF
"""

import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/models")  # under systemd

_DEFAULT_PREFIX = re.compile(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?")
_MAX_MANIFEST_BYTES = 1 << 20


@dataclass(frozen=True)
class Entry:
    name: str  # as `ollama list` shows it
    weights: Path
    projector: Path | None  # its vision encoder


def entries() -> Iterator[Entry]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    for root in [chosen] if chosen else [os.path.expanduser("~/.ollama/models"), *SERVICE_STORES]:
        for tree in ("manifests-v2", "manifests"):
            yield from _in_tree(Path(root), tree)


def _in_tree(root: Path, tree: str) -> Iterator[Entry]:
    for found in sorted(glob.glob("*/*/*/*", root_dir=root / tree)):
        host, namespace, model, tag = Path(found).parts
        name = _DEFAULT_PREFIX.sub("", f"{host.replace('%3A', ':')}/{namespace}/{model}:{tag}")
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            for manifest in _variants(root, _read(root / tree / found)):
                weights = _layers(root, manifest, "model")
                if len(weights) == 1:  # cloud and MLX models have none
                    projector = next(iter(_layers(root, manifest, "projector")), None)
                    yield Entry(name, weights[0], projector)


def _variants(root: Path, manifest: Any) -> Iterator[Any]:
    """A manifest may list one manifest for each of Ollama's runners. Some were never fetched."""
    for each in manifest.get("manifests") or [manifest]:
        if each.get("layers"):
            yield each
        elif (blob := _blob(root, each["digest"])).exists():
            yield _read(blob)


def _layers(root: Path, manifest: Any, kind: str) -> list[Path]:
    wanted = f"application/vnd.ollama.image.{kind}"
    return [
        _blob(root, each["digest"]) for each in manifest["layers"] if each["mediaType"] == wanted
    ]


def _blob(root: Path, digest: str) -> Path:
    if not re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", digest):
        raise ValueError(digest)
    return root / "blobs" / digest.replace(":", "-")


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        return json.loads(file.read(_MAX_MANIFEST_BYTES))
