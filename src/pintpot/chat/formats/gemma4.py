"""Gemma 4's turns and calls. A tool's result stays inside the model's turn.

    <|turn>model
    <|channel>thought
    REASONING<channel|>TEXT<|tool_call>call:NAME{key:<|"|>text<|"|>,n:3}<tool_call|>

Its values are JSON's, but keys are bare, and nothing in a string is escaped.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

from pintpot.chat.calls import ToolCall
from pintpot.chat.formats.base import ChatFormat, OwnTurns, Turn
from pintpot.chat.formats.gemma4_calls import CLOSE, OPEN, QUOTE, GemmaSyntax, write_value
from pintpot.chat.formats.gemma4_grammar import GemmaGrammar

_START, _END = "<|turn>", "<turn|>"
_THINK, _THOUGHT = "<|channel>thought\n", "<channel|>"
_RESULT, _RESULT_END = "<|tool_response>", "<tool_response|>"

_TEMPLATE = """
{%- macro text(value) %}<|"|>{{ value }}<|"|>{% endmacro %}
{%- macro texts(values) %}[{% for each in values %}{{ text(each) }}{{ ',' * (not loop.last) }}
{%- endfor %}]{% endmacro %}
{%- macro shape(of) %}{{ '{' }}
{%- if of.description %}description:{{ text(of.description) }},{% endif %}
{%- if of.enum %}enum:{{ texts(of.enum) }},{% endif %}
{%- if 'items' in of %}items:{{ shape(of['items']) }},{% endif %}
{%- if of.nullable %}nullable:true,{% endif %}
{%- if of.properties %}properties:{{ '{' }}{% for key, each in of.properties | dictsort %}
{{- key }}:{{ shape(each) }}{{ ',' * (not loop.last) }}{% endfor %}},{% endif %}
{%- if of.required %}required:{{ texts(of.required) }},{% endif -%}
type:{{ text(of.type | upper) }}}{% endmacro %}
{%- set system = messages[0].role == 'system' %}
{{- bos_token }}
{%- if enable_thinking or tools or system %}
{{- '<|turn>system\\n' }}{{ '<|think|>\\n' if enable_thinking }}
{{- messages[0].content | trim if system }}
{%- for tool in (tools or []) | map(attribute='function') -%}
<|tool>declaration:{{ tool.name }}{description:{{ text(tool.description) -}}
,parameters:{{ shape(tool.parameters) }}}<tool|>
{%- endfor %}
{{- '<turn|>\\n' }}
{%- endif %}
{#- pintpot writes the turns, with their <|tool_call> and <|channel>thought. -#}
<|turn>user
{{ messages[-1].content }}"""


def _write_calls(text: str, calls: Sequence[ToolCall]) -> str:
    return text + "".join(f"{OPEN}call:{c.name}{write_value(c.arguments)}{CLOSE}" for c in calls)


def _write_turns(turns: Sequence[Turn], thinking: bool) -> Iterator[str]:
    is_open = False  # the model's turn, which goes on after a result
    for is_user, group in groupby(turns, key=lambda turn: turn.role == "user"):
        yield f"{_END}\n" * is_open
        run, is_open = list(group), False
        if is_user:
            yield from (f"{_START}user\n{turn.text.strip()}{_END}\n" for turn in run)
            continue
        yield f"{_START}model\n"
        yield from map(_in_models_turn, run)
        is_open = run[-1].role == "tool"
        yield f"{_END}\n" * (not is_open)
    yield f"{_START}model\n" * (not is_open) + _THINK + _THOUGHT * (not thinking)


def _in_models_turn(turn: Turn) -> str:
    if turn.role == "tool":
        return f"{_RESULT}response:{turn.tool}{write_value({'value': turn.text})}{_RESULT_END}"
    thought = "" if turn.reasoning is None else f"{_THINK}{turn.reasoning}{_THOUGHT}"
    return thought + (_write_calls(turn.text, turn.calls) if turn.calls else turn.text.strip())


GEMMA4 = ChatFormat(
    "Gemma 4",
    signature=OPEN,
    call_tags=(OPEN,),
    syntaxes=(GemmaSyntax,),
    grammar=GemmaGrammar,
    write_calls=_write_calls,
    vllm_parsers=("gemma4", "gemma4"),
    think_open=_THINK,
    think_close=_THOUGHT,
    call_close=CLOSE,
    is_padded=False,
    gap="",
    own_tags=(OPEN, CLOSE, QUOTE, "<|channel>", _THOUGHT, _RESULT_END),
    stop_tags=(_END, _RESULT, "<eos>"),
    turns=OwnTurns(_write_turns, _START, _END, _TEMPLATE, thinks=False),
)
