"""Attaching, and the order of calls in a sync, against a stand-in server."""

import itertools
import socket
import threading
from collections import ChainMap

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from megatron_grpo.cli.main import main
from megatron_grpo.errors import InputError, RunError
from tests.support.recorded import write_jsonl
from tests.support.runs import train, write_config
from tests.support.vllm.fake_vllm import GENERATE
from tests.support.vllm.servers import generate, requests, settings, stream, sync, sync_all

KEEP = "/pause?mode=keep&clear_cache=false"
LOAD = ["/collective_rpc", "/reset_prefix_cache?reset_running_requests=true", "/update_weight_version"]


def test_every_unfit_setting_is_listed_before_anything_is_changed(make_engine, fake):
    fake.config["parallel_config"] |= {"data_parallel_size": 2, "is_moe_model": True}
    fake.config["model_config"] |= {
        "dtype": "torch.bfloat16",
        "max_model_len": 64,
        "logprobs_mode": "raw_logprobs",
        "hf_overrides": {"rms_norm_eps": 0.5},
    }
    fake.routes[GENERATE] = lambda body: (404, {})
    with pytest.raises(InputError) as caught:
        make_engine(urls=[fake.url], transport="broadcast")
    for problem in (
        "rms_norm_eps is 0.5",
        "processed_logprobs",
        "dtype is bfloat16, and the trainer's float32",
        "--max-model-len is 64, and the run needs 400",
        "data-parallel",
        "corrupts experts",
        "lacks the plug-in",
        "--enable-scale-out",
        "megatron-grpo serve",
    ):
        assert problem in str(caught.value)
    assert fake.calls == []


@pytest.mark.parametrize(
    ("path", "answer", "message"),
    [
        ("/health", (404, "nginx"), "does not look like vLLM"),
        ("/version", (200, "<html>"), "does not look like vLLM"),
        ("/server_info", (404, {}), "VLLM_SERVER_DEV_MODE=1"),
        ("/server_info", (200, {"vllm_config": "text"}), "in an unknown way"),
        (GENERATE, (401, {}), "VLLM_API_KEY"),
    ],
)
def test_an_unusable_server_is_explained(make_engine, fake, path, answer, message):
    fake.routes[path] = lambda body: answer
    with pytest.raises(InputError, match=message):
        make_engine(urls=[fake.url])


def test_a_stock_servers_model_that_cannot_be_read_here_gets_a_warning(make_engine, fake, tmp_path, caplog):
    fake.config["model_config"]["model"] = str(tmp_path / "on" / "another" / "machine")
    make_engine(urls=[fake.url])
    assert "cannot check" in caplog.text


def test_a_url_where_nothing_listens_is_named(make_engine):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(RunError, match=f"{url} was not ready within 0.1 s .check vllm.urls"):
            make_engine(urls=[url], start_timeout=0.1)


def test_a_sync_happens_in_a_pause_and_the_run_leaves_no_folder(make_engine, fake, weights, tmp_path):
    engine = make_engine(urls=[fake.url])
    fake.calls.clear()
    for version in range(2):  # only the first aborts, as the server may hold a dead run's requests
        sync(engine, weights, version)
    assert fake.calls == ["/pause?mode=abort", *LOAD, "/resume", KEEP, *LOAD, "/resume"]
    engine.close()
    assert not (tmp_path / "vllm" / "weights").exists()


def test_the_folder_holds_just_the_last_sync_and_a_tensor_of_an_earlier_one_does_not_count(
    make_engine, fake, weights, tmp_path
):
    engine = make_engine(urls=[fake.url])
    for version, bucket_bytes in enumerate([20_000, 90_000, 30_000]):  # files grow, shrink and become spare
        sent = {name: torch.randn_like(tensor) for name, tensor in weights.items()}
        engine.load_weights(stream(sent, bucket_bytes), version)
        files = [load_file(path) for path in (tmp_path / "vllm" / "weights").glob("*.safetensors")]
        assert sum(map(len, files)) == len(sent)
        torch.testing.assert_close(dict(ChainMap(*files)), sent, rtol=0, atol=0)
    with pytest.raises(RunError, match="ended without"):
        engine.load_weights(list(stream(sent, 30_000))[:-1], 3)


@pytest.mark.parametrize("is_readable", [True, False])
def test_a_server_that_loaded_a_quantized_checkpoint_is_refused(make_engine, fake, model_folder, tmp_path, is_readable):
    config = AutoConfig.from_pretrained(model_folder)
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    fake.config["model_config"] |= {"model": str(tmp_path / "fp8"), "quantization": "fp8"}
    if is_readable:
        config.save_pretrained(tmp_path / "fp8")
    with pytest.raises(InputError, match=r"loaded a quantized checkpoint \(.*fp8\)"):
        make_engine(urls=[fake.url])
    assert fake.calls == []

    # One that quantizes as it loads is welcome.
    fake.config["model_config"] |= {"quantization": "fp8_per_block", "quantization_config": {"linear": {}}}
    if is_readable:
        fake.config["model_config"]["model"] = str(model_folder)
    assert make_engine(urls=[fake.url]).urls == [fake.url]


def test_a_call_may_outlast_the_timeout_only_while_it_makes_progress(make_engine, fake):
    engine, steps, done = make_engine(urls=[fake.url]), itertools.count(), threading.Event()
    [server] = engine._servers
    server.timeout = 1

    def progress():  # asked four times in each timeout
        if (step := next(steps)) == 6:
            done.set()
        return step

    fake.routes |= {"/slow": lambda body: (200, done.wait(60)), "/stuck": fake.hang}
    assert engine.loop.run(server.call("/slow", progress=progress)) is True
    with pytest.raises(RunError, match="did not answer /stuck within 1 s"):
        engine.loop.run(server.call("/stuck", progress=lambda: 7))


