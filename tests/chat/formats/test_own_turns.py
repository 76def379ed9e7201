"""Gemma 4 and gpt-oss: their parsers, grammars and prompts."""

import json

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pintpot import LLM
from pintpot.chat import ChatTemplate, Conversation, Tokenizer, ToolCall, parse_output
from pintpot.chat.calls import join_calls
from pintpot.chat.formats import GEMMA4, HARMONY, format_of
from pintpot.chat.guided.compiler import GrammarCompiler
from pintpot.chat.output.reader import Output
from pintpot.chat.template.own_turns import plain_tool
from pintpot.formats.gguf.reader import open_gguf
from pintpot.runtime import Answer, TextRequest
from tests.chat.formats.test_formats import HI, PICK, READ, X, parse, stream
from tests.chat.grammar.test_grammars import BYTES, NODE, VALUES, accepts, babble, calls_to
from tests.chat.test_calls import TOOLS, bytewise, pieces_of
from tests.oracles.llama_cpp import model_file
from tests.support.model_files.vocabulary import gemma_vocabulary, harmony_vocabulary
from tests.support.sample import sampled
from tests.support.scripted import scripted_runtime
from tests.support.tools import INTEGER, STRING, tool

VOCABULARIES = {GEMMA4: gemma_vocabulary(), HARMONY: harmony_vocabulary()}
BOTH = pytest.mark.parametrize("form", VOCABULARIES, ids=lambda form: form.name)
Q = '<|"|>'
CALL = ToolCall("read", {"path": 'a "é"\n\\ }'})
SEVEN = ToolCall("pick", {"n": 7})


def output(form, text="", calls=(), reasoning=None):
    """What the model writes after its prompt."""
    thought = "" if reasoning is None else reasoning + form.end_of_reasoning
    return thought + (form.write_calls(text, calls) if calls else form.text_open + text)


@pytest.fixture(scope="module")
def models():
    made = {
        form: scripted_runtime("llama", template="", vocabulary=vocabulary, temperature=0)
        for form, vocabulary in VOCABULARIES.items()
    }

    def run(form, script, messages=HI, request=None, **conversation):
        runtime, backend = made[form]
        backend.say(script)
        asked = Conversation(messages, **conversation)
        *run.pieces, done = runtime.stream(TextRequest(asked, use_cache=False, **(request or {})))
        run.prompt = backend.prompts[-1]
        return Answer.of(run.pieces, done)

    yield run
    for runtime, _ in made.values():
        runtime.close()


def template(form, source=None):
    return ChatTemplate(source, Tokenizer(VOCABULARIES[form], 400))


@BOTH
def test_a_whole_output_is_parsed_by_its_template(form):
    assert format_of(source := form.turns.template) is template(form).format is form
    text = form.think_open + output(form, "Look.", [X], "Hm `\n")
    assert parse_output(text, TOOLS, template=source) == Output("Hm `\n", "Look.", [X])


@BOTH
@pytest.mark.parametrize("tools", [[], [READ]])
def test_an_answer_has_no_tags_and_stop_strings_see_none(models, form, tools):
    stop = {"stop": ["assistant", "<", "!"]}
    answer = models(
        form, output(form, "Yes!", reasoning="Hm"), request=stop, tools=tools, thinking=True
    )
    assert (answer.reasoning, answer.content) == ("Hm", "Yes")
    script = output(form, "Yes") if tools else "Yes"
    answer = models(form, script, tools=tools, thinking=False)
    assert (answer.reasoning, answer.content) == ("", "Yes")


@BOTH
def test_the_budget_ends_the_reasoning(models, form):
    script = output(form, "Yes", reasoning="123").replace(form.think_close, "4")
    answer = models(form, script, thinking=True, reasoning_budget=3)
    assert (answer.reasoning, answer.content) == ("123", "Yes")


@BOTH
@pytest.mark.parametrize("thinking", [True, False])
def test_tool_choice_and_formats_hold(models, form, thinking):
    def ask(text="", calls=(), request=None, **more):
        script = output(form, text, calls, "Hm" if thinking else None)
        return models(form, script, HI, request, thinking=thinking, tools=[READ, PICK], **more)

    assert ask(calls=[ToolCall("pick", {"n": 8})]).calls == [SEVEN]
    named = {"tool_choice": "required", "allowed_tools": ["pick"], "parallel_tool_calls": False}
    answer = ask("No need.", **named)
    assert (answer.content, answer.calls) == ("", [SEVEN])
    answer = ask(calls=[CALL], tool_choice="none", request={"max_tokens": 150})
    assert not answer.calls and form.call_tags[0] not in answer.content
    for choice in ("auto", "none"):
        assert (
            ask("7 or so", request={"json_schema": {"const": 7}}, tool_choice=choice).content == "7"
        )
    assert ask("b", request={"grammar": 'root ::= "a"'}).content == "a"


