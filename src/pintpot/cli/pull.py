"""`pintpot pull`."""

import argparse

from pintpot.cli.streams import notice, output
from pintpot.cli.terminal import file_size
from pintpot.errors import SettingsError
from pintpot.hub.names import MAIN_REPO
from pintpot.options import Options


def run(options: Options, args: argparse.Namespace) -> int:
    from pintpot.plan.pull import pull

    if not options.model:
        raise SettingsError(f"Name a model, as in `pintpot pull {MAIN_REPO}`.")
    options.validate()
    try:
        model = pull(options.model, options)
    except KeyboardInterrupt:
        notice("Stopped. The same command resumes the download.")
        raise
    where = "" if model.is_removable else f", in {model.store}'s folder"
    output(f"{model.name} ({file_size(model.size)}) is ready{where}.\n")
    return 0
