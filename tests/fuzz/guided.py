"""python -m tests.fuzz.guided TARGET FOLDER [libFuzzer's flags]: coverage-guided fuzzing.

The corpus grows in FOLDER/corpus, and an input that fails is left in FOLDER.
"""

import gc
import inspect
import logging
import sys
from pathlib import Path

import atheris

from tests.fuzz.targets import TARGETS

# atheris never frees the result of a comparison, and these are large.
COMPARES_ARRAYS = "pintpot.formats.gguf.strings"


def instrument():
    """Function by function: atheris's import hook silently misses an editable install."""
    for each in gc.get_objects():
        module = each.__globals__.get("__name__", "") if inspect.isfunction(each) else ""
        if module.startswith("pintpot") and module != COMPARES_ARRAYS:
            atheris.instrument_func(each)


def main(name, folder, *flags):
    target, corpus, spare = TARGETS[name], Path(folder, "corpus"), Path(folder, "spare")
    for each in (corpus, spare):
        each.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds(spare)):
        (corpus / f"seed-{number}").write_bytes(seed)

    def check(data):
        target.check(data, spare)

    instrument()
    logging.disable()
    limits = ["-timeout=20", "-rss_limit_mb=1500", "-max_len=8192", f"-artifact_prefix={folder}/"]
    atheris.Setup([name, str(corpus), *limits, *flags], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
