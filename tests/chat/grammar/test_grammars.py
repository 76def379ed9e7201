"""Whatever a grammar lets a model write, the parser reads back as something its schema allows."""

import json

import jsonschema_rs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pintpot.chat import Tokenizer, parse_output
from pintpot.chat.guided.compiler import GrammarCompiler
from pintpot.chat.tools import read_tools
from pintpot.errors import RequestError
from tests.support.model_files.vocabulary import byte_vocabulary
from tests.support.scripted import call_text
from tests.support.tools import INTEGER, STRING, tool

BYTES = Tokenizer(byte_vocabulary(), 264)
NODE = {
    "type": "object",
    "properties": {"next": {"$ref": "#/$defs/N"}},
    "additionalProperties": False,
}
VALUES = [
    STRING,
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": r"^[a-c]{2}/\d+$"},
    {"type": "string", "pattern": "^a", "maxLength": 3},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"enum": ["a b", 'say "e\u0301"', 3, None]},
    {"type": "integer", "minimum": 3, "maximum": 40},
    {"type": ["boolean", "null"]},
    {"anyOf": [{"const": "all"}, {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}]},
    {"$ref": "#/$defs/N"},
]


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(BYTES)


def allowed(constraint, tokenizer=BYTES):
    logits = np.zeros(tokenizer.vocab_size, np.float32)
    constraint.restrict(logits)
    return logits == 0


def accepts(constraint, text, tokenizer=BYTES):
    constraint = constraint.copy()
    for token in [*tokenizer.encode(text), max(tokenizer.stop_ids)]:
        if not allowed(constraint, tokenizer)[token]:
            return False
        constraint.accept(token)
    return True


def babble(constraint, seed, more=()):
    """A random model that is fond of tags."""
    random = np.random.default_rng(seed)
    words = ["\n</parameter>\n", "</parameter>", "\n</function>", "<parameter=a>", *'\n"}]1a']
    words += more
    tokens, wish = [], []
    while len(tokens) < 5000:
        mask = allowed(constraint)
        if mask[max(BYTES.stop_ids)]:
            return BYTES.decode(tokens)
        if not (wish and mask[wish[0]]):
            wish = BYTES.encode(words[random.integers(len(words))])
        if not mask[wish[0]]:
            wish = [int(random.choice(np.flatnonzero(mask)))]
        tokens.append(wish.pop(0))
        constraint.accept(tokens[-1])
    raise AssertionError(f"no end to {BYTES.decode(tokens[:300])!r}")


def calls_to(compiler, *tools, required=True, parallel=True, instead=None):
    return compiler.calls(list(read_tools(tools).values()), required, parallel, instead)


@pytest.mark.parametrize("value", VALUES)
def test_a_required_call_fits_its_schema(compiler, value):
    extra = {"required": ["a"], "additionalProperties": False, "$defs": {"N": NODE}}
    offered = tool("f", {"b": STRING, "a": value}, **extra)
    for seed in range(6):
        text = babble(calls_to(compiler, offered), seed)
        output = parse_output(text, [offered])
        assert (output.content, len(output.calls)) == ("", 1), text
        schema = offered["function"]["parameters"]
        jsonschema_rs.validate(schema, output.calls[0].arguments, validate_formats=True)


@pytest.mark.parametrize("value", VALUES)
def test_json_fits_its_schema(compiler, value):
    schema = {**value, "$defs": {"N": NODE}}
    for seed in range(3):
        jsonschema_rs.validate(schema, json.loads(babble(compiler.json(schema), seed)))


