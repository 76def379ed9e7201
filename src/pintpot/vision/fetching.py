"""Fetches a URL that a client has named, from the hosts that the operator allows.

This is on `http.client`, because the connection must go to the very address that was checked.
"""

import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from pintpot.errors import RequestError, SettingsError

MAX_REDIRECTS = 3

_PORTS = {"http": 80, "https": 443}
_HEADERS = {"user-agent": "pintpot", "accept": "image/png, image/jpeg, image/webp, */*;q=0.1"}
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
SEND_AS_DATA = "Send the image itself, as data:image/png;base64,..."


class AllowedHosts:
    """A host that is named may have any address. `*` is any other, if its address is public."""

    def __init__(self, names: Collection[str], allow_private: bool) -> None:
        self._any = "*" in names
        self._named = {_host_and_port(name) for name in names if name not in ("*", "")}
        self._allow_private = allow_private

    def addresses(self, host: str, port: int) -> list[str]:
        """Those that may be connected to. A host that is not allowed is not even looked up."""
        named = bool({(host.rstrip("."), None), (host.rstrip("."), port)} & self._named)
        if not (named or self._any):
            raise RequestError(
                f"This server fetches no images from {host!r:.100}. {SEND_AS_DATA}, or start it "
                "with that host in --allowed-media-domains."
            )
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = [str(address[0]) for *_, address in found]
        if named or self._allow_private:
            return addresses
        if public := [address for address in addresses if is_public(address)]:
            return public
        raise RequestError(
            f"The image's host {host!r:.100} has a private address. {SEND_AS_DATA}, or start the "
            "server with that host named in --allowed-media-domains."
        )


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if address.is_site_local:
            return False
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not (address.is_multicast or address.is_reserved)


def fetch(url: str, hosts: AllowedHosts, max_bytes: int, seconds: float) -> bytes:
    """Each redirect is checked as the first URL is. No proxy, cookie or password is used."""
    deadline, problem = time.monotonic() + seconds, f"The image {url!r:.200}"
    try:
        for _ in range(MAX_REDIRECTS + 1):
            with _get(urlsplit(url), hosts, deadline) as response:
                if response.status // 100 == 3 and (target := response.getheader("location")):
                    url = urljoin(url, target)
                    continue
                if response.status != 200:
                    raise HTTPException(f"status {response.status}")
                announced = response.length or 0
                content = b"" if announced > max_bytes else _read(response, max_bytes)
            if max(announced, len(content)) > max_bytes:
                raise RequestError(f"{problem} is over {max_bytes >> 20} MiB. Scale it down.")
            _time_left(deadline)  # a connection that was cut looks like one that has ended
            return content
        reason = f"over {MAX_REDIRECTS} redirects"
    except (OSError, ValueError, HTTPException) as error:
        reason = _reason(error) if time.monotonic() < deadline else "it took too long"
    raise RequestError(f"{problem} could not be fetched ({reason}). {SEND_AS_DATA}")


def _read(response: HTTPResponse, max_bytes: int) -> bytes:
    """Stops just past `max_bytes`. Not so `read`, if a chunk claims a negative size."""
    content = bytearray()
    while len(content) <= max_bytes and (piece := response.read1(1 << 16)):
        content += piece
    return bytes(content)


@contextmanager
def _get(url: SplitResult, hosts: AllowedHosts, deadline: float) -> Iterator[HTTPResponse]:
    if url.scheme not in _PORTS or not url.hostname:
        raise ValueError("it leads to no http or https host")
    host, port = url.hostname, url.port or _PORTS[url.scheme]
    with (
        _connect(hosts.addresses(host, port), port, deadline) as plain,
        _cut_at(deadline, plain),
        closing(HTTPConnection(host, port)) as connection,
    ):
        connection.default_port = _PORTS[url.scheme]  # which the Host header leaves out
        connection.sock = plain
        if url.scheme == "https":
            connection.sock = ssl.create_default_context().wrap_socket(plain, server_hostname=host)
        target = (url.path or "/") + f"?{url.query}" * bool(url.query)
        connection.request("GET", quote(target, "%/?:@!$&'()*+,;=[]"), headers=_HEADERS)
        with connection.getresponse() as response:
            yield response


def _connect(addresses: list[str], port: int, deadline: float) -> socket.socket:
    *others, last = addresses
    for address in others:
        with suppress(OSError):  # one that is silent must leave time for the rest
            connected = socket.create_connection((address, port), _time_left(deadline) / 4)
            connected.settimeout(max(deadline - time.monotonic(), 0.001))
            return connected
    return socket.create_connection((last, port), _time_left(deadline))


@contextmanager
def _cut_at(deadline: float, connected: socket.socket) -> Iterator[None]:
    """A socket's timeout is for each read, so a host could drip bytes for ever."""

    def cut() -> None:
        with suppress(OSError):
            twin.shutdown(socket.SHUT_RDWR)

    with connected.dup() as twin:  # TLS takes the first one over
        timer = threading.Timer(_time_left(deadline), cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


def _time_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _reason(error: Exception) -> str:
    """Nothing that the host said is repeated."""
    if isinstance(error, HTTPException) and type(error) is not HTTPException:
        return "it gave no whole HTTP answer"
    return str(getattr(error, "strerror", None) or error)[:200]


def _host_and_port(name: str) -> tuple[str, int | None]:
    with suppress(ValueError):
        return str(ipaddress.IPv6Address(name)), None
    with suppress(ValueError):
        url = urlsplit(f"//{name.strip().rpartition('://')[2]}")
        if url.hostname and "*" not in url.hostname and url.path in ("", "/"):
            return url.hostname.rstrip("."), url.port
    raise SettingsError(
        f"--allowed-media-domains takes hosts such as example.com or localhost:8000, or *, not "
        f"{name!r:.100}."
    )
