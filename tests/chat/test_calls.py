"""Parsing tool calls. The expected values in tool_calls.jsonl are model-labelled."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pintpot.chat import ChatTemplate, Conversation, Tokenizer, ToolCall, parse_output
from pintpot.chat.calls import join_calls, whole_calls
from pintpot.chat.output.parser import ParserConfig
from pintpot.chat.output.reader import Output, OutputReader
from pintpot.chat.tools import read_tools
from tests.support.model_files.vocabulary import byte_vocabulary
from tests.support.scripted import call_text
from tests.support.tools import INTEGER, STRING, tool

with Path(__file__).with_name("tool_calls.jsonl").open(encoding="utf-8") as file:
    CASES = [json.loads(line) for line in file]
TOOLS = [tool("f", {"a": STRING, "b": STRING, "n": INTEGER})]
CALL = call_text("f", a="x")
OPEN = "<tool_call>\n<function=f>\n<parameter=a>\n"


def stream(chunks, tools=TOOLS, thinking=False, ended=True):
    reader = OutputReader(ParserConfig(thinking, read_tools(tools)))
    return [delta for chunk in chunks for delta in reader.feed(chunk)] + reader.finish(ended)


def pieces_of(deltas):
    return [piece for delta in deltas for piece in delta.calls]


def output_of(deltas):
    reasoning, content = ("".join(delta[i] for delta in deltas) for i in (0, 1))
    return Output(reasoning, content, whole_calls(pieces_of(deltas)))


def cut(text, places):
    data = text.encode()
    return [data[a:b] for a, b in pairwise([0, *sorted(places), len(data)])]


def bytewise(text):
    return cut(text, range(len(text.encode())))


def parse(text, tools=TOOLS, thinking=False):
    whole = parse_output(text, tools, thinking)
    assert output_of(stream(bytewise(text), tools, thinking)) == whole
    return whole


def exactly(calls):
    """As JSON, since True == 1 == 1.0."""
    return json.dumps([{"name": call.name, "arguments": call.arguments} for call in calls])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_each_case_however_it_is_cut(case):
    text, tools, thinking = case["text"], case["tools"], case["thinking"]
    output = parse(text, tools, thinking)
    assert output.reasoning.strip() == case["reasoning"].strip()
    assert output.content.strip() == case["content"].strip()
    assert exactly(output.calls) == json.dumps(case["calls"])
    size = len(text.encode())
    for places in [[at] for at in range(size)] + [range(0, size, n) for n in range(2, 12)]:
        assert output_of(stream(cut(text, places), tools, thinking)) == output


FRAGMENTS = [
    CALL,
    OPEN,
    "<tool_call>",
    "</tool_call>",
    "<function=f>",
    "<function=g>",
    "</function>",
]
FRAGMENTS += [
    "<parameter=b>",
    "<parameter=n>",
    "</parameter>",
    "</think>",
    "\n",
    "\n",
    " ",
    "1",
    "é",
]


@settings(max_examples=600)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.booleans(), st.booleans())
def test_any_output_streams_as_it_parses_whole(fragments, thinking, ended):
    text = "".join(fragments)
    whole = stream([text.encode()], TOOLS, thinking, ended)
    for chunks in (bytewise(text), [fragment.encode() for fragment in fragments]):
        deltas = stream(chunks, TOOLS, thinking, ended)
        assert output_of(deltas) == output_of(whole)
        calls = join_calls(pieces_of(deltas))
        assert [c.arguments for c in calls] == [c.arguments for c in join_calls(pieces_of(whole))]
        assert [call.index for call in calls] == list(range(len(calls)))
        in_call = False
        for delta in deltas:
            assert not (in_call and (delta.content or delta.reasoning))
            in_call = not delta.calls[-1].last if delta.calls else in_call


# Tags may stand anywhere but at the edge of a line, where nothing tells them from the call's own.
TAGS = ["</parameter>", "</function>", "</tool_call>", "<parameter=a>", "</think>", "<tool_call>"]
TEXTS = st.lists(
    st.text(max_size=6)
    | st.sampled_from(["\n", "  ", "\\n", '"', "&amp;", "null", "7", "{}", "\r\n"])
    | st.sampled_from(TAGS).map("'{}'".format),
    max_size=6,
).map("".join)
NUMBERS = st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)
TYPED = st.one_of(
    st.tuples(st.just(schema), values)
    for schema, values in [
        (STRING, TEXTS),
        (INTEGER, st.integers()),
        ({"type": "number"}, NUMBERS | st.integers()),
        ({"type": "boolean"}, st.booleans()),
        ({"type": "array"}, st.lists(VALUES, max_size=3)),
        ({"$ref": "#/$defs/O"}, st.dictionaries(TEXTS, VALUES, max_size=3)),
        ({"anyOf": [INTEGER, {"type": "null"}]}, st.none() | st.integers()),
        ({"type": ["string", "null"]}, st.none() | TEXTS.filter(lambda text: text != "null")),
    ]
)
NAMES = st.text("ab_-.:0é", min_size=1, max_size=5)


@pytest.fixture(scope="module")
def real_template(template_source):
    return ChatTemplate(template_source, Tokenizer(byte_vocabulary(), 264))


@settings(max_examples=150)
@given(
    st.dictionaries(NAMES, st.dictionaries(NAMES, TYPED, max_size=4), min_size=1, max_size=3),
    st.sampled_from(["", "Some words.", "a < b\n\nc"]),
    st.sampled_from(["", "Plan."]),
)
def test_calls_rendered_by_the_real_template_parse_back(real_template, typed, content, reasoning):
    defs = {"$defs": {"O": {"type": "object"}}}
    tools = [tool(n, {k: s for k, (s, _) in each.items()}, **defs) for n, each in typed.items()]
    calls = [ToolCall(n, {k: v for k, (_, v) in each.items()}) for n, each in typed.items()]
    sent = [{"function": {"name": c.name, "arguments": json.dumps(c.arguments)}} for c in calls]
    asked = [{"role": "user", "content": "Go"}]
    answer = {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": sent}
    prompt = real_template.render(Conversation(asked, tools))
    both = Conversation([*asked, answer], tools, {"add_generation_prompt": False})
    text = real_template.render(both).removeprefix(prompt).removesuffix("<|im_end|>\n")
    output = parse(text, tools, thinking=True)
    assert (output.reasoning, output.content) == (reasoning, content)
    assert exactly(output.calls) == exactly(calls)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (INTEGER, "7.0", 7),
        (INTEGER, " 12345678901234567890123 ", 12345678901234567890123),
        (INTEGER, "7.5", "7.5"),
        (INTEGER, "true", "true"),
        (INTEGER, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None", "None"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": ["string", "array"]}, "[1,2]", [1, 2]),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"enum": [1, 2]}, "1", 1),
        ({"enum": ["1", 1]}, "1", "1"),
        ({"allOf": [{"description": "x"}, INTEGER]}, "1", 1),
        ({"oneOf": [{"const": True}, {"const": "all"}]}, "true", True),
        ({"items": STRING}, '["a\nb"]', ["a\nb"]),
        ({"type": "array"}, '["\\ud800"]', ["\ud800"]),
        ({"type": "array"}, "[" * 99 + "]" * 99, "[" * 99 + "]" * 99),
        ({"$ref": "#/properties/a"}, "00420", "00420"),
        ({"$ref": "#"}, '{"a": {}}', {"a": {}}),
        ({"anyOf": 3, "type": [{}], "$ref": [], "enum": "x"}, "[1]", [1]),
        (True, '"quoted"', '"quoted"'),
    ],
)
def test_only_the_schema_gives_a_value_its_type(schema, text, value):
    output = parse(call_text("f", a=text), [tool("f", {"a": schema})])
    assert exactly(output.calls) == exactly([ToolCall("f", {"a": value})])


@pytest.mark.parametrize(
    ("parameters", "value"),
    [
        ({"properties": {"b": INTEGER}}, "1"),
        ({"properties": {}, "additionalProperties": INTEGER}, 1),
        ({"type": "object"}, 1),
        ({"anyOf": [{"properties": {"b": STRING}}, {"properties": {"a": INTEGER}}]}, 1),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": INTEGER}}}}, 1),
        ("nonsense", "1"),
    ],
)
def test_a_parameter_is_looked_up_through_the_whole_schema(parameters, value):
    output = parse(call_text("f", a="1"), [{"name": "f", "parameters": parameters}])
    assert output.calls == [ToolCall("f", {"a": value})]


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("<function=f><parameter=a>x</parameter><parameter=n>1</parameter></function>", ("x", 1)),
        (OPEN + "x</parameter>\n<parameter=n>\n1</parameter>\n</function>", ("x", 1)),
        (OPEN + "x\n<parameter=n>\n1\n</parameter>\n</tool_call>", ("x", 1)),
        (OPEN + "x\n</parameter>", ("x",)),
        (OPEN + "</parameter>\n</function>", ("",)),
        (call_text("f", a="x\n</parameter>\ny\n</function>"), ("x\n</parameter>\ny\n</function>",)),
        (call_text("f", a="x</parameter>\n<parameter=z>"), ("x</parameter>\n<parameter=z>",)),
        (call_text("f", a="'</parameter></function>'"), ("'</parameter></function>'",)),
    ],
)
def test_slips_are_forgiven_and_tags_in_values_kept(text, arguments):
    assert parse(text) == Output("", "", [ToolCall("f", dict(zip("an", arguments, strict=False)))])


@pytest.mark.parametrize(
    "text",
    [
        "<function=g>\n</function>",
        "Write <function=f></function> to call.",
        "<tool_call> wraps <function=f> calls.\n\n",
        "It ends with </tool_call>, and starts <tool_call>\n<func",
    ],
)
def test_what_only_resembles_a_call_stays_text(text):
    assert parse(text) == Output("", text, [])


def test_with_no_tools_nothing_is_a_call():
    assert parse(CALL, []) == Output("", CALL, [])


def test_text_around_calls_and_an_unknown_tool_are_kept():
    output = parse(f"Before.\n\n{call_text('g', n='1')}\nAfter.")
    assert output == Output("", "Before.\nAfter.", [ToolCall("g", {"n": "1"})])


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "values"),
    [
        (f"A\n{CALL}\n{CALL}\n", "A", "", ["x", "x"]),
        (f"{CALL}\nNo.\n{call_text('f', a='y')}", f"{CALL}\nNo.", "", ["y"]),
        (f"{CALL}\n</think>\n\n{CALL}", CALL, "", ["x"]),
        (f"{CALL}\n</think>\n\nDone.", CALL, "Done.", []),
        (f"{CALL}\nHmm.", f"{CALL}\nHmm.", "", []),
        (f"{OPEN}no\n</think>\n\nDone.", f"{OPEN}no", "Done.", []),
        (f"{OPEN}no\n{CALL}", f"{OPEN}no", "", ["x"]),
        (call_text("f", a="'</think>'"), "", "", ["'</think>'"]),
    ],
)
def test_a_call_in_the_reasoning_is_real_only_if_it_ends_the_output(
    text, reasoning, content, values
):
    calls = [ToolCall("f", {"a": value}) for value in values]
    assert parse(text, thinking=True) == Output(reasoning, content, calls)


def test_a_string_is_sent_while_it_is_written():
    reader = OutputReader(ParserConfig(tools=read_tools(TOOLS)))
    (first,) = join_calls(pieces_of(reader.feed(f'{OPEN}say "hi"\n'.encode())))
    assert (first.name, first.first, first.arguments) == ("f", True, '{"a": "say \\"hi\\"')
    (second,) = pieces_of(reader.feed(b"more"))
    assert (second.id, second.first, second.arguments) == (first.id, False, "\\nmore")


def test_a_call_that_is_cut_short_is_never_closed():
    text = call_text("f", a="one\ntwo", n=100)
    for end in range(len(OPEN), text.index("</function>") + len("</function")):
        (call,) = join_calls(pieces_of(stream([text[:end].encode()], ended=False)))
        assert not call.last
        with pytest.raises(json.JSONDecodeError):
            json.loads(call.arguments)


@pytest.mark.parametrize("name", ["f", "a->b", "list<int>", "<f"])
def test_names_that_the_request_has_may_hold_angle_brackets(name):
    arguments = {"n>": 1, "a": "x", "<b>": "y"}
    tools = [tool(name, {"n>": INTEGER, "a": STRING, "<b>": STRING})]
    assert exactly(parse(call_text(name, **arguments) * 2, tools).calls) == json.dumps(
        [{"name": name, "arguments": arguments}] * 2
    )


@settings(max_examples=100)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.booleans())
def test_such_names_change_no_other_output(fragments, thinking):
    text = "".join(fragments)
    assert parse(text, [*TOOLS, tool("<g>", {})], thinking) == parse_output(text, TOOLS, thinking)


@pytest.mark.parametrize("name", ["a<>b", "<>", "Vec<T>", "a>"])
@pytest.mark.parametrize("offered", [True, False])
def test_a_tools_name_may_hold_angle_brackets_however_the_call_is_laid_out(name, offered):
    inline = f"<tool_call><function={name}><parameter=a>x</parameter></function></tool_call>"
    tools = [tool(name if offered else "f", {"a": STRING})]
    output = parse(call_text(name, a="x") + inline, tools)
    assert output == Output("", "", [ToolCall(name, {"a": "x"})] * 2)


@pytest.mark.parametrize(
    "ending",
    [
        "\n</parameter>\n</invoke>\n</tool_call>",
        "\n</parameter>\n</function_call>",
        "\n</parameters>\n</function>\n</tool_call>",
        "\n</parameter >\n</function>",
        "\n</parameter>\n</function>\n</tool_call>\n</parameter>\n</function>",
    ],
)
def test_any_wrong_or_extra_closing_tag_is_forgiven(ending):
    assert parse(f"{OPEN}x{ending}") == Output("", "", [ToolCall("f", {"a": "x"})])


def test_a_value_may_be_a_python_literal():
    output = parse(call_text("f", a="{'on': True, 'at': (1, None)}"), [tool("f", {"a": {}})])
    assert output.calls[0].arguments == {"a": "{'on': True, 'at': (1, None)}"}  # it may be a string
    typed = [tool("f", {"a": {"type": "object"}})]
    output = parse(call_text("f", a="{'on': True, 'at': (1, None)}"), typed)
    assert output.calls[0].arguments == {"a": {"on": True, "at": [1, None]}}
