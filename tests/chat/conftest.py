import pytest

from pintpot.chat import ChatTemplate, Tokenizer
from tests.support.model_files.vocabulary import qwen_vocabulary


@pytest.fixture(scope="session")
def qwen(shared_dir) -> Tokenizer:
    return Tokenizer(qwen_vocabulary(shared_dir), 248_320)


@pytest.fixture(scope="session")
def template_source(shared_dir) -> str:
    return (shared_dir / "data/qwen3.6/chat_template.jinja").read_text()


@pytest.fixture(scope="session")
def template(template_source, qwen) -> ChatTemplate:
    return ChatTemplate(template_source, qwen)