@BOTH
def test_a_call_that_is_cut_short_leaks_nothing(models, form):
    script = output(form, calls=[ToolCall("read", {"path": "a"})], reasoning="")
    tokens = Tokenizer(VOCABULARIES[form], 400).encode(script[: script.rindex("}")])
    for limit in range(1, len(tokens), 2):
        answer = models(form, script, request={"max_tokens": limit}, tools=[READ], thinking=True)
        assert (answer.content, answer.calls, answer.finish_reason) == ("", [], "length")


@BOTH
def test_arguments_stream(models, form):
    assert models(form, output(form, calls=[CALL]), tools=[READ], thinking=False).calls == [CALL]
    assert len([piece for each in models.pieces for piece in each.calls]) > 6


@BOTH
@pytest.mark.parametrize("thinking", [True, False])
def test_a_prefill_is_continued(models, form, thinking):
    messages = [*HI, {"role": "assistant", "content": "It is"}]
    assert (
        models(form, " so.", messages, tools=[READ], prefill=True, thinking=thinking).content
        == " so."
    )
    assert models.prompt.endswith(form.gap + form.text_open + "It is")


@BOTH
def test_no_message_can_write_a_tag(form):
    def tags(text):
        call = {"function": {"name": "read", "arguments": {text: text}}}
        turn = {"role": "assistant", "reasoning_content": text, "tool_calls": [call]}
        messages = [{"role": role} for role in ("system", "user")] + [turn, {"role": "tool"}]
        described = tool("read", {"path": STRING | {"description": text}})
        asked = Conversation([each | {"content": text} for each in messages], [described])
        tokenizer = Tokenizer(VOCABULARIES[form], 400)
        return [t for t in template(form).encode(asked).tokens if t in tokenizer.added.values()]

    assert tags("".join([*form.own_tags, *form.stop_tags, "<|turn>"])) == tags("a:b")


@BOTH
def test_boundaries_follow_the_tools_each_turn_and_precede_the_reasoning(form):
    prompt = template(form).encode(Conversation(HI, [READ], {"enable_thinking": True}))
    decode = Tokenizer(VOCABULARIES[form], 400).decode
    first, second, last = (decode(prompt.tokens[:end]) for end in prompt.boundaries)
    assert "path" in first and "Hi" not in first and second.endswith("Hi" + form.turns.end)
    assert decode(prompt.tokens) == last + form.think_open


def test_effort_picks_a_level_or_turns_thinking_on():
    def render(form, **kwargs):
        return template(form).render(Conversation(HI, template_kwargs=kwargs))

    for asked, level in {"minimal": "low", "xhigh": "high", "odd": "medium"}.items():
        assert f"Reasoning: {level}\n" in render(HARMONY, reasoning_effort=asked)
    assert "<|think|>" not in render(GEMMA4)
    assert "<|think|>" in render(GEMMA4, reasoning_effort="low")
    assert "<|think|>" not in render(GEMMA4, reasoning_effort="low", enable_thinking=False)


def test_harmony_puts_each_of_another_models_parallel_calls_before_its_result():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("f", "g")]
    results = [{"role": "tool", "name": name, "content": name * 3} for name in ("g", "f")]
    messages = [*HI, {"role": "assistant", "tool_calls": calls}, *results]
    text = template(HARMONY).render(Conversation(messages))
    parts = "to=functions.f", "functions.f to=", "fff", "to=functions.g", "functions.g to=", "ggg"
    assert sorted(parts, key=text.index) == list(parts)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (
            f"b:[1,-2.5,true,null,{{}}],a:{{c:{Q}{Q}}}}}",
            {"b": [1, -2.5, True, None, {}], "a": {"c": ""}},
        ),
        (f" a : {Q}x{Q} , }}<tool_call|>", {"a": "x"}),
        (f"a:{Q}f() {{}}}}<tool_call|>", {"a": "f() {}"}),
        (f"a:[{Q}x{Q}<tool_call|>", {"a": ["x"]}),
        (f"a:{Q}x{Q}}}}}<tool_call|><tool_call|>", {"a": "x"}),
        (f"{Q}a:b{Q}:True,\"c\":\"x\\n,\",'d':'y'}}", {"a:b": True, "c": "x\n,", "d": "y"}),
        ("a:src/x y.py,b:NaN,c:}<tool_call|>", {"a": "src/x y.py", "b": "NaN", "c": None}),
    ],
)
def test_gemmas_values_and_slips(text, arguments):
    assert parse(GEMMA4, "<|tool_call>call:f{" + text) == Output("", "", [ToolCall("f", arguments)])


