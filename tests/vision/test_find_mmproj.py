"""Finding a model's encoder, and refusing one that is damaged or another model's."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from pintpot import vision
from pintpot.errors import ModelError
from pintpot.formats.mmproj import open_folder_encoder, open_mmproj
from pintpot.hub import download
from pintpot.loader import open_checkpoint, resolve_model
from pintpot.loader.resolve import read_headers
from pintpot.models.families.qwen35_vision import load_vision
from tests.support.model_files.hf_folder import write_folder
from tests.vision.images import photo, random_image, saved
from tools.vision_standin import add_to_folder


@pytest.fixture(scope="module")
def language(standin):
    return open_checkpoint(standin("tiny"))


@pytest.fixture
def beside(language, mmproj, tmp_path):
    """`beside({name: file})`: what is found for a model in a folder with those."""

    def find(files, model="Qwen3.6-35B-A3B-UD-IQ4_XS.gguf"):
        path = tmp_path / model
        path.parent.mkdir(exist_ok=True)
        path.touch()
        for name, source in files.items():
            shutil.copy(source or mmproj(), tmp_path / name)
        return vision.find_encoder(str(path), replace(language, path=path))

    return find


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("mmproj-F16.gguf", ["mmproj-BF16.gguf", "mmproj-F32.gguf", "._mmproj-F16.gguf"]),
        ("mmproj-model-bf16.gguf", ["mmproj-Qwen3.5-35B-A3B-F16.gguf"]),
        ("mmproj-Qwen3.6-35B-A3B-Q8_0.gguf", ["mmproj-F16.gguf", "mmproj-Qwen3.5-35B-A3B.gguf"]),
        ("Qwen3.6-35B-A3B.MMPROJ-f32.GGUF", ["mmproj-F16.gguf.part"]),
    ],
)
def test_the_best_named_file_beside_the_model_is_taken(beside, chosen, others):
    found = beside(dict.fromkeys([*others, chosen]))
    assert (found.model.path.name, found.warnings) == (chosen, ())


def test_shards_in_a_folder_of_their_own(beside):
    assert beside({"mmproj-F16.gguf": None}, "BF16/M-BF16-00001-of-00002.gguf").model


def test_no_encoder_is_no_cause_for_a_warning(beside):
    assert beside({}) == vision.FoundEncoder(None)


def test_an_encoder_named_for_another_model_is_used_with_a_warning(beside):
    found = beside({"mmproj-Qwen3.5-35B-A3B-F16.gguf": None})
    assert found.model and "name differs" in found.warnings[0]


def test_an_encoder_that_does_not_suit_is_passed_over(beside, mmproj):
    found = beside({"mmproj-F16.gguf": mmproj(out_hidden_size=128)})
    assert found.model is None
    assert "Images are off" in found.warnings[0] and "128 values" in found.warnings[0]
    assert beside({"mmproj-F32.gguf": None}).model.path.name == "mmproj-F32.gguf"


def test_a_model_that_reads_no_images(standin, mmproj):
    llama = replace(open_checkpoint(standin("tiny-llama")), path=mmproj().with_name("m.gguf"))
    assert vision.find_encoder("demo", llama) == vision.FoundEncoder(None)
    with pytest.raises(ModelError, match="Leave out --mmproj"):
        vision.find_encoder("demo", llama, str(mmproj()))


def test_a_given_encoder_must_be_sound_and_suit(language, mmproj, tmp_path):
    sound = mmproj().read_bytes()
    for content, cause in (
        (None, "is missing"),
        (sound[:-100], "truncated"),
        (language.path.read_bytes(), "not a vision encoder"),
        (sound.replace(b"qwen3vl_merger", b"qwen2vl_merger", 1), "projector is qwen2vl_merger"),
        (sound.replace(b"v.blk.1.ln2.bias", b"v.deepstack.1.fc", 1), "DeepStack"),
        (sound.replace(b"v.blk.1.ln2.bias", b"v.blk.1.ln3.bias", 1), "no tensor v.blk.1.ln2.bias"),
        (mmproj(out_hidden_size=128).read_bytes(), "another model"),
    ):
        if content:
            (tmp_path / "given.gguf").write_bytes(content)
        with pytest.raises(ModelError, match=cause):
            vision.find_encoder(str(language.path), language, str(tmp_path / "given.gguf"))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("block_count", 1, "uses the tensor v.blk.1"),
        ("attention.head_count", 5, "do not divide"),
        ("attention.head_count", 1, "wider than 128"),
        ("patch_size", 14, "has the shape"),
        ("spatial_merge_size", "two", "not a count"),
        ("image_std", [0.5, 0, 0.5], "image_std"),
        ("image_mean", 0.5, "image_mean"),
    ],
)
def test_sizes_that_make_no_sense(mmproj, key, value, cause):
    encoder = open_mmproj(mmproj())
    with pytest.raises(ModelError, match=cause):
        load_vision(replace(encoder, hyperparameters={**encoder.hyperparameters, key: value}))


def test_without_mapping_the_file_may_go(language, mmproj, tmp_path, start):
    path = shutil.copy(mmproj(), tmp_path / "given.gguf")
    mapped, copied = (
        vision.find_encoder(str(language.path), language, str(path), mapped=flag).model
        for flag in (True, False)
    )
    expected = start(mapped, "cpu").encode(random_image(2, 2))
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert np.array_equal(start(copied, "cpu").encode(random_image(2, 2)), expected)


def test_another_encoder_gives_another_digest(tiny_encoder, start):
    encoders = tiny_encoder(), tiny_encoder(), tiny_encoder(seed=1)
    a, again, b = (start(each, "cpu").reader.read(saved(photo(32, 32))).digest for each in encoders)
    assert a == again != b


def test_a_folder_of_text_alone_and_one_with_its_own_colours(tmp_path):
    folder = write_folder(tmp_path, {"vision_config": {"depth": 27}})
    assert open_folder_encoder(folder) is None
    add_to_folder(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0, 0.25, 1]}))
    assert load_vision(open_folder_encoder(folder)).mean.tolist() == [0, 0.25, 1]


@pytest.fixture
def hub(hub, monkeypatch, language, mmproj):
    monkeypatch.setattr(download, "RETRY_SECONDS", (0.0,) * 3)
    hub.repos["a/b"] = {
        "M-Q4_K_M.gguf": language.path.read_bytes(),
        "mmproj-F32.gguf": mmproj("F32").read_bytes(),
        "mmproj-F16.gguf": mmproj("F16").read_bytes(),
    }
    return hub


def fetched(name="a/b", mmproj=None):
    return vision.find_encoder(name, open_checkpoint(resolve_model(name)), mmproj)


def test_a_repositorys_encoder_is_downloaded_once(hub, mmproj):
    found = fetched()
    assert found.model.path.read_bytes() == mmproj("F16").read_bytes()
    hub.down = True
    again = fetched()
    assert (again.model.path, again.warnings) == (found.model.path, ())


def test_a_file_of_another_repository(hub, language):
    def given(name):
        return vision.find_encoder(str(language.path), language, name).model.path

    with pytest.raises(ModelError, match=r"encoders are: mmproj-F16\.gguf, mmproj-F32\.gguf"):
        given("a/b:mmproj.gguf")
    path = given("a/b:mmproj-F32.gguf")
    assert path.read_bytes() == hub.repos["a/b"]["mmproj-F32.gguf"]
    hub.down = True
    assert given("a/b:mmproj-F32.gguf") == path


def test_a_model_that_is_here_starts_without_the_hub(hub):
    resolve_model("a/b")
    hub.down = True
    found = fetched()
    assert found.model is None and "Images are off" in found.warnings[0]


def test_an_encoder_that_does_not_suit_is_not_downloaded(hub, mmproj, tmp_path):
    hub.repos["a/b"]["mmproj-F16.gguf"] = mmproj(out_hidden_size=128).read_bytes()
    assert "a/b/mmproj-F16.gguf is the vision encoder of another model" in fetched().warnings[0]
    assert not list(tmp_path.rglob("mmproj*"))


def measured(model):
    return vision.measure_encoder(model, vision.token_range(None, None), "cpu", 2)


def test_headers_are_enough_to_plan_with(hub, tiny_encoder, tmp_path):
    found = vision.find_encoder("a/b", read_headers("a/b"), download=False)
    assert measured(found.model) == measured(tiny_encoder("F16"))
    assert not list(tmp_path.rglob("*.gguf*"))


def test_the_headers_of_safetensors_too(hub, language, tmp_path):
    folder = add_to_folder(write_folder(tmp_path / "folder"))
    hub.repos["a/c"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    previewed = replace(language, path=type(folder)("a/c"))
    found = vision.find_encoder("a/c", previewed, download=False)
    assert measured(found.model) == measured(load_vision(open_folder_encoder(folder)))
    assert hub.bytes_sent < 50_000
