"""`pintpot list`."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from typing import Any

from pintpot.cli.streams import notice, output
from pintpot.cli.terminal import file_size, print_table
from pintpot.errors import ModelError
from pintpot.options import Options

_UNFINISHED = "The download has not finished. `pintpot pull` resumes it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="also those that pintpot cannot run")
    parser.add_argument("--json", action="store_true", help="print JSON, with paths and details")


def run(options: Options, args: argparse.Namespace) -> int:
    from pintpot.cli.first_model import NO_MODELS

    found = list(_models())
    # What we downloaded is always shown, so that it can be resumed or removed.
    shown = [
        each for each in found if args.all or each["store"] == "pintpot" or not each["problem"]
    ]
    if args.json:
        output(json.dumps(shown, indent=2) + "\n")
        return 0
    if shown:
        heading = "NAME", "SIZE", "MODIFIED", "STORE", "PROBLEM" * any(m["problem"] for m in shown)
        print_table(heading, *map(_row, shown))
    else:
        notice(NO_MODELS)
    if hidden := len(found) - len(shown):
        notice(f"{hidden} more cannot be run. --all says why.")
    return 0


def _models() -> Iterator[dict[str, Any]]:
    from pintpot.hub.local import local_models
    from pintpot.loader.details import describe

    for model in local_models(unfinished=True):
        try:
            more = asdict(describe(model)) if model.is_whole else {"problem": _UNFINISHED}
        except ModelError as error:
            more = {"problem": str(error)}
        modified = datetime.fromtimestamp(model.modified).astimezone()
        yield {
            "name": model.name,
            "size": model.size,
            "modified": modified.isoformat(timespec="seconds"),
            "store": model.store,
            "path": str(model.path),
            "problem": None,
        } | more


def _row(model: dict[str, Any]) -> list[str]:
    size, day = file_size(model["size"]), model["modified"].partition("T")[0]
    return [model["name"], size, day, model["store"], model["problem"] or ""]
