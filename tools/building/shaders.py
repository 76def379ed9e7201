"""Compiles the Vulkan shaders to SPIR-V: `python shaders.py FOLDER`.

It uses the compiler that GLSLC names, or else `glslc` on PATH. With neither, it says so and
succeeds: the package then has everything but Vulkan.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "src/pintpot/backends/gpu/vulkan/shaders"
NO_COMPILER = (
    "Vulkan is off: install glslc (Debian's glslc, conda-forge's shaderc) and build again."
)


def build(compiler: str, folder: Path) -> None:
    """A shader's "// variants:" line names the macros that each make another build of it."""
    folder.mkdir(parents=True, exist_ok=True)
    changed = max(path.stat().st_mtime for path in SOURCES.iterdir())
    for source in sorted(SOURCES.glob("*.comp")):
        listed = re.search(r"^// variants: (.+)", source.read_text(), re.MULTILINE)
        for macro in ["", *(listed[1].split() if listed else [])]:
            target = folder / ("-".join(filter(None, (source.stem, macro.lower()))) + ".spv")
            if target.exists() and target.stat().st_mtime > changed:
                continue
            # No -O: it drops the names that arguments are found by, and drivers optimise anyway.
            flags = ["--target-env=vulkan1.2", *([f"-D{macro}"] if macro else [])]
            run = subprocess.run(
                [compiler, *flags, source, "-o", target], capture_output=True, text=True
            )
            if run.returncode and "GL_KHR_cooperative_matrix" in run.stderr:
                print(f"This glslc is too old for {target.stem}, so prompts may be slower.")
            elif run.returncode:
                sys.exit(run.stderr)


if __name__ == "__main__":
    if found := shutil.which(os.environ.get("GLSLC") or "glslc"):
        build(found, Path(sys.argv[1]))
    else:
        print(NO_COMPILER)
