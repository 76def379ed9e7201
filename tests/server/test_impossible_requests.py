"""A request that proves impossible only while it runs is still the client's fault."""


def test_a_grammar_that_allows_only_banned_tokens_is_a_400(http, model):
    asked = {"prompt": "Say", "grammar": 'root ::= "a"', "logit_bias": [["a", False]]}
    response = http.post("/completion", json=asked)
    assert response.status_code == 400
    assert "logit_bias" in response.json()["error"]["message"]
