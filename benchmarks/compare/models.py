"""The model files that benchmarks and accuracy tests use. Each is made once, under build/."""

import subprocess
import sys
from pathlib import Path

from benchmarks.compare.engines import PINTPOT, BenchError

ROOT = Path(__file__).resolve().parents[2]
REPOSITORIES = {
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "SmolLM3-3B": "HuggingFaceTB/SmolLM3-3B",
    "Granite-1B-A400M": "ibm-granite/granite-3.1-1b-a400m-instruct",
}


def stem(size: str, mix: str, router: str) -> str:
    return f"{size}-{mix}" if router == "even" else f"{size}-{mix}-{router}"


def standin(size: str, mix: str, router: str) -> Path:
    path = ROOT / "build" / "standins" / f"{stem(size, mix, router)}.gguf"
    if not path.exists():
        partial_file = path.with_suffix(".partial")
        command = [sys.executable, str(ROOT / "tools" / "standin.py"), str(partial_file)]
        _write(path, [*command, "--size", size, "--mix", mix, "--router", router])
        partial_file.rename(path)
    return path


def trained(name: str, recipe: str = "Q4_K_M") -> Path:
    path = ROOT / "build" / "models" / f"{name}-{recipe}.gguf"
    if not path.exists():
        _write(path, [*PINTPOT, "quantize", REPOSITORIES[name], str(path), recipe])
    return path


def _write(path: Path, command: list[str]) -> None:
    print(f"Writing {path}", file=sys.stderr)
    path.parent.mkdir(parents=True, exist_ok=True)
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        raise BenchError(f"{path.name} could not be written.")
