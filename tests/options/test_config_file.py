"""The file of settings that --config names."""

import pytest

from pintpot.options import Options


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_as_an_editor_saves_it(parse, tmp_path, encoding):
    text = "model = \u201ca/b\u201d\r\nctx_size =\u00a09\r\n"
    (file := tmp_path / "p.toml").write_bytes(text.encode(encoding))
    assert parse(["--config", str(file)], "run").options == Options.of("a/b", ctx_size=9)


def test_vllms_yaml_is_a_file_of_settings_too(parse, tmp_path):
    (file := tmp_path / "c.yaml").write_text(
        "model: a/b\nmax-model-len: 32k\nenforce-eager: true\n"
        "default-chat-template-kwargs: {enable_thinking: false}\n"
    )
    parsed = parse(["--config", str(file)])
    kwargs = {"enable_thinking": False}
    assert parsed.options == Options.of("a/b", ctx_size=32000, chat_template_kwargs=kwargs)
    assert "enforce-eager: not needed" in parsed.said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ctx_sise = 1", "no setting 'ctx_sise'. Did you mean ctx-size?"),
        ('ctx_size = "lots"', "ctx_size takes a whole number, not 'lots'"),
        ("a = 1\nctx_size 1", "line 2"),
        ('model = "C:\\models"', "single quotes"),
        ("[sampling]\ntemp = 0.6", "no sections. Remove the heading 'sampling'"),
        ('config = "other.toml"', "cannot name another"),
        pytest.param("a = " + "[" * 5000, "more than 16 deep", id="deep"),
        pytest.param("#" * 300_000, "256 KiB", id="large"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(parse, tmp_path, text, message):
    if text:
        (tmp_path / "p.toml").write_text(text)
    parsed = parse(["-m", "x", "--config", str(tmp_path / "p.toml")])
    assert (parsed.status, parsed.said.count("\n")) == (1, 1)
    assert "p.toml" in parsed.said and message in parsed.said
