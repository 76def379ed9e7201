"""`pintpot ps`."""

import argparse
from typing import Any

from pintpot.cli.server_client import ServerClient, add_address_arguments
from pintpot.cli.streams import output
from pintpot.cli.terminal import print_table
from pintpot.core.units import amount, duration
from pintpot.options import Options

add_arguments = add_address_arguments


def run(options: Options, args: argparse.Namespace) -> int:
    server = ServerClient.at(args.url, args.port)
    props = server.props()
    rows = [] if props["status"]["value"] == "unloaded" else [_row(props)]
    print_table(("NAME", "MEMORY", "DEVICE", "CONTEXT", "REQUESTS", "UNTIL"), *rows)
    for slot in server.call("/slots"):
        if (read := slot.get("prompt_progress")) and read["processed"] < read["total"]:
            left = read["time_left_ms"] and f", about {duration(read['time_left_ms'] / 1000)} left"
            output(
                f"Reading a prompt: {read['processed']:,} of {read['total']:,} tokens{left or ''}\n"
            )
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
    until = "you stop it" if left is None else f"{duration(left)} from now"
    context = str(props["default_generation_settings"]["n_ctx"])
    return [name, memory, props["device"], context, requests, until]
