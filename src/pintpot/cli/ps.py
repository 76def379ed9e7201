"""`pintpot ps`."""

import argparse
from typing import Any

from pintpot.cli.server_client import ServerClient, add_address_arguments
from pintpot.cli.terminal import print_table
from pintpot.core.units import amount, duration
from pintpot.options import Options

add_arguments = add_address_arguments


def run(options: Options, args: argparse.Namespace) -> int:
    props = ServerClient.at(args.url, args.port).props()
    rows = [] if props["status"]["value"] == "unloaded" else [_row(props)]
    print_table(("NAME", "MEMORY", "DEVICE", "CONTEXT", "REQUESTS", "UNTIL"), *rows)
    return 0


def _row(props: dict[str, Any]) -> list[str]:
    name, requests = props["model_alias"], "{running} running, {waiting} waiting"
    requests = requests.format(**props["requests"])
    if "plan" not in props:
        return [name, "", "", "", requests, "(loading)"]
    devices = props["plan"]["memory"]["devices"]
    memory = " + ".join(
        f"{amount(each['peak'])} {'RAM' if each['kind'] == 'ram' else 'VRAM'}" for each in devices
    )
    left = props["status"].get("expires_in")
    until = "it is stopped" if left is None else f"{duration(left)} from now"
    context = str(props["default_generation_settings"]["n_ctx"])
    return [name, memory, props["device"], context, requests, until]
