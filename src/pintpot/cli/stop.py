"""`pintpot stop`."""

import argparse

from pintpot.cli.server_client import ServerClient, add_address_arguments
from pintpot.cli.streams import output
from pintpot.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", default="", metavar="NAME", help="(default: whichever)")
    add_address_arguments(parser)


def run(options: Options, args: argparse.Namespace) -> int:
    server = ServerClient.at(args.url, args.port)
    props = server.props(args.name)
    name, state = props["model_alias"], props["status"]["value"]
    if state == "unloaded":
        output(f"{name} is not loaded.\n" if args.name else "No model is loaded.\n")
        return 0
    server.call("/models/unload", {"model": name})
    is_gone = server.props(name)["status"]["value"] == "unloaded"
    output(f"Unloaded {name}.\n" if is_gone else f"{name} is unloaded once its requests end.\n")
    return 0
