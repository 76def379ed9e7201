"""Other programs' stores of models, laid out as those programs do it."""

import hashlib
import json
from pathlib import Path


def store_variables(root: Path) -> dict[str, str]:
    """With these, pintpot sees only the models under `root`."""
    names = {
        "PINTPOT_CACHE": "cache",
        "HF_HUB_CACHE": "shared",
        "LLAMA_CACHE": "llama.cpp",
        "OLLAMA_MODELS": "ollama",
        "HOME": "home",
    }
    return {variable: str(root / name) for variable, name in names.items()}


def put(path: Path, data: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def in_lm_studio(root: Path, repo: str, file: str, data: bytes) -> Path:
    return put(root / "home" / ".lmstudio" / "models" / repo / file, data)


def in_ollama(root: Path, name: str, data: bytes) -> Path:
    digest = hashlib.sha256(data).hexdigest()
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifests = root / "ollama" / "manifests" / "registry.ollama.ai" / "library"
    put(manifests.joinpath(*name.split(":")), json.dumps({"layers": [layer]}).encode())
    return put(root / "ollama" / "blobs" / f"sha256-{digest}", data)


def in_hub_layout(cache: Path, repo: str, file: str, data: bytes, commit: str = "a" * 40) -> Path:
    """As huggingface_hub and llama.cpp keep it. Gives the link."""
    home = cache / f"models--{repo.replace('/', '--')}"
    blob = put(home / "blobs" / hashlib.sha256(data).hexdigest(), data)
    put(home / "refs" / "main", commit.encode())
    link = home / "snapshots" / commit / file
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(blob)
    return link
