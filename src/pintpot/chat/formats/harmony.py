"""Harmony, the format of gpt-oss. A turn is several messages, each with a header:

    <|start|>assistant<|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>final<|message|>TEXT<|return|>

In place of the second there can be a call, and before that a message of text:

    <|start|>assistant<|channel|>commentary<|message|>TEXT<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{}<|call|>
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from pintpot.chat.calls import ToolCall
from pintpot.chat.formats.base import ChatFormat, OwnTurns, Turn
from pintpot.chat.formats.json_calls import JsonReader, JsonValues
from pintpot.chat.grammar.rules import literal, text_without
from pintpot.chat.matching import Capture, StopScanner, TagMatch
from pintpot.chat.tools import Tool

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_ASSISTANT = f"{_START}assistant"
_ANALYSIS, _PREAMBLE, _FINAL = (
    f"{_CHANNEL}{channel}{_MESSAGE}" for channel in ("analysis", "commentary", "final")
)
# Around a tool's name, as the model writes it. Its template has another form.
_TO, _AS_JSON = f"{_CHANNEL}commentary to=functions.", f" <|constrain|>json{_MESSAGE}"
_RECIPIENT = re.compile(r"to=(?!assistant)(?:functions\.)?([^<\n]+?)(?: json| code)? *(?:<|\Z)")
_HEADER_STARTS = _START, _CHANNEL, " to="
_LONGEST_HEADER = 512

_TEMPLATE = """
{%- macro shape(of) %}
{%- if of.enum %}"{{ of.enum | join('" | "') }}"
{%- elif of.type == 'array' %}{{ shape(of['items']) if 'items' in of else 'any' }}[]
{%- elif of.properties %}{{ '{\\n' }}
{%- for key in of.properties %}{% set each = of.properties[key] %}
{{- '// ' ~ each.description ~ '\\n' if each.description }}
{{- key }}{{ '?' if key not in of.required }}: {{ shape(each) }}{{ ' | null' if each.nullable }}
{%- if 'default' in each %}, // default: {{ each.default if each.enum else each.default | tojson }}
{%- endif %}{{ ',\\n' }}
{%- endfor %}}
{%- else %}{{ 'number' if of.type == 'integer' else of.type | default('any') }}{% endif %}
{%- endmacro %}
{%- set system = messages[0].content if messages[0].role == 'system' -%}
<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.
Knowledge cutoff: 2024-06
Current date: {{ strftime_now('%Y-%m-%d') }}

Reasoning: {{ reasoning_effort | default('medium') }}

# Valid channels: analysis, commentary, final. Channel must be included for every message.
{{- "\\nCalls to these tools must go to the commentary channel: 'functions'." if tools }}<|end|>
{%- if system or tools %}<|start|>developer<|message|>
{{- '# Instructions\\n\\n' ~ system ~ '\\n\\n' if system }}
{%- if tools %}{{ '# Tools\\n\\n## functions\\n\\nnamespace functions {\\n\\n' }}
{%- for tool in tools | map(attribute='function') %}// {{ tool.description }}
type {{ tool.name }} = ({{ '_: ' ~ shape(tool.parameters) if tool.parameters.properties }}) => any;

