"""`pintpot export`: the plan, as a file that starts pintpot or as another server's command."""

import argparse

from pintpot.cli.flags import as_served, sampling_from
from pintpot.cli.streams import notice, output
from pintpot.errors import SettingsError
from pintpot.options import Options

TARGETS = ("compose", "systemd", "llama.cpp", "vllm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", choices=TARGETS, metavar="TARGET", help=", ".join(TARGETS))


def run(options: Options, args: argparse.Namespace) -> int:
    from pintpot.engine import Sampling
    from pintpot.migrate.export import export_plan
    from pintpot.plan.planner import plan_for

    Sampling(**sampling_from(args))  # a bad value should not wait for the first start
    if args.port is not None and not 0 < args.port < 2**16:
        raise SettingsError(f"--port must be between 1 and 65535 in an export, not {args.port}.")
    text, notes = export_plan(args.target, plan_for(as_served(options)), options, vars(args))
    for note in notes:
        notice(f"pintpot: {note}")
    output(text)
    return 0
