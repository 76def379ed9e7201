"""Each chat format, from the template that shows it to the calls that come back."""

import json
from contextlib import closing
from dataclasses import replace

import jsonschema_rs
import numpy as np
import pytest
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st

from pintpot.chat import ChatTemplate, Conversation, ToolCall, parse_output
from pintpot.chat.calls import join_calls
from pintpot.chat.formats import GENERIC, GRANITE, HERMES, QWEN, format_of
from pintpot.chat.guided.compiler import GrammarCompiler
from pintpot.chat.output.parser import ParserConfig
from pintpot.chat.output.reader import Output, OutputReader
from pintpot.chat.tools import read_tools
from pintpot.runtime import Answer, TextRequest
from tests.chat.grammar.test_grammars import BYTES, NODE, VALUES, accepts, babble, calls_to
from tests.chat.test_calls import TOOLS, bytewise, output_of, pieces_of
from tests.support.model_files.vocabulary import byte_vocabulary
from tests.support.scripted import call_text, scripted_runtime
from tests.support.tools import INTEGER, STRING, tool
from tools.standin import TEMPLATE

# As SmolLM3's and Granite's do, these show the tools and drop the calls.
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)
SHOWN = "{% if tools %}{{ tools | tojson }} Call with TAG.\n{% endif %}"
NO_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}"
TEMPLATES = {
    QWEN: TEMPLATE,
    HERMES: SHOWN.replace("TAG", "<tool_call>") + TURNS + NO_THINKING,
    GRANITE: SHOWN.replace("TAG", "<|tool_call|>") + TURNS,
    GENERIC: TURNS,
}
EVERY = pytest.mark.parametrize("form", TEMPLATES, ids=lambda form: form.name)
OF_JSON = pytest.mark.parametrize("form", [HERMES, GRANITE, GENERIC], ids=lambda form: form.name)
HI = [{"role": "user", "content": "Hi"}]
READ, PICK = tool("read", {"path": STRING}), tool("pick", {"n": {"const": 7}}, strict=True)
CALLS = [ToolCall("read", {"path": 'a "é"\n\\ </tool_call> }'}), ToolCall("pick", {"n": 7})]
X = ToolCall("f", {"a": "x"})
OBJECT = '{"name": "f", "arguments": {"a": "x"}}'


def stream(form, chunks, ended=True, **options):
    reader = OutputReader(ParserConfig(tools=read_tools(TOOLS), format=form, **options))
    return [delta for chunk in chunks for delta in reader.feed(chunk)] + reader.finish(ended)


def parse(form, text, **options):
    whole = output_of(stream(form, [text.encode()], **options))
    assert output_of(stream(form, bytewise(text), **options)) == whole
    return whole


@pytest.fixture(scope="module")
def models():
    base = byte_vocabulary()
    kinds = np.append(base.kinds, TokenType.CONTROL)
    vocabulary = replace(base, tokens=[*base.tokens, "<|tool_call|>"], kinds=kinds)
    made = {
        form: scripted_runtime("llama", template=template, vocabulary=vocabulary, temperature=0)
        for form, template in TEMPLATES.items()
    }

    def run(form, script, messages=HI, request=None, thinking=False, **conversation):
        runtime, backend = made[form]
        backend.say(script)
        asked = Conversation(messages, thinking=thinking, **conversation)
        *run.pieces, done = runtime.stream(TextRequest(asked, use_cache=False, **(request or {})))
        run.prompt = backend.prompts[-1]
        return Answer.of(run.pieces, done)

    yield run
    for runtime, _ in made.values():
        runtime.close()


@EVERY
def test_the_template_tells_the_format(form):
    assert format_of(TEMPLATES[form]) is form
    text = form.write_calls("", [X])
    assert parse_output(text, TOOLS, template=TEMPLATES[form]).calls == [X]


@EVERY
@pytest.mark.parametrize("text", ["", "One moment."])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_come_back_and_return_to_the_prompt_as_written(models, form, text, choice):
    text = "" if choice == "required" else text
    script = form.write_calls(text, CALLS)
    answer = models(form, script, tools=[READ, PICK], tool_choice=choice)
    assert (answer.content, answer.calls, answer.finish_reason) == (text, CALLS, "tool_calls")
    assert '"read"' in models.prompt
    sent = [{"function": {"name": c.name, "arguments": json.dumps(c.arguments)}} for c in CALLS]
    turn = {"role": "assistant", "content": text, "tool_calls": sent}
    models(form, "", [*HI, turn, {"role": "tool", "content": "42"}], tools=[READ, PICK])
    assert "42" in models.prompt
    assert form is QWEN or f"assistant\n{script}<|im_end|>" in models.prompt


