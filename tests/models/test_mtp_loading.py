"""What is read of a file's MTP layer, and what happens when some of it is absent."""

import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest

from pintpot.chat import Tokenizer
from pintpot.errors import ModelError
from pintpot.loader import load_model, open_checkpoint
from pintpot.loader.local import has_mtp
from pintpot.models.mtp import rare_tokens
from tests.support.manual import ROOT
from tests.support.model_files.vocabulary import qwen_vocabulary


@pytest.fixture
def checkpoint(standin):
    return open_checkpoint(standin("tiny", "f32", mtp=True))


def without(checkpoint, prefix):
    tensors = {k: v for k, v in checkpoint.tensors.items() if not k.startswith(prefix)}
    return replace(checkpoint, tensors=tensors)


def test_the_layer_is_loaded_only_when_it_is_asked_for(checkpoint):
    plain, drafting = load_model(checkpoint), load_model(checkpoint, mtp=True)
    own = [each for name, each in checkpoint.tensors.items() if name.startswith("blk.8.")]
    assert plain.mtp is None
    assert drafting.weight_bytes - plain.weight_bytes == sum(each.data.nbytes for each in own)
    assert len(drafting.mixers) == len(plain.mixers) == 8


def test_a_layer_that_is_only_announced_is_no_layer(checkpoint):
    stripped = without(checkpoint, "blk.8.")
    assert (has_mtp(checkpoint), has_mtp(stripped)) == (True, False)
    assert load_model(stripped, mtp=True).mtp is None


def test_a_damaged_layer_is_named_and_can_be_left_out(checkpoint):
    damaged = without(checkpoint, "blk.8.attn_k.")
    with pytest.raises(ModelError, match=r"no tensor blk\.8\.attn_k\.weight.*--spec-type ngram"):
        load_model(damaged, mtp=True)
    assert load_model(damaged).vocab_size == 1024


def test_the_layer_shares_what_it_has_none_of(checkpoint):
    shared = load_model(without(checkpoint, "blk.8.nextn.shared_head_norm"), mtp=True)
    assert (shared.mtp.head, shared.mtp.embedding) == (shared.head, shared.embedding)
    assert (shared.mtp.norm.weight == shared.norm.weight).all()
    head, table = (replace(shared.head, name=name) for name in ("head", "table"))
    own = {"blk.8.nextn.shared_head_head.weight": head, "blk.8.nextn.embed_tokens.weight": table}
    mtp = load_model(replace(checkpoint, tensors={**checkpoint.tensors, **own}), mtp=True).mtp
    assert (mtp.head, mtp.embedding) == (head, table)


@pytest.mark.parametrize("size", [8, 384, 1024, 151_936, 248_320])
def test_no_vocabulary_loses_its_last_276_tokens_or_its_first_quarter(size):
    assert all(size / 4 <= token < size - 276 for token in rare_tokens(size))


def test_the_cut_vocabulary_has_nearly_all_of_code_and_english(shared_dir):
    tokenizer, rare = Tokenizer(qwen_vocabulary(shared_dir), 248_320), rare_tokens(248_320)
    library = Path(sysconfig.get_path("stdlib"))
    for files in (library.glob("[a-d]*.py"), ROOT.glob("native/ops/*"), ROOT.glob("docs/*/*.md")):
        tokens = tokenizer.encode("".join(path.read_text("utf-8") for path in files))
        assert sum(token in rare for token in tokens) < 0.03 * len(tokens)
