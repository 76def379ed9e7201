"""`pintpot serve`."""

import argparse
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pintpot.cli.flags import as_served
from pintpot.cli.streams import notice, warn
from pintpot.errors import PintpotError
from pintpot.options import Options
from pintpot.server.http.listen import listen, url
from pintpot.server.http.log import logging_to_stderr

if TYPE_CHECKING:
    from pintpot.runtime.switcher import Switcher
    from pintpot.server.app import Server

log = logging.getLogger(__name__)

_SAVE_SECONDS = 28.0  # Kubernetes kills after 30
_STEP_SECONDS = 1.0
_FAULT_SECONDS = 10.0
_SWITCH_SECONDS = 0.0005


def run(options: Options, args: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _stop_on_hang_up()
    host, port = args.host or "127.0.0.1", 8080 if args.port is None else args.port
    with suppress(KeyboardInterrupt), listen(host, port) as listener:
        _serve(options, args, host, listener)
    return 0


def _serve(options: Options, args: argparse.Namespace, host: str, listener: socket.socket) -> None:
    from pintpot.cli.served_models import open_models
    from pintpot.server.app import Server
    from pintpot.server.http.access_flags import access_from
    from pintpot.server.http.tls import tls_from
    from pintpot.server.serving import ServerState

    tls = tls_from(args.ssl_cert_file, args.ssl_key_file)
    exposed = not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    access = access_from(
        host,
        exposed,
        args.api_key,
        args.api_key_file,
        args.allowed_hosts,
        args.cors_origins,
        bool(tls),
    )
    with logging_to_stderr(bool(args.verbose)):
        models = open_models(_with_usable_folder(options), args)
        try:
            if exposed and not access.keys:
                warn(
                    "anyone who can reach this address can use the model. --api-key prevents that."
                )
            page = args.webui is not False
            state = ServerState(models, access=access, max_tokens=args.n_predict, page=page)
            server = Server(state, on_stop=lambda: _set_deadline(models), tls=tls)
            models.on_fault = lambda: _stop_on_fault(server)
            _shorten_pauses()
            notice(_greeting(models, url(listener, "https" if tls else "http")))
            # In the background a shell has SIGINT ignored, so after that signal this just returns.
            server.run([listener])
        except KeyboardInterrupt:  # either signal
            pass
        finally:
            _stop(models)
    if models.fault:
        raise PintpotError(f"The engine stopped. {models.fault}")


def _greeting(models: "Switcher", address: str) -> str:
    if (entry := models.latest) and (info := models.status(entry).info):
        what = f"{entry.name} at {address}/v1, with a context of {info.ctx_size:,} tokens"
    else:
        what = f"the models of `pintpot list` at {address}/v1. Each is loaded when it is asked for"
    return f"Serving {what}. Ctrl-C stops it."


def _with_usable_folder(given: Options) -> Options:
    """A folder that nobody asked for is no reason not to start."""
    from pintpot.engine.prefix_cache.folder import try_root

    options = as_served(given)
    if options is not given and (folder := options.disk_cache.slot_save_path):
        try:
            try_root(Path(folder))
        except OSError as error:
            warn(
                f"cannot keep prompts in {folder} ({error.strerror}), so no "
                "prompt outlasts a restart. Give --slot-save-path another folder."
            )
            return given
    return options


def _stop_on_hang_up() -> None:
    """For a terminal that is closed. `nohup` still holds."""
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


def _shorten_pauses() -> None:
    """A GPU's token takes 4 ms, so the engine's thread must never wait long for another."""
    # It takes the GIL back several times a token, and would wait 5 ms each time that another
    # request is being rendered.
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # a full collection over all that has been loaded takes 50 ms


def _stop_on_fault(server: "Server") -> None:
    """A server with no engine would look healthy to whatever could restart it."""
    server.stop()
    timer = threading.Timer(_FAULT_SECONDS, os._exit, [1])  # a broken back end may never close
    timer.daemon = True
    timer.start()


def _set_deadline(models: "Switcher") -> None:
    """Whatever is stuck by then, exit. Cache files are written whole or not at all."""
    timer = threading.Timer(_SAVE_SECONDS, _exit_now, [models])
    timer.daemon = True
    timer.start()


def _exit_now(models: "Switcher") -> None:
    os._exit(1 if models.fault else 0)


def _stop(models: "Switcher") -> None:
    """A step cannot be cut short and can take a minute: wait only if there is a cache to save."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a wrapper script may pass on a second one
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    if (folder := models.cache_folder) and not models.fault:
        log.info("saving the cache in %s; Ctrl-C skips it", folder)
    closer = threading.Thread(target=models.close, daemon=True)
    closer.start()
    closer.join(_SAVE_SECONDS if folder or models.fault else _STEP_SECONDS)
    if closer.is_alive():
        _exit_now(models)