@EVERY
def test_tool_choice_and_strict_schemas_hold(models, form):
    wrong = form.write_calls("", [ToolCall("pick", {"n": 8})])
    assert models(form, wrong, tools=[READ, PICK]).calls == [CALLS[1]]
    named = {"tool_choice": "required", "allowed_tools": ["pick"], "parallel_tool_calls": False}
    answer = models(form, "No need.", tools=[READ, PICK], **named)
    assert (answer.content, answer.calls) == ("", [CALLS[1]])
    answer = models(form, form.write_calls("", CALLS), tools=[READ], tool_choice="none")
    assert not answer.calls
    assert not any(tag in answer.content for tag in form.call_tags)
    two = form.write_calls("", CALLS)
    assert models(form, two, tools=[READ, PICK], parallel_tool_calls=False).calls == CALLS[:1]


@EVERY
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_is_cut_short_leaks_nothing(models, form, choice):
    script = form.write_calls("", [ToolCall("read", {"path": "a"})])
    start = 1 if choice == "required" else len("<tool_call>")
    for limit in range(start, script.rindex("}" if "}" in script else "</f"), 3):
        answer = models(
            form, script, request={"max_tokens": limit}, tools=[READ], tool_choice=choice
        )
        assert (answer.content, answer.calls, answer.finish_reason) == ("", [], "length")


@EVERY
def test_an_example_is_no_call_under_the_grammar(models, form):
    text = f"Like this:\n```\n{form.write_calls('', CALLS[:1])}\n```\nI have not run it."
    answer = models(form, text, tools=[READ, PICK])
    assert (answer.content, answer.calls) == (text, [])


@OF_JSON
def test_text_after_the_calls_returns_to_the_prompt_after_them(models, form):
    script = form.write_calls("", CALLS[1:]) + "\nThat should do."
    answer = models(form, script, tools=[PICK])
    sent = [{"function": {"name": "pick", "arguments": answer.calls[0].arguments}}]
    turn = {"role": "assistant", "content": answer.content, "tool_calls": sent}
    models(form, "", [*HI, turn], tools=[PICK])
    assert script in models.prompt


def test_arguments_stream_as_they_are_written(models):
    models(HERMES, HERMES.write_calls("", CALLS[:1]), tools=[READ])
    pieces = [piece for each in models.pieces for piece in each.calls]
    assert len(pieces) > 10
    assert [piece.first for piece in pieces] == [True] + [False] * (len(pieces) - 1)
    assert json.loads(join_calls(pieces)[0].arguments) == CALLS[0].arguments


@pytest.mark.parametrize("tag", ["<tool_call>", "<|tool_call|>"])
@pytest.mark.parametrize("step", [1, -1])
def test_granites_choice_of_tag_and_order_returns_to_the_prompt(models, tag, step):
    members = [("name", "pick"), ("arguments", {"n": 7})]
    script = tag + json.dumps([dict(members[::step]), dict(members[::-step])])
    calls = models(GRANITE, script, tools=[PICK]).calls
    assert calls == CALLS[1:] * 2
    sent = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
    models(GRANITE, "", [*HI, {"role": "assistant", "tool_calls": sent}], tools=[PICK])
    assert script in models.prompt


def test_the_generic_format_reads_xml_too_unless_a_schema_is_promised(models):
    assert models(GENERIC, call_text("read", path="a"), tools=[READ]).calls[0].name == "read"
    answer = models(GENERIC, call_text("pick", n=8), tools=[PICK], request={"max_tokens": 200})
    assert answer.calls == CALLS[1:]


def test_json_cannot_slip_past_a_strict_schema_in_qwens_format(models):
    answer = models(QWEN, HERMES.write_calls("", [ToolCall("pick", {"n": 8})]), tools=[PICK])
    assert ToolCall("pick", {"n": 8}) not in answer.calls
    assert "<tool_call>\n{" not in answer.content