def test_a_colocated_server_wakes_in_two_parts_around_the_sync(make_engine, fake, weights):
    engine = make_engine(urls=[fake.url], colocate=True)
    for version in range(2):
        fake.calls.clear()
        engine.release()
        with pytest.raises(RunError, match="load_weights must come before resume"):
            engine.resume()
        engine.load_weights(stream(weights), version)
        with pytest.raises(RunError, match="between release and resume"):
            generate(engine, requests(1))
        engine.resume()
        assert fake.calls == ["/sleep?level=2", "/wake_up?tags=weights", *LOAD, "/wake_up?tags=kv_cache"]
        assert generate(engine, requests(1))[0].versions == [version] * 2


@pytest.mark.parametrize(
    ("path", "answer", "message"),
    [
        ("/collective_rpc", lambda body: (500, "out of memory"), "HTTP 500: out of memory"),
        ("/collective_rpc", lambda body: None, "did not answer /collective_rpc"),
        ("/collective_rpc", "hang", "did not answer /collective_rpc within 1 s"),
        ("/reset_prefix_cache", lambda body: (200, {"success": False}), "could not clear its prefix cache"),
    ],
)
def test_a_failed_sync_leaves_nothing_to_sample_from(make_engine, fake, weights, path, answer, message):
    engine = make_engine(urls=[fake.url])
    engine.load_weights(stream(weights), 0)
    fake.calls.clear()
    if answer == "hang":
        answer, engine._servers[0].timeout = fake.hang, 1
    fake.routes[path] = answer
    with pytest.raises(RunError, match=message):
        engine.load_weights(stream(weights), 1)
    assert "/resume" not in fake.calls
    with pytest.raises(RunError, match=f"before a complete load_weights|{message}"):  # the latter if it is lost
        generate(engine, requests(1))
    assert fake.requests == []


@pytest.mark.parametrize("health", [(503, {}), None], ids=["unhealthy", "silent"])
def test_a_server_that_goes_down_during_a_call_is_not_waited_for(make_engine, fake, weights, monkeypatch, health):
    monkeypatch.setattr("megatron_grpo.engines.vllm.server._PROBE_SECONDS", 0.01)
    engine = make_engine(urls=[fake.url])
    fake.routes |= {"/pause": fake.hang, "/health": lambda body: health}
    with pytest.raises(RunError, match="went down before it answered /pause"):
        engine.load_weights(stream(weights), 0)


def test_a_slow_call_outlasts_some_lost_probes(make_engine, fake, weights, monkeypatch):
    monkeypatch.setattr("megatron_grpo.engines.vllm.server._PROBE_SECONDS", 0.01)
    engine, probes, enough = make_engine(urls=[fake.url]), itertools.count(), threading.Event()

    def health(body):
        if (number := next(probes)) == 20:
            enough.set()
        return (200, {}) if number % 2 else None

    fake.routes |= {"/pause": lambda body: (200 if enough.wait(60) else 500, {}), "/health": health}
    engine.load_weights(stream(weights), 0)
    assert fake.calls[-1] == "/resume"


def test_only_the_first_leader_controls_the_servers_and_all_generate(make_leaders, make_fake, weights):
    servers = [make_fake(), make_fake()]
    leaders = make_leaders(2, urls=[server.url for server in servers])
    assert [engine.receives_weights for engine in leaders] == [True, False]
    sync_all(leaders, weights, 3)
    for engine in leaders:
        assert generate(engine, requests(1))[0].versions == [3, 3]
    assert [(len(server.requests), server.calls.count("/resume")) for server in servers] == [(2, 1), (2, 1)]


def test_a_run_on_several_nodes_must_opt_out_of_loopback(make_engine):
    with pytest.raises(InputError, match=r"spans 2 nodes; set vllm\.host"):
        make_engine(context={"leader_count": 2, "gather": lambda value: [value, "another-node"]})


@pytest.mark.parametrize(
    ("colocate", "first", "last"),
    [(False, KEEP, "/resume"), (True, "/wake_up?tags=weights", "/wake_up?tags=kv_cache")],
)
def test_a_finished_run_leaves_attached_servers_awake_with_its_last_weights(
    fake, model_folder, tmp_path, colocate, first, last
):
    fake.routes[GENERATE] = lambda body: fake.completion(body, token_ids=[5, 2]) if body else (405, {})
    config = settings(model_folder, tmp_path / "run", urls=[fake.url], colocate=colocate, max_logprob_gap=100) | {
        "data": {"train": write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "a"}])},
        "rewards": [{"function": "tests.support.custom:high_tokens"}],
        "rollout": {"engine": "vllm", "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 4},
        "train": {"steps": 1},
        "checkpoint": {"every": None},
    }
    train(config)
    assert fake.calls[-5:] == [first, *LOAD, last]
    assert fake.calls.count("/update_weight_version") == 2


def test_eval_leaves_a_running_syncs_folder_alone(fake, model_folder, tmp_path):
    fake.routes[GENERATE] = lambda body: fake.completion(body, token_ids=[5, 2]) if body else (405, {})
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "a"}])
    config = settings(model_folder, tmp_path / "run", urls=[fake.url]) | {
        "data": {"train": prompts, "eval": prompts},
        "rewards": [{"function": "tests.support.custom:high_tokens"}],
    }
    (in_use := tmp_path / "run" / "vllm" / "weights").mkdir(parents=True)
    assert main(["eval", write_config(config)]) == 0
    assert in_use.exists()
