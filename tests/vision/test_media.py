"""Files and URLs that a request names. Every connection goes to the test's own server."""

import io
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image

from pintpot.errors import RequestError, SettingsError
from pintpot.options import Options
from pintpot.plan.resolve import media_config
from pintpot.vision import ImageReader, TokenRange, fetching, media
from pintpot.vision.media import MediaBudget, MediaLoader
from tests.vision.images import photo, saved

PUBLIC = "93.184.216.34"


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["host"], self.path))
        kind, _, rest = self.path[1:].partition("/")
        ok = b"HTTP/1.0 200 OK\r\n"
        head, drip = {
            "to": (f"HTTP/1.0 302 Found\r\nLocation: {unquote(rest)}\r\n\r\n".encode(), b""),
            "loop": (b"HTTP/1.0 307 Again\r\nLocation: /loop\r\n\r\n", b""),
            "gone": (b"HTTP/1.0 404 secret\r\n\r\n", b""),
            "ssh": (b"SSH-2.0 secret\r\n", b""),
            "vast": (ok + b"Content-Length: 99999999999\r\n\r\n", b""),
            "endless": (ok + b"\r\n", b"x" * (1 << 20)),
            "negative": (ok + b"Transfer-Encoding: chunked\r\n\r\n-1\r\n", b"x" * (1 << 20)),
            "slow-head": (ok, b"x"),
            "slow-body": (ok + b"\r\n", b"x"),
        }.get(kind, (ok + b"\r\npixels", b""))
        with suppress(OSError):
            self.wfile.write(head)
            while drip:
                self.wfile.write(drip)
                time.sleep(0.005)


@contextmanager
def running_site(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.asked = []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


class Network:
    """Stands for the resolver, and leads every connection to `site`, whatever its address."""

    def __init__(self, monkeypatch, site):
        self.names = {"public.test": [PUBLIC], "inner.test": ["10.0.0.5"]}
        self.looked_up, self.dialled, self.site = [], [], site
        monkeypatch.setattr(socket, "getaddrinfo", self._look_up)
        monkeypatch.setattr(socket, "create_connection", self._dial)

    def _look_up(self, host, port, **_):
        self.looked_up.append(host)
        return [(0, 0, 0, "", (address, port)) for address in self.names.get(host, [host])]

    def _dial(self, address, timeout):
        self.dialled.append(address)
        connection = socket.socket()
        connection.settimeout(timeout)
        connection.connect(self.site.server_address)
        return connection


@pytest.fixture
def network(monkeypatch):
    with running_site() as site:
        yield Network(monkeypatch, site)


def read(url, *hosts, allowance=None, **settings):
    allowed = MediaLoader(
        media_config(Options.of("x", allowed_media_domains=hosts, **settings).media)
    )
    return allowed.read(url, allowance or MediaBudget())


@pytest.mark.parametrize("hosts", [(), ("other.test",), ("public.test:81",)])
def test_a_host_that_is_not_allowed_is_not_even_looked_up(network, hosts):
    with pytest.raises(RequestError, match="--allowed-media-domains"):
        read("http://other.test@public.test/a.png", *hosts, media_allow_private_urls=True)
    assert network.looked_up == network.dialled == []


def test_the_address_that_was_checked_is_the_one_dialled(network):
    network.names["public.test"] = ["10.0.0.5", PUBLIC]
    assert read("HTTP://Public.test/my cat é.png?a=%20#top", "*") == b"pixels"
    assert (network.looked_up, network.dialled) == (["public.test"], [(PUBLIC, 80)])
    assert network.site.asked == [("public.test", "/my%20cat%20%C3%A9.png?a=%20")]


def test_which_addresses_are_public():
    private = (
        "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 ::1 :: "
        "fe80::1 fc00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 2002:a00:1:: 64:ff9b::a00:1"
    )
    assert list(filter(fetching.is_public, private.split())) == []
    assert all(map(fetching.is_public, [PUBLIC, "2606:2800::1", f"64:ff9b::{PUBLIC}"]))


@pytest.mark.parametrize("url", ["http://inner.test/", "http://public.test/to/http://inner.test/"])
def test_a_private_host_must_be_named(network, url):
    with pytest.raises(RequestError, match="private address"):
        read(url, "*")
    assert ("10.0.0.5", 80) not in network.dialled
    assert read(url, "*", "https://Inner.test/") == b"pixels"
    assert read(url, "*", media_allow_private_urls=True) == b"pixels"


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("to/http://other.test/", "fetches no images from 'other.test'"),
        ("to/file:///a.png", "no http or https host"),
        ("to/http://public.test:99999/", "could not be fetched"),
        ("loop", "over 3 redirects"),
        ("gone", r"\(status 404\)"),
        ("ssh", r"\(it gave no whole HTTP answer\)"),
        ("vast", "over 32 MiB"),
        ("endless", "over 32 MiB"),
        ("negative", "over 32 MiB|no whole HTTP answer"),
    ],
)
def test_a_host_that_misbehaves(network, path, said):
    with pytest.raises(RequestError, match=said):
        read(f"http://public.test/{path}", "public.test", allowance=MediaBudget(seconds=10))
    assert len(network.dialled) <= 1 + fetching.MAX_REDIRECTS


