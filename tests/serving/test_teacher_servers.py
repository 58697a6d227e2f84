"""A run whose teacher's servers fail."""

import pytest

import megatron_grpo
from megatron_grpo.errors import RunError
from megatron_grpo.serving import teacher_servers
from tests.support.runs import Run


def test_an_error_is_not_taken_for_a_token_that_the_teacher_lacks(live, teacher, serve_teacher, monkeypatch):
    monkeypatch.setattr(teacher_servers, "RETRY_DELAYS", (0.01,))
    server, errors = serve_teacher(teacher), [(500, "busy")]
    server.routes["/v1/completions"] = lambda body: (
        errors.pop() if errors and 260 in body["prompt"] else server.score(body)
    )
    megatron_grpo.train(config := live(teacher={"urls": [server.url]}))
    assert not errors
    assert any(None in line["teacher_logprobs"] for line in Run(config).rollouts)
    for answer in ((403, "forbidden"), (200, {})):
        server.routes["/detokenize"] = lambda body, answer=answer: answer
        with pytest.raises(RunError, match="failed /detokenize in 2 tries"):
            megatron_grpo.train(live("other", teacher={"urls": [server.url]}))


def test_a_run_goes_on_while_one_server_is_left(live, teacher, serve_teacher, monkeypatch, caplog):
    monkeypatch.setattr(teacher_servers, "RETRY_DELAYS", (0.01, 0.01))

    def failing_after(server, count, answer):
        server.routes["/v1/completions"] = lambda body: server.score(body) if server.scored < count else answer
        return server.url

    broken = 200, {"choices": [{"prompt_logprobs": None}]}
    urls = [
        failing_after(serve_teacher(teacher), 14, broken),
        failing_after(serve_teacher(teacher), 2, None),
        serve_teacher(teacher).url,
    ]
    megatron_grpo.train(live(teacher={"urls": urls}))
    assert "Going on with 1 of 3" in caplog.text
    with pytest.raises(RunError, match=r"teacher\.urls: .* lacks the prompt's log-probs"):
        megatron_grpo.train(live("last", teacher={"urls": [failing_after(serve_teacher(teacher), 14, broken)]}))