STRICT = tool("s", {"path": STRING, "n": INTEGER}, strict=True, required=["path"])
LOOSE = tool("loose", {"n": INTEGER})
GOOD = call_text("s", n=1, path="a\n\n<b>")


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ({}, GOOD, True),
        ({}, f"{GOOD}\n{call_text('loose', n=2)}", True),
        ({"parallel": False}, f"{GOOD}\n{GOOD}", False),
        ({}, "No call.", False),
        ({}, call_text("s", n=1), False),
        ({}, call_text("s", path="a", n="x"), False),
        ({}, call_text("s", path="a", other="x"), False),
        ({}, call_text("unknown"), False),
        ({"required": False}, "Only <tool_call> and a <function=x> in text.", True),
        ({"required": False}, f"First.\n\n{GOOD}\n{GOOD}", True),
        ({"required": False}, call_text("loose", other="x"), True),
        ({"required": False}, "First. " + call_text("s", n=1), False),
        ({"required": False}, "Bare.\n<function=s>\n</function>", False),
        ({"required": False, "instead": INTEGER}, "12", True),
        ({"required": False, "instead": INTEGER}, GOOD, True),
        ({"required": False, "instead": INTEGER}, "Words", False),
    ],
)
def test_what_is_allowed(compiler, options, text, expected):
    assert accepts(calls_to(compiler, STRICT, LOOSE, **options), text) == expected


def test_no_calls(compiler):
    assert accepts(compiler.no_calls(), "A <function> and a <tool>.")
    assert not accepts(compiler.no_calls(), GOOD)


def test_qwens_own_tokens_pass(qwen):
    compiler = GrammarCompiler(qwen)
    calls = calls_to(compiler, STRICT, required=False)
    assert accepts(calls, f"Grüße 👋🏽\n\n{GOOD}\n{call_text('s', path='<think> 你好')}", qwen)
    assert not accepts(calls, call_text("s", n=1), qwen)
    assert not allowed(calls, qwen)[[248045, 248300]].any()  # a control token, and padding
    assert accepts(compiler.json({"type": "object"}), '{\n  "a": [1, "é"]\n}', qwen)


def chain(length):
    links = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    "hard",
    [
        {"type": "string", "maxLength": 2**40},
        {"type": "string", "pattern": "(?<=a)(b)\\1"},
        {"type": "string", "pattern": "^a$", "minLength": 5},
        {"type": "string", "minLength": 5, "maxLength": 2},
        {"type": "array", "uniqueItems": True, "not": {"const": []}, "items": {"format": "odd"}},
        {"type": "integer", "minimum": 5, "maximum": 1},
        {"$ref": "other.json#/a"},
        {"type": 7, "properties": [], "required": "a", "enum": []},
        {"enum": ["\ud800", "\x00\x7f"]},
        False,
        chain(5000),
    ],
    ids=lambda hard: ascii(hard)[:50],
)
def test_a_hard_schema_gives_way_and_the_rest_holds(compiler, hard):
    defs = {"$defs": hard.get("$defs", {}) if hard else {}}
    offered = tool("f", {"n": {"const": 1}, "a": hard}, **defs)
    (call,) = parse_output(babble(calls_to(compiler, offered), 0), [offered]).calls
    assert (call.arguments.keys(), call.arguments["n"]) == ({"a", "n"}, 1)
    assert isinstance(json.loads(babble(compiler.json(offered["function"]["parameters"]), 0)), dict)


