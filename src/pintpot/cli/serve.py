"""`pintpot serve`."""

import argparse
import ipaddress
import logging
import signal
from contextlib import suppress

from pintpot.cli.streams import notice
from pintpot.server.listen import listen, url
from pintpot.settings import Settings


def run(settings: Settings, args: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    host, port = args.host or "127.0.0.1", 8080 if args.port is None else args.port
    with suppress(KeyboardInterrupt), listen(host, port) as listener:
        from pintpot.cli.running import running
        from pintpot.server.app import Server
        from pintpot.server.exchange import Service

        with running(settings, args, interrupted=0) as runtime:
            server = Server(Service(runtime))
            if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
                notice("pintpot: warning: anyone who can reach this address can use the model.")
            notice(
                f"Serving {runtime.name} at {url(listener)}/v1, with a context of "
                f"{runtime.ctx_size:,} tokens. Ctrl-C stops it."
            )
            if args.verbose:
                _show_log()
            server.run([listener])
    return 0


def _show_log() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("pintpot").setLevel(logging.INFO)
