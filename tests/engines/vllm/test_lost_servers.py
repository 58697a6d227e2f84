"""Servers that die or hang while others go on, with stand-ins."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_grpo.engines.base import SampleError
from megatron_grpo.engines.vllm import generation
from megatron_grpo.errors import RunError
from tests.support.vllm.fake_vllm import GENERATE
from tests.support.vllm.servers import generate, requests, sync, sync_all


@pytest.fixture(autouse=True)
def no_delays(monkeypatch):
    monkeypatch.setattr(generation, "RETRY_DELAYS", (0, 0, 0))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


@pytest.mark.parametrize("fault", ["dies", "hangs", "restarts"])
def test_a_lost_servers_requests_move_and_it_is_never_used_again(loaded, make_fake, weights, caplog, fault):
    bad, good = make_fake(), make_fake()
    engine, asked = loaded(bad, good, max_requests=3), requests(4, size=4)
    if fault == "dies":
        bad.close()
    elif fault == "hangs":
        bad.routes[GENERATE], engine._servers[0].timeout = bad.hang, 0.4
    else:
        bad.label = "default"
    assert [completion.ids[0] for completion in generate(engine, asked)] == [request.seed for request in asked]
    assert len(good.requests) == len(asked)

    bad.calls.clear()
    sync(engine, weights, 6)
    assert [probe.sampler for probe in engine.probe(requests(1))] == [f"the vLLM server at {good.url}"]
    later = [request for request in requests(20) if request.seed >= 30]
    assert {completion.versions[0] for completion in generate(engine, later)} == {6}
    assert bad.calls == []
    assert all(request["sampling_params"]["seed"] < 30 for request in bad.requests)
    [warning] = warnings(caplog)
    assert f"Going on with 1 of 2 vLLM servers, because the vLLM server at {bad.url}" in warning

    good.close()
    with pytest.raises(RunError, match=f"{good.url} failed sample"):
        generate(engine, requests(4))
    with pytest.raises(RunError, match=f"{good.url} failed sample"):
        sync(engine, weights, 7)


def test_a_request_that_two_servers_fail_costs_only_itself(loaded, make_fake):
    servers = [make_fake() for _ in range(3)]
    engine = loaded(*servers)
    for fake in servers[:2]:
        fake.close()
    with pytest.raises(SampleError, match="sample 0 of group 0 was on 2 servers that were lost"):
        generate(engine, requests(1, size=1))
    assert len(generate(engine, requests(3))) == len(servers[2].requests) == 6


def test_a_request_that_a_working_server_refuses_costs_no_server(loaded, make_fake, caplog):
    fake, (cursed, *others) = make_fake(), requests(3)
    engine = loaded(fake)

    def refuse_one(request):
        if request["sampling_params"]["seed"] != cursed.seed:
            return fake.completion(request)
        generate(engine, others)
        return 500, "no"

    fake.routes[GENERATE] = refuse_one
    with pytest.raises(SampleError, match="failed sample 0 of group 0 in 4 tries: HTTP 500"):
        generate(engine, [cursed])
    assert len(generate(engine, others)) == len(others)
    assert warnings(caplog) == []


def test_a_server_that_dies_in_the_probe_is_left_out_of_it(loaded, make_fake):
    bad, good = make_fake(), make_fake()
    engine = loaded(bad, good)
    bad.close()
    assert [probe.sampler for probe in engine.probe(requests(1))] == [f"the vLLM server at {good.url}"]


@pytest.mark.parametrize("path", ["/pause", "/collective_rpc", "/update_weight_version", "/resume"])
def test_no_leader_samples_from_a_server_that_missed_a_sync(make_leaders, make_fake, weights, caplog, path):
    good, bad = make_fake(), make_fake()
    leaders = make_leaders(2, urls=[good.url, bad.url])
    sync_all(leaders, weights, 0)
    bad.routes[path] = lambda body: None  # and otherwise it goes on serving
    sync_all(leaders, weights, 1)
    for engine in leaders:
        assert {completion.versions[0] for completion in generate(engine, requests(4))} == {1}
    assert bad.requests == []
    assert len(warnings(caplog)) == 1


def test_a_sync_leaves_out_a_server_that_only_another_leader_has_lost(make_leaders, make_fake, weights, caplog):
    good, bad = make_fake(), make_fake()
    leaders = make_leaders(2, urls=[good.url, bad.url])
    sync_all(leaders, weights, 0)
    bad.routes[GENERATE] = lambda body: (500, "the engine is dead")
    generate(leaders[1], requests(2))
    bad.calls.clear()
    sync_all(leaders, weights, 1)
    assert bad.calls == []
    [warning] = warnings(caplog)
    assert "the engine is dead" in warning


def test_a_colocated_run_goes_on_without_a_server_that_does_not_wake(make_leaders, make_fake, weights):
    good, bad = make_fake(), make_fake()
    leaders = make_leaders(2, urls=[good.url, bad.url], colocate=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda engine: engine.release(), leaders))
        sync_all(leaders, weights, 0)
        bad.routes["/wake_up"] = lambda body: None
        list(pool.map(lambda engine: engine.resume(), leaders))
    assert len(generate(leaders[1], requests(2))) == len(good.requests)
