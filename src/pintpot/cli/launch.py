"""`pintpot launch`."""

import argparse
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pintpot.cli.server_client import NoServerError, ServerClient, add_url_argument
from pintpot.cli.signals import unwinding_on_signals
from pintpot.cli.streams import notice, warn
from pintpot.cli.terminal import ask, can_ask
from pintpot.errors import PintpotError, SettingsError
from pintpot.options import Options

if TYPE_CHECKING:
    from pintpot.cli.background_server import BackgroundServer

_SMALL_CONTEXT = 32_768  # an agent's first prompt can take 20,000 tokens
_ONLY_EMBEDDINGS = "The server has only embedding models. Name a model for chat with -m."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ("claude", "codex", "opencode")
    parser.add_argument("agent", choices=names, metavar="AGENT", help=", ".join(names))
    add_url_argument(parser)


def run(options: Options, args: argparse.Namespace) -> int:
    from pintpot.cli.agents import AGENTS
    from pintpot.cli.background_server import BackgroundServer
    from pintpot.server.page.clients import Endpoint

    agent = AGENTS[args.agent]
    if not (program := shutil.which(args.agent)):
        raise SettingsError(
            f"There is no {args.agent} on PATH. `npm install -g {agent.package}` installs it."
        )
    port = 8080 if args.port is None else args.port
    server = _client(args, port)
    with unwinding_on_signals(), ExitStack() as stack:
        if not args.url:
            _start_if_need_be(stack.enter_context(BackgroundServer(port)), server, options, args)
        props = _load(server, options.model or _choose(server))
        name, context = props["model_alias"], props["default_generation_settings"]["n_ctx"]
        if context < _SMALL_CONTEXT:
            warn(f"an agent may not fit in a context of {context:,} tokens. See `pintpot plan`.")
        notice(
            f"Starting {args.agent} with {name}, and a context of {context:,} tokens. The first "
            "answer can take minutes; `pintpot ps` shows how far it has got."
        )
        vision = props["modalities"]["vision"]
        target = Endpoint(server.address, name, context, bool(server.key), vision)
        arguments, variables = agent.settings(target, server.key)
        return _wait_for([program, *arguments, *args.passed_on], variables | _no_proxy(server))


def _client(args: argparse.Namespace, port: int) -> ServerClient:
    """Of the server that `serve` would start with these flags."""
    from pintpot.server.http.access_flags import access_from

    host = {None: "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(args.host, args.host)
    keys = access_from(host, False, args.api_key, args.api_key_file, None, None, False).keys
    scheme, host = "https" if args.ssl_cert_file else "http", f"[{host}]" if ":" in host else host
    return ServerClient.at(args.url or f"{scheme}://{host}:{port}", port, next(iter(keys), ""))


def _start_if_need_be(
    background: "BackgroundServer", server: ServerClient, options: Options, args: argparse.Namespace
) -> None:
    from pintpot.cli.first_model import NO_MODELS, has_or_gets_model
    from pintpot.hub.locate import held_model
    from pintpot.hub.names import is_path
    from pintpot.plan.pull import pull

    name = options.model
    if name and not (is_path(name) or _answers_to(server, name) or held_model(name)):
        pull(name, options)  # here, where its progress can be seen
    try:
        server.props()
    except NoServerError:
        if not (name or has_or_gets_model(options)):
            raise SettingsError(NO_MODELS) from None
        flags = list(args.words)
        flags.remove(args.agent)
        background.start(flags)
    else:
        notice(f"Using the server at {server.address}, with the flags that it was started with.")


def _answers_to(server: ServerClient, name: str) -> bool:
    """A server that was started with -m has no use for a download."""
    try:
        server.props(name)
    except PintpotError:
        return False
    return True


def _choose(server: ServerClient) -> str:
    """Of the models for chat, the one that was used last, the only one, or the user's choice."""
    from pintpot.cli.first_model import NO_MODELS

    listed = server.call("/v1/models")["data"]
    names: list[str] = [each["id"] for each in listed if not each.get("embeds")]
    if not names:
        raise SettingsError(_ONLY_EMBEDDINGS if listed else NO_MODELS)
    if (latest := server.props()["model_alias"]) in names:
        return str(latest)
    if len(names) == 1:
        return names[0]
    if can_ask():
        notice("\n".join(f"{number:3}  {name}" for number, name in enumerate(names, 1)))
        choices = {str(number): name for number, name in enumerate(names, 1)}
        if chosen := choices.get(ask(f"Which model? [1-{len(names)}]")):
            return chosen
    raise SettingsError(f"Name a model with -m, one of: {', '.join(names)}.")


def _load(server: ServerClient, name: str) -> dict[str, Any]:
    """Its context is known only once it is loaded."""
    from pintpot.hub.local import find_local

    props = server.props(name)
    path = held.path if (held := find_local(name)) else os.path.expanduser(name)
    found = props["model_alias"]
    if name not in ("", found) and os.path.realpath(path) != os.path.realpath(props["model_path"]):
        warn(f"the server at {server.address} answers to {name} with {found}.")
    if props["status"]["value"] != "loaded":
        notice(f"Loading {found or 'the model'}...")
        server.call("/models/load", {"model": name}, timeout=None)
    return server.props(name)


def _no_proxy(server: ServerClient) -> dict[str, str]:
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = ",".join(filter(None, [given, urlsplit(server.address).hostname]))
    return dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if given == "*" else hosts)


def _wait_for(command: list[str], variables: dict[str, str]) -> int:
    try:
        agent = subprocess.Popen(command, env=os.environ | variables)
    except OSError as error:
        raise SettingsError(f"Cannot run {command[0]}: {error.strerror}. Reinstall it.") from None
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the agent gets Ctrl-C too, and decides
    try:
        status = agent.wait()
    finally:
        signal.signal(signal.SIGINT, before)
        agent.terminate()
    return status if status >= 0 else 128 - status
