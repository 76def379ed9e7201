"""The tasks. Each has its files, what the user asks, and a program that says if it was done."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from benchmarks.agents.workspace import Workspace

Check = Callable[[Workspace, str], bool]
"""Takes the folder as the agent left it, and its last answer."""


@dataclass(frozen=True)
class Task:
    name: str
    files: Mapping[str, str]
    request: str
    check: Check


def says(value: str) -> Check:
    return lambda _, answer: re.search(rf"(?<!\w){re.escape(value)}(?!\w)", answer) is not None


def holds(name: str, text: str) -> Check:
    return lambda folder, _: folder.text(name).strip("\n") == text.strip("\n")


def passes(test: str, source: str) -> Check:
    """The test is put back first, in case the agent changed it."""

    def check(folder: Workspace, _: str) -> bool:
        folder.write_file(test, source)
        return folder.run(f"python {test}").endswith("ok\n")

    return check


def _has_debug_off(folder: Workspace, _: str) -> bool:
    try:
        return bool(json.loads(folder.text("config.json")) == {"name": "shop", "debug": False})
    except ValueError:
        return False


_SETTINGS = "[server]\nhost = localhost\nport = 7341\nworkers = 3\n"
_TEST_ADD = "from calc import add\n\nassert add(2, 3) == 5\nassert add(-1, 1) == 0\nprint('ok')\n"
_TEST_EVEN = "from parity import is_even\n\nassert is_even(4)\nassert not is_even(7)\nprint('ok')\n"
_TEST_SQUARE = "from shapes import square\n\nassert square(7) == 49\nprint('ok')\n"
_ORDERS = "".join(f"{1000 + n},customer{n % 7},{n * 13 % 90 + 10}.00\n" for n in range(40))
_LOG = "".join(f"10:{n:02} INFO request {n} served\n" for n in range(30))
_MODULE = "".join(
    f"def scale_{n}(value):\n    return value * {n}\n\n\n" for n in (2, 3, 5, 8, 13, 21)
)
_QUOTED = 'print("It\'s <b>done</b> & saved")'

TASKS = (
    Task(
        "find a setting",
        {"settings.ini": _SETTINGS},
        "Which port is set in settings.ini?",
        says("7341"),
    ),
    Task(
        "find a row",
        {"orders.csv": f"id,customer,total\n{_ORDERS}"},
        "Look in orders.csv. What is the total of order 1027?",
        says("91"),
    ),
    Task(
        "find an error",
        {"app.log": f"{_LOG}10:30 ERROR disk full, code E5521\n"},
        "app.log has one ERROR line. What is its error code?",
        says("E5521"),
    ),
    Task(
        "list a folder",
        {"notes.txt": "Nothing.\n", "harbour_map.py": "pass\n"},
        "Run ls, and tell me the name of the only Python file.",
        says("harbour_map.py"),
    ),
    Task(
        "follow a pointer",
        {"README.md": "The release name is in meta.txt.\n", "meta.txt": "release: kestrel\n"},
        "Read README.md. It names another file. Read that too, and tell me the release name.",
        says("kestrel"),
    ),
    Task(
        "write a file",
        {},
        "Create VERSION.txt, containing only 2.4.1",
        holds("VERSION.txt", "2.4.1"),
    ),
    Task(
        "write awkward text",
        {},
        f"Create hello.py, containing exactly this line: {_QUOTED}",
        holds("hello.py", _QUOTED),
    ),
    Task(
        "edit by line",
        {"settings.ini": _SETTINGS},
        "Replace line 4 of settings.ini with: workers = 8",
        holds("settings.ini", _SETTINGS.replace("= 3", "= 8")),
    ),
    Task(
        "edit JSON",
        {"config.json": '{"name": "shop", "debug": true}\n'},
        "Read config.json. Then set debug to false in it, and keep the rest.",
        _has_debug_off,
    ),
    Task(
        "copy with a change",
        {"scale.py": _MODULE},
        "Read scale.py. Then write it to factor.py, with each scale_ renamed to factor_.",
        holds("factor.py", _MODULE.replace("scale_", "factor_")),
    ),
    Task(
        "fix a failing test",
        {"calc.py": "def add(a, b):\n    return a - b\n", "test_calc.py": _TEST_ADD},
        "test_calc.py fails because of a bug in calc.py. Read calc.py, then fix it.",
        passes("test_calc.py", _TEST_ADD),
    ),
    Task(
        "fix a condition",
        {"parity.py": "def is_even(n):\n    return n % 2 == 1\n", "test_parity.py": _TEST_EVEN},
        "is_even in parity.py is wrong. Read the file, fix it, and run: python test_parity.py",
        passes("test_parity.py", _TEST_EVEN),
    ),
    Task(
        "write a function",
        {"test_shapes.py": _TEST_SQUARE},
        "Create shapes.py, with a function square(x) that returns x times x.",
        passes("test_shapes.py", _TEST_SQUARE),
    ),
)
