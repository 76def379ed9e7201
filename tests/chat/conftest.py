import pytest

from pintpot.chat import Tokenizer
from tests.support.vocabulary import qwen_vocabulary


@pytest.fixture(scope="session")
def qwen(shared_dir) -> Tokenizer:
    return Tokenizer(qwen_vocabulary(shared_dir), 248_320)
