from contextlib import closing

import anthropic
import httpx
import openai
import pytest

from tests.support.scripted import scripted_runtime, serving


@pytest.fixture(scope="module")
def scripted():
    runtime, backend = scripted_runtime()
    with closing(runtime), serving(runtime, keep_alive_seconds=0.1) as url:
        yield url, backend


@pytest.fixture
def model(scripted):
    scripted[1].say("")
    return scripted[1]


@pytest.fixture(scope="module")
def http(scripted):
    with httpx.Client(base_url=scripted[0], trust_env=False, timeout=30) as client:
        yield client


@pytest.fixture(scope="module")
def client(scripted):
    with openai.OpenAI(base_url=f"{scripted[0]}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(scripted):
    with anthropic.Anthropic(base_url=scripted[0], api_key="none", max_retries=0) as client:
        yield client
