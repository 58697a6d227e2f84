"""Scheduling, retries and bad answers, against a stand-in server."""

import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from megatron_grpo.engines.vllm import generation
from megatron_grpo.errors import InputError, RunError
from tests.support.vllm.fake_vllm import GENERATE
from tests.support.vllm.servers import SAMPLING, generate, requests, sync_all, wait_for


@pytest.fixture(autouse=True)
def no_delays(monkeypatch):
    monkeypatch.setattr(generation, "RETRY_DELAYS", (0, 0, 0))


def test_groups_are_spread_whole(loaded, make_fake):
    servers, asked = [make_fake(), make_fake()], requests(6, size=3)
    completions = generate(loaded(*servers), asked)
    assert [completion.ids[0] for completion in completions] == [request.seed for request in asked]
    assert all(completion.versions == [5, 5] for completion in completions)
    for server in servers:
        assert len({tuple(request["token_ids"]) for request in server.requests}) == 3
        assert len(server.requests) == 9


def test_many_leaders_with_fewer_slots_than_a_group_fill_every_server(make_leaders, make_fake, weights):
    servers, release = [make_fake() for _ in range(4)], threading.Event()
    leaders = make_leaders(16, urls=[server.url for server in servers], max_requests=16)
    sync_all(leaders, weights, 0)
    for fake in servers:
        fake.routes[GENERATE] = lambda request, fake=fake: release.wait(60) and fake.completion(request)
    results = [engine.loop.start(engine.sample(request)) for engine in leaders for request in requests(1, size=8)]
    try:
        wait_for(lambda: sum(len(server.requests) for server in servers) >= 64, seconds=60)
        assert [len(server.requests) for server in servers] == [16] * 4
    finally:
        release.set()
    assert all(result.result(60) for result in results)


def test_cancelling_a_request_drops_its_connection_and_frees_its_slot(loaded, fake):
    engine = loaded(fake, max_requests=1)
    fake.routes[GENERATE] = fake.hang
    running = engine.loop.start(engine.sample(requests(1)[0]))
    wait_for(lambda: fake.requests)
    connection = fake.connections[-1]
    running.cancel()
    connection.settimeout(60)
    assert connection.recv(1, socket.MSG_PEEK) == b""
    del fake.routes[GENERATE]
    assert len(generate(engine, requests(1))) == 2


def test_each_request_has_its_own_stop_texts_and_only_they_may_end_it(loaded, fake):
    engine = loaded(fake)
    [plain], [stopping] = (requests(1, 1, sampling=replace(SAMPLING, stop_texts=texts)) for texts in ((), ("</a>",)))
    fake.routes[GENERATE] = lambda request: fake.completion(request, token_ids=[5, 6], stop_reason="</a>")
    [completion] = generate(engine, [stopping])
    assert (completion.ids, completion.finish_reason) == ([5, 6], "stop")
    with pytest.raises(RunError, match="ended early"):
        generate(engine, [plain])
    first, second = (request["sampling_params"] for request in fake.requests)
    assert (first["stop"], first["detokenize"], first["skip_special_tokens"]) == (["</a>"], True, False)
    assert (second.get("stop"), second["detokenize"]) == (None, False)


def test_a_busy_server_holds_its_limit_while_another_takes_the_rest(loaded, make_fake):
    slow, fast, release = make_fake(), make_fake(), threading.Event()
    engine = loaded(slow, fast, max_requests=3)
    slow.routes[GENERATE] = lambda request: release.wait() and slow.completion(request)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(generate, engine, requests(5, size=4))
        try:
            wait_for(lambda: len(fast.requests) == 16 and len(slow.requests) >= 3, seconds=30)
            assert len(slow.requests) == 3
        finally:
            release.set()
        assert len(result.result()) == 20


def spans(*labels):
    return [{"version": label, "start": start, "end": start + 1} for start, label in enumerate(labels)]


