import pytest

from tests.server.samples import HI, ROUTES, events


@pytest.mark.parametrize("path", ROUTES)
def test_a_stream_reports_the_prompt_before_any_text_if_asked(http, model, path):
    model.say("§")
    body = HI | {"stream": True, "cache_prompt": False}
    assert "prompt_progress" not in http.post(path, json=body).text
    response = http.post(path, json=body | {"return_progress": True})
    last = [each["prompt_progress"] for each in events(response) if "prompt_progress" in each][-1]
    assert (last["cache"], last["time_left_ms"]) == (0, 0)
    assert last["processed"] == last["total"] == len(model.tokenizer.encode(model.prompts[-1]))
    assert response.text.rindex("prompt_progress") < response.text.index("§")
