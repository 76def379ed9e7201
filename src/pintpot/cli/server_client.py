"""Calls to a running `pintpot serve`."""

import argparse
import json
import os
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

from pintpot.errors import PintpotError, SettingsError

_TIMEOUT_SECONDS = 60.0


class NoServerError(PintpotError):
    """Nothing listens at the address."""


def add_url_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        default=os.environ.get("PINTPOT_URL"),
        help="a server's whole address (PINTPOT_URL); its key goes in PINTPOT_API_KEY",
    )


def add_address_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port",
        type=int,
        default=os.environ.get("LLAMA_ARG_PORT") or 8080,
        help="the server's port on this machine (default: 8080)",
    )
    add_url_argument(parser)


@dataclass(frozen=True)
class ServerClient:
    address: str  # with no /v1
    key: str = ""

    @classmethod
    def at(cls, url: str | None, port: int, key: str = "") -> "ServerClient":
        if not 0 < port < 2**16:
            raise SettingsError(f"--port must be between 1 and 65535, not {port}.")
        url = url or f"127.0.0.1:{port}"
        url = url if "://" in url else f"http://{url}"
        if not url.startswith(("http://", "https://")):
            raise SettingsError(f"--url must start with http:// or https://, unlike {url!r}.")
        servers_own = os.environ.get("LLAMA_API_KEY", "").partition(",")[0]
        key = key or os.environ.get("PINTPOT_API_KEY") or servers_own
        return cls(url.rstrip("/").removesuffix("/v1"), key.strip())

    def props(self, model: str = "", timeout: float | None = _TIMEOUT_SECONDS) -> dict[str, Any]:
        props = self.call(f"/props?model={quote(model)}", timeout=timeout)
        if not (isinstance(props, dict) and {"status", "requests"} <= props.keys()):
            raise self._not_ours()
        return props

    def call(self, path: str, body: object = None, timeout: float | None = _TIMEOUT_SECONDS) -> Any:
        try:
            request = Request(self.address + path, json.dumps(body).encode() if body else None)
            if self.key:
                request.add_unredirected_header("Authorization", f"Bearer {self.key}")
            with build_opener(ProxyHandler({})).open(request, timeout=timeout) as response:
                return json.load(response)
        except HTTPError as error:
            with error:
                raise self._refusal(error) from None
        except (OSError, HTTPException) as error:
            cause = error.reason if isinstance(error, URLError) else error
            if isinstance(cause, ConnectionRefusedError):
                raise NoServerError(
                    f"No server is running at {self.address}. Start one with `pintpot serve`, or "
                    "give its --port or --url."
                ) from None
            raise PintpotError(f"There is no answer from {self.address}: {cause}.") from None
        except ValueError:
            raise self._not_ours() from None

    def _refusal(self, error: HTTPError) -> PintpotError:
        if error.code == 401:
            return PintpotError(f"The server at {self.address} needs its key in PINTPOT_API_KEY.")
        try:
            return PintpotError(json.load(error)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            return self._not_ours()

    def _not_ours(self) -> PintpotError:
        return PintpotError(
            f"What runs at {self.address} does not answer as pintpot does. Give another --port."
        )