@pytest.mark.parametrize("path", ["slow-head", "slow-body"])
def test_a_host_that_drips_is_cut_off(network, path):
    with pytest.raises(RequestError, match="took too long"):
        read(f"http://public.test/{path}", "*", allowance=MediaBudget(seconds=0.2))


def test_one_allowance_covers_a_whole_request(network):
    allowance = MediaBudget(size=10)
    read("http://public.test/", "*", allowance=allowance)
    assert allowance.seconds < media.FETCH_SECONDS
    with pytest.raises(RequestError, match="in all"):
        read("http://public.test/", "*", allowance=allowance)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_https_checks_the_certificate_against_the_name(tmp_path, monkeypatch):
    pem, key = tmp_path / "site.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    more = ["-addext", "subjectAltName=DNS:public.test", "-out", pem, "-keyout", key]
    subprocess.run([*make.split(), *more], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, key)
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    with running_site(tls) as site:
        Network(monkeypatch, site)
        assert read("https://public.test/", "*") == b"pixels"
        with pytest.raises(RequestError, match="CERTIFICATE_VERIFY_FAILED"):
            read("https://inner.test/", "inner.test")
    assert site.asked == [("public.test", "/")]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "media"
    (folder / "sub").mkdir(parents=True)
    (folder / "sub" / "my cat.png").write_bytes(b"pixels")
    (tmp_path / "media-secret.png").write_bytes(b"secret")
    (folder / "link.png").symlink_to(tmp_path / "media-secret.png")
    (folder / "loop.png").symlink_to(folder / "loop.png")
    os.mkfifo(folder / "pipe.png")
    with (folder / "vast.png").open("wb") as file:
        file.truncate(1 << 30)
    return folder


def test_files_are_read_only_if_a_folder_is_allowed(folder, tmp_path):
    (tmp_path / "alias").symlink_to(folder)
    for url in ("file://sub/my%20cat.png", (folder / "sub" / "my cat.png").as_uri()):
        assert read(url, media_path=str(folder)) == b"pixels"
        assert read(url, media_path=str(tmp_path / "alias")) == b"pixels"
        with pytest.raises(RequestError, match="--media-path FOLDER"):
            read(url)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("../media-secret.png", "not inside"),
        ("../missing.png", "not inside"),
        ("sub/%2e%2e/%2e%2e/media-secret.png", "not inside"),
        ("{folder}-secret.png", "not inside"),
        ("link.png", "not inside"),
        ("loop.png", "not inside|cannot be read"),
        ("a%00.png", "not inside|cannot be read"),
        ("missing.png", "cannot be read"),
        ("sub", "not a file"),
        ("pipe.png", "not a file"),
        ("vast.png", "over 32 MiB"),
    ],
)
def test_nothing_else_is(folder, name, said):
    with pytest.raises(RequestError, match=said):
        read(f"file://{name.format(folder=folder)}", media_path=str(folder))


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGBA", "I;16", "CMYK"])
def test_a_pillow_image_is_seen_as_its_file_is(mode):
    deep = Image.fromarray(np.asarray(photo(64, 32))[..., 0] * np.uint16(257))
    exif = Image.Exif()
    exif[0x0112] = 6
    image = deep if mode == "I;16" else photo(64, 32).convert(mode)
    data = saved(image, "JPEG" if mode == "CMYK" else "PNG", exif=exif)
    reader = ImageReader(TokenRange(1, 4), 32)
    assert reader.read(read(Image.open(io.BytesIO(data)))) == reader.read(data)


def test_a_pillow_image_is_never_too_large_a_file(monkeypatch):
    monkeypatch.setattr(media, "MAX_FILE_BYTES", 20_000)
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 90, 3), dtype="u1"))
    assert Image.open(io.BytesIO(read(noise))).size == (60, 60)


def test_a_pillow_image_whose_file_was_cut_short():
    with pytest.raises(RequestError, match="truncated"):
        read(Image.open(io.BytesIO(saved(photo(96, 64))[:700])))


def test_mistaken_flags(tmp_path):
    with pytest.raises(SettingsError, match="--media-path"):
        read("", media_path=str(tmp_path / "missing"))
    for host in ("*.example.com", "example.com/images", "example.com:port"):
        with pytest.raises(SettingsError, match="--allowed-media-domains"):
            read("", host)
