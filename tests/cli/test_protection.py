"""A flag that asks for protection, or for other weights, works or stops the start."""

import shutil
import ssl
import subprocess

import httpx
import pytest

from pintpot.cli import main
from pintpot.errors import SettingsError
from pintpot.migrate.importer import import_text
from pintpot.server.http.tls import tls_from
from tests.oracles.required import missing
from tests.support.command import served

SECRET = "hunter2"


@pytest.mark.parametrize(
    "flags",
    [
        *(f"{flag} ''" for flag in ("--api-key", "--api-key-file", "--ssl-key-file", "--config")),
        *("--api-key=", "--api-key ' , '", "--api-key", "--ssl-certfile ''"),
        *("--lora a.gguf", "--lora-scaled a.gguf 0.5", "--control-vector v.gguf"),
        *("--lora-modules a=b", "--override-kv a=int:4", "--revision v2", "--middleware a.Auth"),
        *("--uds /s", "--ssl-ca-certs ca.pem", "--ssl-cert-reqs 2", "-mu https://a.example/m"),
        """--hf-overrides '{"num_experts_per_tok": 4}'""",
    ],
)
def test_what_cannot_be_done_stops_the_start(parse, flags):
    result = parse(f"-m x {flags}")
    assert (result.status, result.options) == (1, None)
    assert flags.split()[0].rstrip("=") in result.said


@pytest.mark.parametrize(
    "name", ["LLAMA_API_KEY", "VLLM_API_KEY", "LLAMA_ARG_API_KEY_FILE", "LLAMA_ARG_SSL_KEY_FILE"]
)
def test_an_empty_variable_stops_a_server_and_nothing_else(parse, name):
    assert f"{name} is empty" in parse("-m x", **{name: ""}).said
    assert parse("-m x", "run", **{name: ""}).status == 0


def test_a_key_from_elsewhere(parse, tmp_path):
    assert parse("-m x", VLLM_API_KEY="k").args.api_key == "k"
    assert parse("-m x --api-key k", LLAMA_API_KEY="").args.api_key == "k"
    (file := tmp_path / "p.toml").write_text('api_key = ""')
    assert "api_key is empty" in parse(f"-m x --config {file}").said


@pytest.mark.parametrize(
    ("flags", "kept"),
    [('--api-key ""', "--api-key ''"), ("--api-key $KEY", '--api-key "${KEY}"'),
     ('--api-key "$(cat k)"', "--api-key ''"), ("--api-key `cat k`", "--api-key ''"),
     ("--api-key {{ key }}", "--api-key ''"), ("--lora a.gguf", "--lora a.gguf")],
)  # fmt: skip
def test_an_imported_command_stops_too(flags, kept):
    assert import_text(f"llama-server -m m.gguf {flags}").command.endswith(f" {kept}\n")


@pytest.mark.parametrize(
    "words",
    [
        *(["serve", "-m", "x", *more] for more in (
            ["--api-kye", SECRET], [f"--api-kye={SECRET}"], [f"--api-kye {SECRET}"],
            [f"--api-key {SECRET}", "--nonsense"], ["--hf-token", "half", SECRET],
        )),
        ["--api-kye", SECRET], [f"--api-key={SECRET}", "serve"], ["import", "f", "--key", SECRET],
    ],
    ids=str,
)  # fmt: skip
def test_an_error_shows_no_value(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert SECRET not in capsys.readouterr().err


@pytest.mark.parametrize("dashes", ["-", "--"])
def test_a_key_that_looks_like_a_flag_is_not_shown(parse, dashes):
    result = parse(f"-m x --api-key {dashes}{SECRET}")
    assert result.status == 1 and "--api-key=KEY" in result.said and SECRET not in result.said
    assert parse(f"-m x --api-key={dashes}{SECRET}").args.api_key == dashes + SECRET


@pytest.mark.parametrize("name", ["LLAMA_API_KEY", "VLLM_API_KEY"])
def test_an_imported_script_keeps_its_key(name):
    assert "--api-key k" in import_text(f"export {name}=k\nvllm serve a/b").command


def test_a_note_shows_no_value(parse):
    assert SECRET not in parse(["-m", "x", f"--api-key {SECRET}"]).said
    assert SECRET not in str(import_text(f"llama-server -m m.gguf --api-kye {SECRET}"))


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    if not shutil.which("openssl"):
        missing("needs openssl")
    folder = tmp_path_factory.mktemp("tls")
    for name, lock in (("a", ["-nodes"]), ("b", ["-nodes"]), ("locked", ["-passout", "pass:word"])):
        line = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout {name}.key"
        line += f" -out {name}.crt -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        subprocess.run([*line.split(), *lock], cwd=folder, check=True, capture_output=True)
    return folder


def test_https(standin, pem):
    flags = "--ssl-cert-file", pem / "a.crt", "--ssl-key-file", pem / "a.key"
    with served("-m", standin("tiny", "q8_0"), "-c", 256, "-t", 1, *flags) as (url, _):
        trust = ssl.create_default_context(cafile=pem / "a.crt")
        with httpx.Client(verify=trust, trust_env=False, timeout=120) as http:
            reply = http.post(f"{url}/completion", json={"prompt": "Hi", "n_predict": 2})
            assert url.startswith("https:") and reply.json()["tokens_predicted"] == 2
            with pytest.raises(httpx.TransportError):
                http.get(f"{url.replace('https', 'http')}/health")


@pytest.mark.parametrize(
    ("certificate", "key", "problem"),
    [
        (None, "a.key", "Add --ssl-cert-file"),
        ("a.crt", None, "no key file"),
        ("a.crt", "absent", "Cannot read --ssl-key-file"),
        ("a.key", "a.crt", "PEM"),
        ("a.crt", "b.key", "made together"),
        ("locked.crt", "locked.key", "has a password"),
    ],
)
def test_mistakes_in_the_tls_files_are_named(pem, certificate, key, problem):
    with pytest.raises(SettingsError, match=problem):
        tls_from(*(name and str(pem / name) for name in (certificate, key)))