TRANSIENT = {
    "aborted": (lambda fake, request: fake.completion(request, finish_reason="abort", token_ids=[9]), "was abort"),
    "paused": (lambda fake, request: (503, "paused"), "HTTP 503: paused"),
    "dropped": (lambda fake, request: None, "ServerDisconnectedError"),
    "garbled": (lambda fake, request: (200, "<html>"), "not a completion"),
    "foreign": (lambda fake, request: fake.completion(request, weight_versions=spans("5-other")), "weights 5-other"),
    "unlabelled": (lambda fake, request: fake.completion(request, weight_versions=None), "for 0 of 2 tokens"),
    "part": (lambda fake, request: fake.completion(request, weight_versions=spans(fake.label)), "for 1 of 2 tokens"),
    "mixed": (lambda fake, request: fake.completion(request, weight_versions=spans(fake.label, "6")), "another run"),
}


@pytest.mark.parametrize(("fault", "message"), TRANSIENT.values(), ids=TRANSIENT)
def test_an_unusable_answer_is_asked_for_again_and_never_returned(loaded, fake, fault, message):
    engine, tries = loaded(fake), itertools.count()
    fake.routes[GENERATE] = lambda request: fault(fake, request) if next(tries) < 2 else fake.completion(request)
    [completion] = generate(engine, requests(1, size=1))
    assert completion.ids == [10, 2]
    assert fake.requests == [fake.requests[0]] * 3

    fake.routes[GENERATE] = lambda request: fault(fake, request)
    with pytest.raises(RunError, match=f"{fake.url} failed sample 0 of group 0 in 4 tries: .*{message}"):
        generate(engine, requests(1, size=1))


def second_logprob(entry):
    return {"logprobs": {"content": [{"logprob": -1.0}, entry]}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *[
            (second_logprob({"logprob": value}), "no finite log-prob for token 1")
            for value in (None, float("nan"), float("-inf"), -9999.0)
        ],
        (second_logprob(None), "no finite log-prob for token 1"),
        ({"logprobs": None}, "0 log-probs for 2 tokens"),
        ({"token_ids": [5, 6]}, "ended early"),
        ({"token_ids": [5, 6], "finish_reason": "length"}, "ended early"),
    ],
)
def test_a_broken_completion_is_an_error_that_names_the_sample(loaded, fake, changes, message):
    engine = loaded(fake)
    fake.routes[GENERATE] = lambda request: fake.completion(
        request, **(changes if request["sampling_params"]["seed"] == 13 else {})
    )
    with pytest.raises(RunError, match=f"sample 1 of group 1.*{message}"):
        generate(engine, requests(2))


def test_a_refusal_is_not_retried(loaded, fake):
    engine = loaded(fake)
    fake.routes[GENERATE] = lambda request: (400, "too long")
    with pytest.raises(RunError, match="refused sample 0 of group 0: HTTP 400: too long"):
        generate(engine, requests(1, size=1))
    assert len(fake.requests) == 1


def test_a_server_that_is_healthy_but_produces_nothing_ends_the_run(loaded, fake):
    engine = loaded(fake)
    engine._servers[0].timeout = 0.4
    fake.routes[GENERATE] = fake.hang
    with pytest.raises(RunError, match=r"produced no token for 0.4 s \(vllm.timeout\)"):
        generate(engine, requests(1))


def test_a_completion_may_outlast_the_timeout_while_tokens_flow(loaded, fake):
    engine, polls, enough = loaded(fake, timeout=3.0), itertools.count(), threading.Event()

    def metrics(body):
        if (count := next(polls)) == 5:  # polls are a quarter of the timeout apart
            enough.set()
        return 200, f"vllm:generation_tokens_total {count}\n"

    fake.routes |= {"/metrics": metrics, GENERATE: lambda request: enough.wait() and fake.completion(request)}
    assert generate(engine, requests(1, size=1))[0].ids == [10, 2]


def test_closing_ends_a_generation_on_another_thread(loaded, fake):
    engine = loaded(fake)
    fake.routes[GENERATE] = fake.hang
    with ThreadPoolExecutor() as pool:
        result = pool.submit(generate, engine, requests(2))
        wait_for(lambda: fake.requests)
        engine.close()
        with pytest.raises(RunError, match="was closed"):
            result.result()


def test_a_temperature_that_vllm_would_change_is_refused(loaded, fake):
    with pytest.raises(InputError, match=r"temperature 0\.001"):
        generate(loaded(fake), requests(1, sampling=replace(SAMPLING, temperature=0.001)))
