import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pintpot.server.page.highlight import MAX_LINE, highlight
from pintpot.server.page.markdown import MAX_DEPTH, parse

FRAGMENTS = ["\n", "\n\n", "\r\n", "\r", "  ", "    ", "text", "🍺", "\f", "1", ". ", "- ", "> "]
FRAGMENTS += ["# ", "```", "**", "|a|b|\n", "|-|-|\n", "---", "=="]


def node(tag, *children, **attributes):
    return {"tag": tag, "children": list(children), **attributes}


@pytest.mark.parametrize(
    ("text", "children"),
    [
        ("a<b>&amp;\n~~c~~", ["a<b>&", node("br"), node("s", "c")]),
        ("[a](HTTPS://x.example)", [node("a", "a", href="HTTPS://x.example")]),
        ("<me@x.example>", [node("a", "me@x.example", href="mailto:me@x.example")]),
        ("![a](http://x.example/a.png)", [node("a", "a", href="http://x.example/a.png")]),
        ("![a](data:image/png;base64,AA)", [node("span", "a")]),
        ("[a](//x.example)", [node("span", "a")]),
        ("[a](vscode://file/x)", [node("span", "a")]),
        ("[a](javascript:x)", ["[a](javascript:x)"]),
    ],
)
def test_inline_markup(text, children):
    assert parse(text)["blocks"] == [node("p", *children)]


def test_nesting_is_bounded_and_keeps_its_text():
    tree = json.dumps(parse("*" * 4000 + "core" + "*" * 4000)["blocks"])
    assert tree.count('"tag"') == MAX_DEPTH
    assert "core" in tree


def test_only_the_last_blocks_are_parsed_again():
    result = parse("a\r\n\r\n# b\n- c\n\n```\nd")
    assert (result["settled"], result["rest"]) == (2, "- c\n\n```\nd")


@given(st.lists(st.sampled_from(FRAGMENTS), min_size=20, max_size=60))
def test_parsing_as_the_text_grows_gives_what_parsing_it_whole_does(fragments):
    text, settled, rest = "", [], ""
    for character in "".join(fragments):
        text += character
        result = parse(rest + character)
        assert settled + result["blocks"] == parse(text)["blocks"]
        settled += result["blocks"][: result["settled"]]
        rest = result["rest"]


@pytest.mark.parametrize("language", ["Python", "c++", "json", "html", "console", "diff", "php"])
def test_highlighting_keeps_every_character(language):
    code = '\n$ if (a <b> 1) { "🍺\\n" } # c\n-\tx\r\n\n\n<a href="'
    runs = highlight(code, language, math.inf)
    assert "".join(run if isinstance(run, str) else run["children"][0] for run in runs) == code
    assert any(isinstance(run, dict) for run in runs)


@pytest.mark.parametrize(
    ("code", "language", "deadline"),
    [("if a", "no such", math.inf), ("1" * (MAX_LINE + 1), "c", math.inf), ("if a", "c", 0)],
    ids=["unknown", "long", "late"],
)
def test_other_code_has_no_colours(code, language, deadline):
    assert highlight(code, language, deadline) == [code]