{% endfor %}} // namespace functions{% endif %}<|end|>
{%- endif %}
{#- pintpot writes the turns, with their <|channel|>analysis<|message|>. -#}
<|start|>user<|message|>{{ messages[-1].content }}"""


class _Messages:
    """The text of an answer's messages. A call keeps a header, always in the same form."""

    def __init__(self, in_text: bool) -> None:
        self._in_last = in_text  # only the end token ends a final message or a call
        self._header = ""  # so far
        self._preamble: StopScanner | None = None
        self._unread = ""  # of the preamble, which the scanner holds back
        self._after_text = False

    def feed(self, text: str, final: bool) -> str:
        out = []
        while not self._in_last:
            shown, rest = (self._read_preamble if self._preamble else self._read_header)(
                text, final
            )
            out.append(shown)
            if rest is None:
                return "".join(out)
            text = rest
        return "".join(out) + text

    def _read_header(self, text: str, final: bool) -> tuple[str, str | None]:
        """What to pass on, and the text after this part if that has ended."""
        text, self._header = self._header + text, ""
        header, ended, rest = text.partition(_MESSAGE)
        is_one = text.startswith(_HEADER_STARTS) and len(header) < _LONGEST_HEADER
        may_be_one = not final and any(each.startswith(text) for each in _HEADER_STARTS)
        if not (is_one or may_be_one):
            self._in_last = True
            return "", text
        if not ended:
            self._header = text  # and dropped, if the answer is cut here
            return "", None
        if recipient := _RECIPIENT.search(header):
            self._in_last = True
            return f"{_TO}{recipient[1]}{_AS_JSON}", rest
        self._in_last = f"{_CHANNEL}final" in header
        self._preamble = None if self._in_last else StopScanner([_END])
        return "\n\n" * self._after_text, rest

    def _read_preamble(self, text: str, final: bool) -> tuple[str, str | None]:
        assert self._preamble
        shown = self._preamble.feed(text, final)
        self._unread = (self._unread + text)[len(shown) :]
        self._after_text |= bool(shown)
        if not self._preamble.found:
            return shown, None
        rest, self._unread, self._preamble = self._unread.removeprefix(_END), "", None
        return shown, rest


class _Syntax:
    openers = ((_TO, Capture("name", r"[^<\n\udfff]{1,256}"), _AS_JSON.lstrip(), " {"),)
    continuers = closers = ()

    def __init__(self, tools: Mapping[str, Tool], enforced: bool) -> None:
        self._enforced = enforced

    def accepts(self, found: TagMatch) -> bool:
        return True

    def reader(self, found: TagMatch, index: int, breaks: tuple[str, ...] | None) -> JsonReader:
        name = found.captures["name"].strip()
        return JsonReader(found.text[:-1], index, breaks is not None, self._enforced, name=name)


class _Grammar(JsonValues):
    """A turn has one call at most, since `<|call|>` ends it."""

    _SEPARATORS = ",", ":"

    def _function(self, tool: str, forms: str) -> str:
        return f"{literal(tool + _AS_JSON)} ({forms})"

    def _start(self, required: bool, has_instead: bool) -> str:
        if required:
            return "calls"
        if has_instead:
            return "calls | FINAL instead"
        return "last | PREAMBLE (TEXT | in_text last)"

    def _outline(self, parallel: bool, binding: bool) -> list[str]:
        return [
            f"calls: {literal(_TO)} function",
            "last: calls | FINAL TEXT",
            f"in_text: preamble {literal(_ASSISTANT)}",
            f"preamble[lazy]: TEXT {literal(_END)}",
            f"FINAL: {literal(_FINAL)}",
            f"PREAMBLE: {literal(_PREAMBLE)}",
            f"TEXT: {text_without([_END, f'{_CHANNEL}commentary'])}",
            self._free(),
        ]


def _write_calls(text: str, calls: Sequence[ToolCall]) -> str:
    def message(call: ToolCall) -> str:
        arguments = json.dumps(call.arguments, ensure_ascii=False, separators=(",", ":"))
        return f"{_TO}{call.name}{_AS_JSON}{arguments}"

    preamble = f"{_PREAMBLE}{text}{_END}{_ASSISTANT}" * bool(text)
    return preamble + f"<|call|>{_ASSISTANT}".join(map(message, calls))


def _write_turns(turns: Sequence[Turn], thinking: bool) -> Iterator[str]:
    later: list[str] = []  # other models' parallel calls, each of which goes before its result
    for turn in [*turns, None]:
        if turn and turn.role == "tool":
            yield f"{_START}functions.{turn.tool} to=assistant{_PREAMBLE}{turn.text}{_END}"
            yield later.pop(0) if later else ""
            continue
        yield from later
        later = []
        if turn and turn.role == "user":
            yield f"{_START}user{_MESSAGE}{turn.text}{_END}"
        elif turn and turn.calls:
            yield f"{_ASSISTANT}{_ANALYSIS}{turn.reasoning}{_END}" * bool(turn.reasoning)
            yield f"{_ASSISTANT}{_write_calls(turn.text, turn.calls[:1])}<|call|>"
            later = [f"{_ASSISTANT}{_write_calls('', [call])}<|call|>" for call in turn.calls[1:]]
        elif turn:
            yield f"{_ASSISTANT}{_FINAL}{turn.text}{_END}"
    yield _ASSISTANT + _ANALYSIS * thinking


HARMONY = ChatFormat(
    "Harmony",
    signature=_CHANNEL,
    call_tags=(_TO,),
    syntaxes=(_Syntax,),
    grammar=_Grammar,
    write_calls=_write_calls,
    always_enforced=True,
    vllm_parsers=("", "openai"),
    think_open=_ANALYSIS,
    think_close=_END,
    is_padded=False,
    gap=_ASSISTANT,
    text_open=_FINAL,
    headers=_Messages,
    efforts=("low", "medium", "high"),
    own_tags=(_START, _CHANNEL, _MESSAGE, _END, "<|constrain|>"),
    stop_tags=("<|return|>", "<|call|>"),
    turns=OwnTurns(_write_turns, _START, _END, _TEMPLATE, thinks=True, has_own_system_turn=True),
)
