"""A stand-in and its vision encoder, through `LLM` and `pintpot run`."""

from pathlib import Path

import pytest
from PIL import Image

from pintpot import LLM
from pintpot.cli import main
from pintpot.errors import RequestError
from tests.support.images import BLUE, RED, data_url, image_file, url_part
from tools.vision_standin import write_mmproj


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    write_mmproj(folder / "mmproj.gguf")
    (folder / "red.png").write_bytes(image_file(RED))
    (folder / "blue.png").write_bytes(image_file(BLUE))
    return folder


@pytest.fixture(scope="module")
def llm(standin, files):
    options = {"ctx_size": 1024, "threads": 1, "temperature": 0, "device": "cpu"}
    with LLM(standin(), mmproj=str(files / "mmproj.gguf"), image_max_tokens=8, **options) as llm:
        yield llm


def test_every_form_of_an_image_gives_the_same_answer(llm, files):
    def answer(messages, **options):
        return llm.chat(messages, max_tokens=8, **options).tokens

    red = files / "red.png"
    expected = answer("What is it?", images=[str(red)])
    forms = red, image_file(RED), data_url(image_file(RED)), files.glob("red.*")
    for image in (*forms, Image.new("RGB", (64, 32), RED)):
        assert answer("What is it?", images=image) == expected
    parts = [url_part(data_url(image_file(RED))), {"type": "text", "text": "What is it?"}]
    assert answer([{"role": "user", "content": parts}]) == expected
    assert answer("What is it?", images=[files / "blue.png"]) != expected


def test_a_string_in_messages_is_never_a_path(llm, files):
    part = {"type": "image", "image": str(files / "red.png")}
    with pytest.raises(RequestError, match="not a URL"):
        llm.chat([{"role": "user", "content": [part]}])
    with pytest.raises(RequestError, match="cannot be read"):
        llm.chat("What is it?", images=[Path("missing.png")])


def test_run_names_a_broken_image_before_it_looks_for_the_model(files, capfd):
    (cut := files / "cut.png").write_bytes(image_file()[:60])
    assert main(["run", "-m", "missing.gguf", "--image", str(cut), "-p", "Hi"]) == 1
    assert f"--image {cut}: The image is damaged" in capfd.readouterr().err


def test_run_shows_the_model_its_images(llm, standin, files, capfd):
    images = [files / "red.png", files / "blue.png"]
    words = ["run", "-m", standin(), "-c", 1024, "-t", 1, "--temp", 0, "-n", 8, "-p", "Compare"]
    words += ["--device", "cpu", "--reasoning", "off", "--image", images[0], "--image", images[1]]
    encoder = ["--mmproj", files / "mmproj.gguf", "--image-max-tokens", 8]
    assert main([*map(str, words + encoder)]) == 0
    expected = llm.chat("Compare", images=images, max_tokens=8, thinking=False).content
    assert capfd.readouterr().out == f"{expected}\n"
    for more, said in (([], "--mmproj"), (["--image", "missing.png"], "cannot be read")):
        assert main([*map(str, words + more)]) == 1
        assert said in capfd.readouterr().err


def test_context_shifting_drops_only_images_that_have_been_answered(standin, files):
    options = {"ctx_size": 256, "threads": 1, "device": "cpu", "context_shift": True}
    image = url_part(data_url(image_file(size=(480, 320))))
    asked, answer = {"role": "user", "content": [image]}, {"role": "assistant", "content": "Red."}
    with LLM(standin(), mmproj=str(files / "mmproj.gguf"), **options) as llm:
        assert llm.chat([asked, answer, asked], max_tokens=1).tokens
        with pytest.raises(RequestError, match="maximum context length"):
            llm.chat([asked, asked], max_tokens=1)