def test_gemma_may_call_from_its_reasoning_or_show_an_example():
    written = GEMMA4.write_calls("", [X])
    assert parse(GEMMA4, f"Hm{written * 2}", thinking=True) == Output("Hm", "", [X, X])
    assert parse(GEMMA4, text := f"`{written}` is one.") == Output("", text, [])


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.f<|channel|>commentary json",
        "<|channel|>commentary to=functions.f<|constrain|>json",
        "<|start|>assistant<|channel|>analysis to=functions.f code",
        "<|channel|>commentary to=functions.f",
    ],
)
def test_harmonys_other_headers(header):
    assert parse(HARMONY, header + '<|message|>{\n "a": "x"\n}') == Output("", "", [X])


FRAGMENTS = {
    GEMMA4: [
        "<|tool_call>call:f{",
        "<tool_call|>",
        Q,
        "a:",
        "<channel|>",
        "```",
        *"[]{}\"',1\\\n `é",
    ],
    HARMONY: [
        HARMONY.write_calls("", [X])[:-9],
        '{"a":"x"}',
        "<|end|>",
        "<|start|>assistant",
        "<|message|>",
        "<|channel|>final",
        "<|channel|>commentary",
        " to=f",
        *'{}"\n `é',
    ],
}


@pytest.mark.full
@BOTH
@settings(max_examples=300)
@given(st.data(), st.fixed_dictionaries(dict.fromkeys(["thinking", "ended"], st.booleans())))
def test_any_output_streams_as_it_parses_whole(form, data, options):
    text = "".join(data.draw(st.lists(st.sampled_from(FRAGMENTS[form]), max_size=12)))
    text = FRAGMENTS[form][0] * data.draw(st.booleans()) + text
    parse(form, text, **options)
    calls = join_calls(pieces_of(stream(form, bytewise(text), **options)))
    assert [call.index for call in calls] == list(range(len(calls)))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


@pytest.mark.full
@given(st.dictionaries(st.text(max_size=4), JSON, max_size=3))
def test_gemma_reads_back_whatever_is_written(arguments):
    (call,) = parse(GEMMA4, GEMMA4.write_calls("", [ToolCall("f", arguments)])).calls
    assert json.dumps(call.arguments) == json.dumps(arguments)


NESTED = [
    {
        "type": "array",
        "items": {"type": "object", "properties": {"x y": {"const": 1}}, "required": ["x y"]},
        "minItems": 1,
        "maxItems": 2,
    },
    {"type": "object", "additionalProperties": {"type": "boolean"}},
    {},
]


@BOTH
@pytest.mark.parametrize("case", sampled(range(len(VALUES + NESTED)), [0, len(VALUES)]))
def test_whatever_the_grammar_allows_fits_the_schema(form, case, caplog):
    value = (VALUES + NESTED)[case]
    extra = {"required": ["a"], "additionalProperties": False, "$defs": {"N": NODE}}
    offered = tool("f", {"b": INTEGER, "a": value}, **extra)
    constraint = calls_to(GrammarCompiler(BYTES, form), offered)
    for seed in range(2):
        text = babble(constraint.copy(), seed, [Q, "}<tool_call|>", ":"])
        found = parse(form, text, enforced=True)
        assert (found.content, len(found.calls)) == ("", 1), text
        schema = offered["function"]["parameters"]
        jsonschema_rs.validate(schema, found.calls[0].arguments, validate_formats=True)
    assert not caplog.records


def test_references_and_unions_are_shown_to_the_model():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/N"}, "n": {"enum": [1, 2]}}}
    properties = {
        "a": {"anyOf": [{"$ref": "#/$defs/N"}, {"type": "null"}], "description": "A."},
        "b": {"type": ["string", "array"]},
        "c": {"anyOf": [{"const": "x"}, {"const": "y"}], "default": None},
    }
    shown = plain_tool(tool("f", properties, **{"$defs": {"N": node}}))["function"]
    a, b, c = shown["parameters"]["properties"].values()
    assert (shown["description"], a["description"], a["nullable"]) == ("", "A.", True)
    assert a["properties"] == {
        "next": {"type": "object", "properties": {}},
        "n": {"type": "integer", "description": "One of: [1, 2]"},
    }
    assert '["string", "array"]' in b["description"]
    assert c == {"type": "string", "enum": ["x", "y"]}
    either = {"name": "f", "parameters": {"anyOf": [node, {"properties": {"other": STRING}}]}}
    assert '"other"' in plain_tool({"function": either})["function"]["description"]


WEATHER = tool(
    "weather",
    {
        "city": STRING | {"description": "Where."},
        "days": {"type": "array", "items": INTEGER},
        "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
    },
    required=["city"],
)
WEATHER["function"]["description"] = "The forecast."


