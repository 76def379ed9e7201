import pytest
from hypothesis import given
from hypothesis import strategies as st

from pintpot.chat.output.parser import ParserConfig
from pintpot.chat.output.reader import OutputReader


def read(chunks, stop=(), thinking=False):
    reader = OutputReader(ParserConfig(thinking), stop)
    deltas = [delta for chunk in chunks for delta in reader.feed(chunk)] + reader.finish(True)
    reasoning, content = ("".join(delta[i] for delta in deltas) for i in (0, 1))
    return reasoning, content, reader.stop_string


@pytest.mark.parametrize(
    ("text", "stop", "thinking", "expected"),
    [
        ("é中😀", (), False, ("", "é中😀", None)),
        ("one END two", ("END", ""), False, ("", "one ", "END")),
        ("aaab", ("aab",), False, ("", "a", "aab")),
        ("abcd", ("abcd", "bc"), False, ("", "a", "bc")),
        ("nearly EN", ("END",), False, ("", "nearly EN", None)),
        ("a\n\nb\n</think>\n\n  c\n", (), True, ("a\n\nb", "  c\n", None)),
        ("a</think>b</think>c", (), True, ("a", "b</think>c", None)),
        ("cut at </thi", (), True, ("cut at </thi", "", None)),
        ("a</think>b.c", (".",), True, ("a", "b", ".")),
        ("\nno </think> block", (), False, ("", "\nno </think> block", None)),
    ],
)
def test_whole_and_byte_by_byte(text, stop, thinking, expected):
    data = text.encode()
    assert read([data], stop, thinking) == expected
    assert read([bytes([byte]) for byte in data], stop, thinking) == expected


@given(
    st.lists(st.sampled_from([b"a", b"b", b"\n", b"</", b"think>", b"</think>", b"\xc3", b"\xa9"])),
    st.lists(st.text("ab\né", min_size=2, max_size=4), max_size=3),
    st.booleans(),
)
def test_cutting_changes_nothing(chunks, stop, thinking):
    assert read(chunks, stop, thinking) == read([b"".join(chunks)], stop, thinking)


def test_text_is_held_only_while_it_may_be_a_stop_string():
    reader = OutputReader(ParserConfig(), ["END"])
    assert [d.content for data in (b"an E", b"N", b"O") for d in reader.feed(data)] == [
        "an ",
        "ENO",
    ]


def test_half_a_character_at_the_end_is_marked():
    assert read([b"a\xe4\xb8"])[1] == "a\ufffd"