KEYWORDS = st.sampled_from(
    ["type", "properties", "required", "enum", "const", "$ref", "anyOf", "allOf", "oneOf", "items"]
) | st.sampled_from(["pattern", "format", "maxLength", "additionalProperties", "a", "x-guidance"])
WORDS = ["string", "object", "null", "a", "#", "#/properties/a", "(", "\\", "/\n", "\ud800", ""]
NONSENSE = st.recursive(
    st.sampled_from([*WORDS, None, True, -1, 3, 2**70, float("nan")]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
    max_leaves=12,
)


@given(st.dictionaries(KEYWORDS, NONSENSE, min_size=1, max_size=4))
def test_nonsense_for_a_schema_still_forces_a_call(compiler, nonsense):
    assert not accepts(compiler.json(nonsense), "Words")
    for offered in (tool("f", {"a": nonsense}), {"name": "f", "parameters": nonsense}):
        assert not accepts(calls_to(compiler, offered), "Words")
        assert len(parse_output(call_text("f", a="1"), [offered]).calls) == 1


def test_a_dead_end_frees_the_rest_of_the_answer(compiler, caplog):
    endless = {"type": "object", "properties": {"a": {"$ref": "#/properties/a"}}, "required": ["a"]}
    assert accepts(compiler.json(endless), '{"a": 1}')
    assert "not held to its format" in caplog.text


def test_many_tools_with_many_parameters(compiler, caplog):
    wide = tool("wide", {f"p{i}": INTEGER for i in range(70)}, required=["p3"])
    many = [tool(f"t{n}", {f"p{i}": {"maxLength": 99 + n} for i in range(8)}) for n in range(200)]
    constraint = calls_to(compiler, wide, *many)
    assert accepts(constraint, call_text("wide", p3=1, p69=2))
    assert accepts(constraint, call_text("t199", **{f"p{7 - i}": "x" for i in range(8)}))
    assert not accepts(constraint, call_text("t199", p0="x"))
    assert not caplog.records


@pytest.mark.parametrize("grammar", ['root ::= "yes" | "no"', 'start: "yes" | "no"'])
def test_gbnf_and_lark(compiler, grammar):
    assert [accepts(compiler.from_source(grammar), text) for text in ("no", "not")] == [True, False]


@pytest.mark.parametrize(
    "grammar", ["root ::= missing", "start: (", "root ::= " + "(" * 9999, " " * 300_000]
)
def test_a_broken_grammar_is_refused(compiler, grammar):
    with pytest.raises(RequestError, match="grammar cannot be used"):
        compiler.from_source(grammar)


def test_every_option_of_a_long_list_is_allowed(compiler):
    offered = tool("f", {"a": {"oneOf": [{"const": str(n), "title": "A"} for n in range(2500)]}})
    constraint, last = calls_to(compiler, offered), call_text("f", a="2499")
    assert [accepts(constraint, text) for text in (last, call_text("f", a="2500"))] == [True, False]
    assert parse_output(last, [offered]).calls[0].arguments == {"a": "2499"}


def test_only_what_cannot_be_compiled_is_left_out_and_the_log_names_it(caplog):
    compiler = GrammarCompiler(BYTES)
    members = {
        "a": {"type": "string", "pattern": "^(?!x)", "maxLength": 2},
        "b": {"type": "array", "uniqueItems": True, "items": {"type": "integer", "maximum": 5}},
    }
    offered = tool("f", members, minProperties=1)
    schema = tool("f", members)["function"]["parameters"]
    for a, b, fits in (("x", 5, True), ("xxx", 5, False), ("x", 6, False)):
        assert accepts(compiler.json(schema), json.dumps({"a": a, "b": [b]})) == fits
        assert accepts(calls_to(compiler, offered), call_text("f", a=a, b=[b])) == fits
    assert caplog.messages == [
        "In the schema of the answer, not enforced: pattern, uniqueItems",
        "In the schema of the tool 'f', not enforced: minProperties, pattern, uniqueItems",
    ]


def test_a_number_cannot_go_on_for_ever_but_a_string_of_digits_can(compiler):
    long, usual = "7" * 40, "-12345678901234567890.12345678901234567"
    for make, spell in (
        (compiler.json, str),
        (lambda s: calls_to(compiler, tool("f", {"a": s})), lambda text: call_text("f", a=text)),
    ):
        assert accepts(make({"type": "number"}), spell(usual))
        for text in (f"[{long}]", f"[0.{long}]", f"[1e{long}]"):
            assert not accepts(make({"type": "array"}), spell(text))
        assert accepts(make({"type": "array"}), spell(f'["{long}"]'))
    assert accepts(compiler.from_source("root ::= [0-9]+"), long)


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= <think> inside </think> "<a>" # <not>\ninside ::= !</think>*',
        'root ::= <[259]> (!<[256-258, 260]>)* <[260]> [<] "a>"',
    ],
)
def test_gbnf_may_name_tokens(compiler, grammar):
    constraint = compiler.from_source(grammar)
    assert accepts(constraint, "<think>any text</think><a>")
    assert not accepts(constraint, "any text</think><a>")
    assert not accepts(constraint, "<think></think></think><a>")


@pytest.mark.parametrize("token", ["<[999]>", "<[5-2]>", "<other>"])
def test_a_token_that_the_model_lacks_is_named(compiler, token):
    with pytest.raises(RequestError, match=r"not (a|one) token"):
        compiler.from_source(f"root ::= {token}")
