"""The script of `renderer.py`'s subprocess: Jinja, as transformers sets it up.

It imports nothing of pintpot's.
"""

import json
import marshal
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

# A template may write this much, and `_GROWTH` characters more for each byte that it is given.
_OWN_CHARACTERS = 1_000_000
_GROWTH = 10

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A fast path for `message.role`, `loop.first` and `namespace.count`."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) in (LoopContext, Namespace) and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if value is not None and not callable(value):
                return value
        return super().getattr(obj, attribute)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(8)
def _compile(source: str) -> jinja2.Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def handle(source: str, variables: dict[str, Any] | None) -> tuple[str, str]:
    """The text, or else what the template did wrong. With no variables it is only compiled."""
    fault = "is not valid Jinja"
    # Version 2 writes a string out each time that it occurs.
    most = _OWN_CHARACTERS + _GROWTH * len(marshal.dumps(variables, 2))
    pieces, written = [], 0
    try:
        template = _compile(source)
        fault = "refused the messages"
        for piece in () if variables is None else template.generate(variables):
            if (written := written + len(piece)) > most:
                return "", f"wrote over {most:,} characters, and was stopped"
            pieces.append(piece)
    except MemoryError:
        raise
    except Exception as error:  # a template is a program, and can fail as any program can
        return "", f"{fault} ({str(error)[:500].rstrip('.')})"
    return "".join(pieces), ""
