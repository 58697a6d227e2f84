"""Weights that change under running requests, against a stand-in server."""

import threading

import pytest

from megatron_grpo.engines.vllm import generation
from megatron_grpo.errors import RunError
from tests.support.vllm.fake_vllm import GENERATE
from tests.support.vllm.servers import generate, requests, stream, sync, wait_for


@pytest.fixture(autouse=True)
def no_second_try(monkeypatch):
    monkeypatch.setattr(generation, "RETRY_DELAYS", ())


def test_a_running_request_has_each_tokens_version_and_a_new_one_waits(loaded, fake, weights):
    engine, resumed = loaded(fake), threading.Event()
    old = fake.label

    def straddle(request):
        resumed.wait(60)
        spans = [{"version": old, "start": 0, "end": 1}, {"version": fake.label, "start": 1, "end": 2}]
        return fake.completion(request, weight_versions=spans)

    fake.routes[GENERATE] = straddle
    early, late = requests(1)
    running = engine.loop.start(engine.sample(early))
    wait_for(lambda: fake.requests)
    with engine.paused():
        del fake.routes[GENERATE]
        held = engine.loop.start(engine.sample(late))
        engine.load_weights(stream(weights), 6)
        resumed.set()
        assert running.result(60).versions == [5, 6]
        assert len(fake.requests) == 1
    assert held.result(60).versions == [6, 6]


def test_weights_older_than_those_at_sending_are_refused(loaded, fake, weights):
    engine = loaded(fake)
    old = fake.label
    sync(engine, weights, 6)
    fake.label = old
    with pytest.raises(RunError, match=f"sampled from weights {old}, not 6-"):
        generate(engine, requests(1))


def test_a_request_that_races_the_pause_is_sent_again_after_it(loaded, fake, weights):
    engine, is_paused = loaded(fake), threading.Event()
    fake.routes[GENERATE] = lambda request: is_paused.wait(60) and (503, "paused")
    running = engine.loop.start(engine.sample(requests(1)[0]))
    wait_for(lambda: fake.requests)
    with engine.paused():
        del fake.routes[GENERATE]
        is_paused.set()
        engine.load_weights(stream(weights), 6)
    assert running.result(60).versions == [6, 6]


def test_a_pause_longer_than_the_timeout_is_no_stall(make_engine, fake, weights):
    engine, resumed = make_engine(urls=[fake.url], timeout=2), threading.Event()
    sync(engine, weights, 0)
    fake.routes[GENERATE] = lambda request: resumed.wait(60) and fake.completion(request)
    running = engine.loop.start(engine.sample(requests(1)[0]))
    wait_for(lambda: fake.requests)
    with engine.paused():
        resumed.wait(3)
    resumed.set()
    assert running.result(60).ids == [10, 2]


def test_a_probe_does_not_wait_for_a_slot(loaded, fake):
    engine = loaded(fake, max_requests=1)
    fake.routes[GENERATE] = fake.hang
    engine.loop.start(engine.sample(requests(1)[0]))
    wait_for(lambda: fake.requests)
    del fake.routes[GENERATE]
    [probe] = engine.probe(requests(1, size=3))
    assert [completion.ids[0] for completion in probe.completions] == [10, 11, 12]
