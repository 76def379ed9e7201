"""A network namespace with only loopback, so that a real client can reach nothing but us."""

import fcntl
import socket
import struct
import subprocess
import sys

from tests.oracles.required import missing

# With process ids of its own too, whatever a client leaves running ends with it.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]

_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1  # linux/sockios.h, linux/if.h
_REQUEST = struct.Struct("16sH22x")


def require_namespaces() -> None:
    if sys.platform != "linux":
        missing("needs Linux, for its network namespaces")
    try:
        trial = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    except FileNotFoundError:
        missing("needs unshare, from util-linux")
    if trial.returncode:
        missing(f"cannot make a network namespace: {trial.stderr.strip()}")


def start_loopback() -> None:
    """Call inside the namespace. Refuses to go on in one that has a way out."""
    with socket.socket() as handle:

        def is_up(name: str) -> bool:
            answer = fcntl.ioctl(handle, _GET_FLAGS, _REQUEST.pack(name.encode(), 0))
            return bool(_REQUEST.unpack(answer)[1] & _UP)

        if up := [name for _, name in socket.if_nameindex() if is_up(name)]:
            raise SystemExit(f"This is not a new network namespace: {up} are up.")
        fcntl.ioctl(handle, _SET_FLAGS, _REQUEST.pack(b"lo", _UP))
