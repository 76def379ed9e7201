"""Who may use the server: API keys, and the checks that keep foreign web pages out.

A page has two ways in. It can call us from its own origin, which `Origin` gives away. Or it can
point its own name at this machine (DNS rebinding), which `Host` gives away.
"""

import hmac
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from pintpot.server.http.errors import error_response

# No stranger can choose the address of a name that ends in one of these.
_PRIVATE_SUFFIXES = (
    *(".localhost", ".local", ".localdomain", ".internal", ".lan", ".home", ".home.arpa"),
    ".ts.net",
)
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_HEALTH = ("/health", "/v1/health")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_DESKTOP_APPS = ("http://tauri.localhost", "https://tauri.localhost")


@dataclass(frozen=True)
class Access:
    keys: Collection[str] = ()  # with none, no key is needed
    hosts: Collection[str] = ()  # more names for this server; "*" is any
    origins: Collection[str] = ()  # other sites whose pages may call it; "*" is any
    exposed: bool = False  # it listens on more than loopback
    machine_names: Collection[str] = ()  # unlike `hosts`, other servers' pages share these
    tls: bool = False  # it speaks HTTPS itself

    async def require_key(self, request: Request) -> None:
        if not self.keys:
            return
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offered = [request.headers.get("x-api-key", ""), bearer * (scheme.lower() == "bearer")]
        if not any(
            hmac.compare_digest(offer.strip().encode("latin-1"), key.encode(errors="replace"))
            for offer in offered
            for key in self.keys
        ):
            raise HTTPException(
                401,
                f"The API key is {'wrong' if any(offered) else 'missing'}. Send the one that the "
                "server was started with, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.",
                {"www-authenticate": "Bearer"},
            )

    async def require_owner(self, request: Request) -> None:
        """For routes that download or delete: they need the key, or a client on this machine."""
        # Not even the sites in `origins`: they were trusted to chat.
        if (origin := request.headers.get("origin")) and not Access().allows_origin(origin):
            raise HTTPException(
                403, "A web page may not download or delete models. Use `pintpot pull` or `rm`."
            )
        if self.keys:
            await self.require_key(request)
            return
        # A proxy on this machine calls from loopback on behalf of anyone.
        proxied = any(name in request.headers for name in _PROXY_HEADERS)
        names = request.client.host if request.client else "", host_name(request.url.netloc)
        if proxied or not all(map(_is_loopback, names)):
            raise HTTPException(
                403,
                "Only this machine may download or delete models. To do it from another, start "
                "the server with --api-key and send that key.",
            )

    def refusal(self, headers: Headers, port: int | None, reads: bool = False) -> str | None:
        """Why this request may be a foreign page's, and how to let it in. `port` is ours.

        `reads`: it is a GET or a HEAD of something that is worth hiding.
        """
        name = host_name(headers.get("host", ""))
        if not (self._is_our_name(name) or self._cannot_be_rebound(headers, port, reads)):
            return (
                f"This server does not go by the name {name!r:.100}. If you gave it that name, "
                "add it to --allowed-hosts."
            )
        origin = headers.get("origin")
        if origin is not None and not (
            self.allows_origin(origin) or self._is_own_page(origin, headers)
        ):
            return (
                f"Pages from {origin!r:.100} may not use this server. If you trust that site, add "
                "it to --cors-origins."
            )
        return None

    def allows_origin(self, origin: str) -> bool:
        """Editors, extensions and desktop apps have schemes of their own, which no site can use."""
        origin = origin.lower()
        scheme, separator, _ = origin.partition("://")
        installed = (bool(separator) and scheme not in ("http", "https")) or origin in _DESKTOP_APPS
        return installed or "*" in self.origins or origin in self.origins

    def _is_our_name(self, name: str) -> bool:
        known = (*self.hosts, *self.machine_names)
        if "*" in known or name in known or name.endswith(_PRIVATE_SUFFIXES):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return "." not in name  # localhost, a machine on the LAN, a container
        return True

    def _cannot_be_rebound(self, headers: Headers, port: int | None, reads: bool) -> bool:
        """Beyond loopback or behind a proxy, honest clients use names that we cannot know."""
        if self.tls:  # a browser would refuse our certificate under another name
            return True
        if not self.exposed and not _is_proxied(headers, port):
            return False
        if "origin" in headers:  # as on every POST from a browser
            return _is_same_site_over_tls(headers)
        if "sec-fetch-site" in headers:  # sent only to a host that has proved its name with TLS
            return True
        # A page's GET can look just like a program's, so only a key tells them apart.
        is_program = "Mozilla/" not in headers.get("user-agent", "")
        return is_program and (bool(self.keys) or not reads)

    def _is_own_page(self, origin: str, headers: Headers) -> bool:
        site, host = origin.lower().partition("://")[2], headers.get("host", "").lower()
        if not site:  # "null": a sandboxed frame, which any page can make
            return False
        if site == host or _is_same_site_over_tls(headers):
            return True
        if host_name(site) in _LOOPBACK and host_name(host) in _LOOPBACK:
            return site.rpartition(":")[2] == host.rpartition(":")[2]
        # A proxy may have replaced Host, or dropped its port.
        return host_name(site) in self.hosts


def _is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified  # to call 0.0.0.0 is to call this machine


def _is_proxied(headers: Headers, port: int | None) -> bool:
    """A page can forge a proxy's headers. But it must call our port, and a proxy has its own."""
    named = headers.get("host", "").rpartition(":")[2]
    direct = named == str(port) or (port == 80 and not named.isdigit())
    # No page can set these two, so they clear a proxy that has our port on another address.
    vouched = "via" in headers or "sec-fetch-site" in headers
    return (vouched or not direct) and any(name in headers for name in _PROXY_HEADERS)


def _is_same_site_over_tls(headers: Headers) -> bool:
    """Our page behind an HTTPS proxy. No script can set Sec-Fetch-Site."""
    secure = headers.get("origin", "").startswith("https://")
    return secure and headers.get("sec-fetch-site") == "same-origin"


def host_name(authority: str) -> str:
    """The name in `name:port`."""
    try:
        return (urlsplit(f"//{authority}").hostname or "").rstrip(".")
    except ValueError:
        return authority


class AccessMiddleware(CORSMiddleware):
    """Refuses foreign pages before their bodies are read, and does CORS for allowed origins."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        super().__init__(app, allow_methods=["*"], allow_headers=["*"])
        self._access = access

    def is_allowed_origin(self, origin: str) -> bool:
        return self._access.allows_origin(origin)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _, port = scope.get("server") or (None, None)
        reads = scope["method"] in ("GET", "HEAD") and scope["path"] not in _HEALTH
        if refusal := self._access.refusal(Headers(scope=scope), port, reads):
            response = await error_response(Request(scope), HTTPException(403, refusal))
            await response(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)