@pytest.mark.parametrize("preserve", [True, False])
@pytest.mark.parametrize("built_in", [True, False])
def test_gemmas_prompt_is_what_its_own_template_writes(shared_dir, built_in, preserve):
    """In a case that the template leaves as it was: sorted keys, and no text before a call."""
    source = (shared_dir / "data/templates/gemma4.jinja").read_text("utf-8")
    function = {"name": "weather", "arguments": {"city": "Oslo", "days": [1, 2]}}
    calls = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "function": function}]}
    step = [
        calls | {"reasoning_content": "Hm.\n"},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    answer = {"role": "assistant", "content": "Wet.", "reasoning_content": "So."}
    messages = [{"role": "system", "content": "Be brief."}, *HI, *step, answer, *HI, *step, *step]
    kwargs = {"enable_thinking": True, "preserve_thinking": preserve}
    ours = template(GEMMA4, None if built_in else source).render(
        Conversation(messages, [WEATHER], kwargs)
    )
    theirs = template(GEMMA4, source)._run({"messages": messages, "tools": [WEATHER], **kwargs})
    assert ours == theirs.replace("\n\n<channel|>", "\n<channel|>")  # it adds a line break


AWKWARD = tool(
    "f",
    {f"p{n}": each for n, each in enumerate([*VALUES, *NESTED, True])},
    **{"$defs": {"N": NODE}},
)


@pytest.mark.full
@pytest.mark.parametrize(
    ("form", "name"), [(HARMONY, "openai-gpt-oss-120b"), (GEMMA4, "google-gemma-4-31B-it")]
)
def test_the_built_in_template_shows_tools_as_the_published_one_does(form, name):
    published = template(form, model_file(f"templates/{name}.jinja").read_text("utf-8"))
    messages = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": "Yes?"},
        *HI,
    ]
    asked = Conversation(messages, [WEATHER], {"enable_thinking": True})
    theirs = published._run({"messages": messages, "tools": [WEATHER], "enable_thinking": True})
    assert template(form).render(asked) == published.render(asked) == theirs + form.think_open
    assert "p13" in published.render(Conversation(HI, [AWKWARD]))


@pytest.mark.full
def test_gemmas_grammar_holds_on_its_real_vocabulary(caplog):
    vocabulary = open_gguf(model_file("ggml-vocab-gemma-4.gguf"), True).vocabulary
    tokenizer = Tokenizer(vocabulary, len(vocabulary.tokens))
    strict = tool("read", {"path": STRING, "n": INTEGER}, strict=True)
    constraint = calls_to(GrammarCompiler(tokenizer, GEMMA4), strict, AWKWARD, required=False)
    good = {"n": 12, "path": 'if (a < b) {\r\n  s = "<|中|>";\n}\n' * 20}
    for arguments, fits in [(good, True), (good | {"n": "x"}, False), ({"n": 1}, False)]:
        text = GEMMA4.write_calls("Now.", [ToolCall("read", arguments)])
        assert accepts(constraint, text, tokenizer) == fits
    assert not caplog.records


@pytest.mark.full
@pytest.mark.parametrize("size", ["tiny-gemma4", "tiny-gpt-oss"])
def test_a_model_with_a_sliding_window_calls_and_keeps_its_cache(standin, size):
    asked = {"tools": [PICK], "tool_choice": "required", "parallel_tool_calls": False}
    messages, before = list(HI), 0
    with LLM(standin(size, ""), ctx_size=2048, temperature=0, threads=1, device="cpu") as llm:
        for _ in range(3):
            answer = llm.chat(messages, thinking=False, **asked)
            assert answer.calls == [SEVEN] and answer.cached_tokens >= before
            before = answer.prompt_tokens
            call = {"function": {"name": "pick", "arguments": SEVEN.arguments}}
            messages += [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": "7"},
            ]


@BOTH
def test_reasoning_left_in_the_content_has_the_usual_tags_and_goes_back(models, form):
    script = output(form, calls=[CALL], reasoning="Hm.\n")
    answer = models(form, script, request={"reasoning_format": "none"}, tools=[READ], thinking=True)
    assert answer.content == "<think>\nHm.\n\n</think>\n\n"
    expected = models.prompt + script
    call = {"function": {"name": "read", "arguments": CALL.arguments}}
    turn = {"role": "assistant", "content": answer.content, "tool_calls": [call]}
    models(
        form,
        "",
        [*HI, turn, {"role": "tool", "content": "x"}],
        {"max_tokens": 1},
        tools=[READ],
        thinking=True,
    )
    assert models.prompt.startswith(expected)
