"""Compiles the Vulkan shaders to SPIR-V: `python shaders.py FOLDER`.

It uses the compiler that GLSLC names, or else `glslc` on PATH. With neither, or if the one on
PATH fails, it says so and succeeds: the package then has everything but Vulkan.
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


class CompileError(Exception):
    pass


def remove_outdated(folder: Path) -> None:
    changed = max(path.stat().st_mtime for path in SOURCES.iterdir())
    for path in folder.glob("*.spv"):
        if path.stat().st_mtime <= changed:
            path.unlink()


def build(compiler: str, folder: Path) -> None:
    """A shader's "// variants:" line names the macros that each make another build of it."""
    folder.mkdir(parents=True, exist_ok=True)
    remove_outdated(folder)
    for source in sorted(SOURCES.glob("*.comp")):
        listed = re.search(r"^// variants: (.+)", source.read_text(), re.MULTILINE)
        for macro in ["", *(listed[1].split() if listed else [])]:
            target = folder / ("-".join(filter(None, (source.stem, macro.lower()))) + ".spv")
            if target.exists():
                continue
            # No -O: it drops the names that arguments are found by, and drivers optimise anyway.
            flags = ["--target-env=vulkan1.2", *([f"-D{macro}"] if macro else [])]
            run = subprocess.run(
                [compiler, *flags, source, "-o", target], capture_output=True, text=True
            )
            if run.returncode and "GL_KHR_cooperative_matrix" in run.stderr:
                print(f"This glslc is too old for {target.stem}, so prompts may be slower.")
            elif run.returncode:
                for path in folder.glob("*.spv"):  # half a set would pass for a whole one
                    path.unlink()
                raise CompileError(run.stderr)


def main(folder: Path) -> None:
    named = os.environ.get("GLSLC")
    if not (compiler := shutil.which(named or "glslc")):
        remove_outdated(folder)
        print(NO_COMPILER)
        return
    try:
        build(compiler, folder)
    except CompileError as error:
        if named:
            sys.exit(str(error))
        print(f"{error}Vulkan is off: {compiler} failed. Install a newer one and build again.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