@pytest.mark.parametrize("request_", [None, {"json_schema": INTEGER}], ids=["free", "held"])
def test_a_model_may_open_its_own_reasoning(models, request_):
    answer = models(HERMES, "<think>\nHmm.\n</think>\n\n12", request=request_, thinking=None)
    assert (answer.reasoning, answer.content) == ("Hmm.", "12")
    assert models(HERMES, "12", request=request_, thinking=None).content == "12"
    script = "<think>12345....12"
    answer = models(HERMES, script, request=request_, thinking=None, reasoning_budget=5)
    assert (answer.reasoning, answer.content) == ("12345", "12")


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"<tool_call>{OBJECT}", 1),
        (f"<tool_call>\n{OBJECT[:-1]}\n</tool_call>", 1),
        (f"<tool_call>\n{OBJECT}\n{OBJECT}\n</tool_call>\n</tool_call>", 2),
        (f"<tool_call> [ {OBJECT} ,\n{OBJECT} ]</tool_call>", 2),
        (f"<tool_call>{json.loads(OBJECT)!r}</tool_call>", 1),
        (f"<tool_call>{OBJECT.replace('arguments', 'parameters')}", 1),
        ('<tool_call>{"arguments": "{\\"a\\": \\"x\\"}", "name": "f"}', 1),
        (f'<tool_call>{{"type": "function", "function": {OBJECT}}}', 1),
    ],
)
@EVERY
def test_slips_in_json_are_forgiven(form, text, count):
    assert parse(form, text) == Output("", "", [X] * count)


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>{name} is the form.",
        '<tool_call>{"name": <function-name>, "arguments": <args>}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"a": "never closed',
        '<tool_call>{"name": "f", "arguments": {"a": "x"',
        '<tool_call>{"name": "f", "arguments": {"n": NaN}}',
        '<tool_call>{"name": "f", "a": "x"}',
        '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 5000 + "]" * 5000 + "}}",
    ],
    ids=lambda text: text[:60],
)
def test_json_that_is_no_call_stays_text(text):
    assert parse(HERMES, text) == Output("", text, [])


FRAGMENTS = ["<tool_call>", "</tool_call>", OBJECT, OBJECT[:28], "<think>", "</think>", "```"]
FRAGMENTS += [call_text("f", a="x"), "<function=f>", *'[]{}",\\\n\n `é']


@settings(max_examples=600)
@given(
    st.sampled_from(list(TEMPLATES)),
    st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    st.fixed_dictionaries(dict.fromkeys(["thinking", "may_think", "ended"], st.booleans())),
)
def test_any_output_streams_as_it_parses_whole(form, text, options):
    parse(form, text, **options)
    calls = join_calls(pieces_of(stream(form, bytewise(text), **options)))
    assert [call.index for call in calls] == list(range(len(calls)))


@OF_JSON
@pytest.mark.parametrize("value", VALUES)
def test_whatever_the_grammar_allows_fits_the_schema_of_the_tool_named(form, value):
    extra = {"required": ["a"], "additionalProperties": False, "$defs": {"N": NODE}}
    offered = [tool("f", {"b": STRING, "a": value}, **extra), tool("g", {"a": {"const": [1]}})]
    constraint = calls_to(GrammarCompiler(BYTES, form), *offered)
    for seed in range(4):
        text = babble(constraint.copy(), seed)
        output = parse(form, text, enforced=True)
        assert (output.content, bool(output.calls)) == ("", True), text
        for call in output.calls:
            schema = offered[call.name == "g"]["function"]["parameters"]
            jsonschema_rs.validate(schema, call.arguments, validate_formats=True)


@OF_JSON
@pytest.mark.parametrize("count", [3, 70])
def test_optional_parameters_may_be_left_out(form, count):
    wide = tool("f", {f"p{i}": INTEGER for i in range(count)}, required=[])
    other = tool("g", {"p1": STRING, "p0": STRING})
    constraint = calls_to(GrammarCompiler(BYTES, form), wide, other, required=False)
    good = [ToolCall("f", {}), ToolCall("f", {"p1": 1, "p2": 2})]
    good.append(ToolCall("g", {"p0": "a", "p1": "b"}))
    assert accepts(constraint, form.write_calls("Text", good))
    assert not accepts(constraint, form.write_calls("Text", [ToolCall("f", {"p1": "a"})]))
    assert not accepts(constraint, "<tool_call>\nf(p1=1)")


def test_arguments_are_spelt_as_json_where_a_template_would_spell_them_as_python():
    source = TEMPLATE.replace("value if value is string else value | tojson", "value | string")
    call = {"function": {"name": "f", "arguments": {"a": False, "b": None, "c": "True"}}}
    text = ChatTemplate(source, BYTES).render(
        Conversation([*HI, {"role": "assistant", "tool_calls": [call]}])
    )
    assert call_text("f", a=False, b=None, c="True") in text


def test_a_result_that_the_template_drops_is_shown_as_the_users():
    source = TURNS.replace("m in messages", "m in messages if m.role != 'tool'")
    text = ChatTemplate(source, BYTES).render(
        Conversation([*HI, {"role": "tool", "content": "42"}])
    )
    assert "user\n42" in text


def test_the_demo_model_makes_a_required_call(demo_model):
    from pintpot import LLM

    weather = tool("weather", {"city": STRING})
    with closing(LLM(demo_model, ctx_size=1024, temperature=0)) as llm:
        answer = llm.chat("Is it raining in Oslo?", tools=[weather], tool_choice="required")
    assert (answer.content, answer.calls[0]) == ("", ToolCall("weather", {"city": "Oslo"}))
