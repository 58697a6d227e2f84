"""The engine against real vLLM, with transformers as the reference."""

import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from megatron_grpo.config import parse_config
from megatron_grpo.engines.base import EngineContext
from megatron_grpo.engines.vllm import VllmEngine
from megatron_grpo.engines.vllm.launch import supervisor
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm import channels
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm.board import Board
from megatron_grpo.engines.vllm.server import Server
from megatron_grpo.errors import InputError, RunError
from tests.support.ranks import Job
from tests.support.tiny import save_tiny_model, tiny_tokenizer
from tests.support.vllm.servers import (
    SAMPLING,
    fetch,
    gap,
    generate,
    real_executable,
    requests,
    settings,
    stream,
    sync,
    wait_for,
    wait_until_gone,
)

pytestmark = pytest.mark.vllm
TRANSPORTS = ["broadcast", "shared", "folder"]


@pytest.fixture
def draw(tmp_path):
    """Other weights for the servers' architecture: the model, and its tensors as a checkpoint has them."""

    def make(seed, family="llama", **sizes):
        folder = save_tiny_model(tmp_path / f"{family}-{seed}", family, seed, head_dim=32, **sizes)
        return AutoModelForCausalLM.from_pretrained(folder), load_file(folder / "model.safetensors")

    return make


def assert_follows(engine, model, version):
    """Two groups reach both servers."""
    asked = requests(2)
    for request, completion in zip(asked, generate(engine, asked), strict=True):
        assert set(completion.versions) == {version}
        assert gap(model, request.prompt_ids, completion.ids, completion.logprobs) < 1e-4


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_cached_prompt_follows_each_sync_on_both_servers(make_engine, urls, draw, transport):
    engine = make_engine(urls=urls, transport=transport)
    for version in (7, 8, 2):  # a resumed run goes back
        model, tensors = draw(version)
        engine.load_weights(stream(tensors), version)
        assert_follows(engine, model, version)


def test_one_sync_can_share_with_some_workers_and_broadcast_to_others(make_engine, urls, draw):
    # As with colocation on several GPUs, where only the first is the sender's.
    engine = make_engine(urls=urls)
    here, *others = engine.sender_factory.workers
    engine.sender_factory = replace(
        engine.sender_factory, workers=(here, replace(others[0], device="elsewhere"), others[1])
    )
    assert engine.sender_factory.shares(torch.device("cpu")) == [True, False, True]
    model, tensors = draw(1)
    engine.load_weights(stream(tensors), 1)
    assert_follows(engine, model, 1)


def test_shared_memory_is_refused_for_a_server_elsewhere(make_engine, urls, monkeypatch):
    monkeypatch.setattr(channels, "device_identity", lambda device: "elsewhere")
    with pytest.raises(InputError, match="on another device; use auto"):
        make_engine(urls=urls, transport="shared")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_nan_is_reported_then_replaced_and_a_dropped_tensor_is_named(make_engine, urls, draw, transport):
    engine = make_engine(urls=urls, transport=transport)
    model, tensors = draw(1)
    engine.load_weights(stream({name: torch.full_like(tensor, torch.nan) for name, tensor in tensors.items()}), 0)
    with pytest.raises(RunError, match=r"sample \d of group \d, gave no finite log-prob"):
        generate(engine, requests(2))
    for version in (1, 2):
        engine.load_weights(stream(tensors), version)
        assert_follows(engine, model, version)

    dropped = "model.layers.1.self_attn.k_proj.weight"
    with pytest.raises(RunError, match=f"without {dropped}"):
        engine.load_weights(stream({name: tensor for name, tensor in tensors.items() if name != dropped}), 3)
    assert fetch(f"{urls[0]}/is_paused")["is_paused"]

    engine = make_engine(urls=urls, transport=transport)  # the next run finds an update that was never finished
    engine.load_weights(stream(tensors), 0)
    assert_follows(engine, model, 0)


def test_a_sync_is_one_request_however_many_buckets_it_has(make_engine, urls, draw, monkeypatch):
    engine, paths, send = make_engine(urls=urls[:1], transport="broadcast"), [], Server.send
    monkeypatch.setattr(Server, "send", lambda *arguments: paths.append(arguments[2]) or send(*arguments))
    buckets = list(stream(draw(1)[1]))
    engine.load_weights(buckets, 0)
    assert paths.count("/collective_rpc") == 1 < len(buckets)


@pytest.mark.parametrize("transport", ["broadcast", "shared"])
def test_a_worker_that_fails_frees_the_sender_and_the_other_workers(make_engine, urls, draw, transport):
    model, tensors = draw(1)
    with pytest.raises(RunError, match=r"(?s)server at http.* failed in the weight sync.*no_such_layer"):
        make_engine(urls=urls, transport=transport).load_weights(stream({"no_such_layer": torch.ones(3)} | tensors), 0)
    engine = make_engine(urls=urls, transport=transport, timeout=60)
    engine.load_weights(stream(tensors), 0)
    assert_follows(engine, model, 0)


def _die_in_a_sync(values, model_folder, tensors):
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    context = EngineContext(model_folder, shapes, torch.float32, torch.device("cpu"), max_tokens=400)
    post = Board.post

    def post_and_die(board, message):  # the workers are left waiting in this bucket's broadcast
        post(board, message)
        if "model.layers.2.mlp.up_proj.weight" in message.get("shapes", ()):
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)

    Board.post = post_and_die
    VllmEngine(parse_config(values), context).load_weights(stream(tensors), 0)


@pytest.mark.parametrize("transport", ["broadcast", "shared"])
def test_a_trainer_killed_in_mid_sync_leaves_the_servers_to_the_next(
    make_engine, urls, draw, model_folder, tmp_path, transport
):
    model, tensors = draw(1)
    values = settings(model_folder, tmp_path, urls=urls, transport=transport)
    outcome = Job(1, _die_in_a_sync, values, model_folder, draw(2)[1]).wait()
    assert outcome.codes == [-signal.SIGKILL], outcome.output
    engine = make_engine(urls=urls, transport=transport, timeout=60)  # the dead run's own timeout is far longer
    engine.load_weights(stream(tensors), 0)
    assert_follows(engine, model, 0)


def test_the_plugin_names_a_parameter_that_the_trainer_does_not_know(make_engine, urls, draw):
    _, tensors = draw(1)
    del tensors["model.norm.weight"]
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    with pytest.raises(RunError, match=r"unset, first model\.norm\.weight"):
        make_engine(urls=urls, context={"shapes": shapes}).load_weights(stream(tensors), 0)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_server_wakes_with_the_new_weights(make_engine, urls, draw, transport):
    engine = make_engine(urls=urls, transport=transport, colocate=True)
    for version in range(2):
        engine.release()
        for url in urls:
            assert fetch(f"{url}/is_sleeping")["is_sleeping"]
            # A GPU loses its weights in sleep, and a CPU does not.
            fetch(f"{url}/weight_checker", {"action": "reset"})
        model, tensors = draw(version + 1)
        engine.load_weights(stream(tensors), version)
        engine.resume()
        assert_follows(engine, model, version)
    engine.release()

    engine = make_engine(urls=urls, transport=transport)  # the next run finds them asleep
    engine.load_weights(stream(tensors), 0)
    assert_follows(engine, model, 0)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_weights_change_under_running_requests(make_engine, urls, draw, transport):
    engine, (old, old_tensors), (new, new_tensors) = make_engine(urls=urls, transport=transport), draw(1), draw(2)
    sync(engine, old_tensors, 0)
    asked = requests(2, sampling=replace(SAMPLING, max_new_tokens=90, stop_ids=frozenset()))

    def count_tokens():
        return sum(engine.loop.run(server.tokens_processed(60)) for server in engine._servers)

    before = count_tokens()
    running = [engine.loop.start(engine.sample(request)) for request in asked]
    wait_for(lambda: count_tokens() > before + len(asked[0].prompt_ids))  # one has its first token
    sync(engine, new_tensors, 1)
    completions = [each.result(120) for each in running]
    for request, done in zip(asked, completions, strict=True):
        cut = done.versions.count(0)
        assert done.versions == [0] * cut + [1] * (90 - cut)
        if cut:
            assert gap(old, request.prompt_ids, done.ids[:cut], done.logprobs[:cut]) < 1e-4
        if cut < 90:  # the new weights compute the whole context again
            assert gap(new, request.prompt_ids + done.ids[:cut], done.ids[cut:], done.logprobs[cut:]) < 1e-4
    assert any(len(set(done.versions)) == 2 for done in completions)


def test_stop_texts_end_a_completion_and_stay_in_it(make_engine, urls, draw):
    engine, tokenizer = make_engine(urls=urls[:1]), tiny_tokenizer()
    sync(engine, draw(1)[1], 0)
    sampling = replace(SAMPLING, max_new_tokens=40, temperature=2.0, stop_ids=frozenset())
    asked = requests(1, size=16, prompt=[5], sampling=sampling)
    free = generate(engine, asked)

    def is_letter(token):
        return (text := tokenizer.decode([token])).isascii() and text.isalpha()

    def check(wanted):
        """Stop at the first two tokens that are `wanted`."""
        request, ids, end = next(
            (request, done.ids, end)
            for request, done in zip(asked, free, strict=True)
            for end in range(2, 40)
            if wanted(*done.ids[end - 2 : end])
        )
        text = tokenizer.decode(ids[end - 2 : end])
        [stopped] = generate(engine, [replace(request, sampling=replace(sampling, stop_texts=("never", text)))])
        assert (stopped.finish_reason, stopped.ids) == ("stop", ids[:end])

    check(lambda first, second: is_letter(first) and is_letter(second))
    special = set(tokenizer.all_special_ids)
    check(lambda *pair: any(map(is_letter, pair)) and special & set(pair))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_syncs_go_on_without_a_lost_server(make_engine, urls, draw, transport):
    engine = make_engine(urls=urls, transport=transport)
    sync(engine, draw(1)[1], 0)
    with socket.socket() as unused:  # the other tests need the server itself
        unused.bind(("127.0.0.1", 0))
        engine._servers[0].url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        for version in (2, 3):
            model, tensors = draw(version)
            sync(engine, tensors, version)
            assert_follows(engine, model, version)


def test_more_prompt_tokens_than_one_batch_holds_do_not_end_a_server(make_engine, urls, draw):
    engine = make_engine(urls=urls[:1])
    model, tensors = draw(1)
    engine.load_weights(stream(tensors), 0)
    asked = [replace(each, prompt_ids=each.prompt_ids[::-1]) for each in requests(40, size=1)]  # no prefix is shared
    last = generate(engine, asked)[-1]
    assert gap(model, asked[-1].prompt_ids, last.ids, last.logprobs) < 1e-4


def test_seeds_stop_ids_and_evaluation_settings(make_engine, urls, draw):
    engine = make_engine(urls=urls[:1])
    model, tensors = draw(1)
    engine.load_weights(stream(tensors), 0)
    [request] = requests(1, size=1, prompt=[5, 6])

    def sample(seeds=(1,), **changes):
        return generate(engine, [replace(request, seed=seed, sampling=replace(SAMPLING, **changes)) for seed in seeds])

    first, other, again = sample((1, 2**63 - 1, 1), stop_ids=frozenset())
    assert first.ids == again.ids != other.ids
    assert (first.finish_reason, len(first.ids)) == ("length", SAMPLING.max_new_tokens)

    [stopped] = sample(stop_ids=frozenset({first.ids[2]}))
    assert (stopped.finish_reason, stopped.ids) == ("stop", first.ids[: first.ids.index(first.ids[2]) + 1])

    [greedy] = sample(temperature=0)
    assert greedy.ids[0] == model(torch.tensor([request.prompt_ids])).logits[0, -1].argmax()
    assert gap(model, request.prompt_ids, greedy.ids, greedy.logprobs, temperature=1) < 1e-4
    assert sample(top_k=1)[0].ids == sample(top_p=1e-6)[0].ids == greedy.ids


def test_weights_from_another_run_are_never_sampled_from(make_engine, urls, draw, monkeypatch):
    monkeypatch.setattr("megatron_grpo.engines.vllm.generation.RETRY_DELAYS", ())
    ours, theirs = make_engine(urls=urls[:1]), make_engine(urls=urls[:1])
    for engine in (ours, theirs):
        engine.load_weights(stream(draw(1)[1]), 0)
    with pytest.raises(RunError, match="is another run using it"):
        generate(ours, requests(1))


def test_a_server_with_another_model_is_refused(make_engine, urls, tmp_path):
    other = save_tiny_model(tmp_path / "other", head_dim=32, rope_parameters={"rope_theta": 5e5})
    with pytest.raises(InputError, match=r"serves another model.*rope_parameters is"):
        make_engine(other, urls=urls)


def test_a_stock_server_follows_and_its_sampling_defaults_do_not_apply(make_engine, model_folder, draw, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "made-up")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host=127.0.0.1 --port={port} --dtype=float32 --enforce-eager --kv-cache-memory-bytes=100000000"
    needed = ["--logprobs-mode=processed_logprobs", "--enable-scale-out"]
    environment = os.environ | {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    line = [real_executable(), "serve", model_folder, *flags.split(), *needed]
    supervised = [sys.executable, "-I", supervisor.__file__, str(os.getpid()), *line]
    with subprocess.Popen(supervised, env=environment, start_new_session=True) as server:
        try:
            engine = make_engine(urls=[f"http://127.0.0.1:{port}"], start_timeout=300)
            for version in (1, 2):
                model, tensors = draw(version)
                engine.load_weights(stream(tensors), version)
                assert_follows(engine, model, version)
        finally:
            server.terminate()


def test_a_started_server_with_experts_follows_and_a_hang_ends_the_run(make_engine, draw, tmp_path):
    # vLLM repacks experts, so this takes the plug-in's layerwise path.
    sizes = {"family": "qwen3_moe", "hidden_size": 64, "moe_intermediate_size": 32}
    draw(0, **sizes)
    engine = make_engine(tmp_path / "qwen3_moe-0", executable=real_executable(), transport="broadcast")
    with pytest.raises(RunError, match="ended without"):  # this leaves layers half built
        make_engine(tmp_path / "qwen3_moe-0", urls=engine.urls).load_weights(list(stream(draw(0, **sizes)[1]))[:5], 0)
    for version in (1, 2):
        model, tensors = draw(version, **sizes)
        engine.load_weights(stream(dict(reversed(tensors.items()))), version)
        assert_follows(engine, model, version)

    started = psutil.Process(engine._processes[0]._supervisor.pid).children(recursive=True)
    [core] = [process for process in started if "EngineCor" in process.name()]
    [server] = engine._servers
    # Another engine meets the stall, as this one would stop the server for it.
    other = make_engine(tmp_path / "qwen3_moe-0", urls=engine.urls, transport="broadcast")
    other.load_weights(stream(tensors), 0)
    core.suspend()
    other._servers[0].timeout = 2
    with pytest.raises(RunError, match="produced no token for 2 s"):
        generate(other, requests(1))
    core.resume()
    other.close()

    def hang_in_the_broadcast():
        core.suspend()
        server.timeout = 2
        yield from stream(tensors)

    with pytest.raises(RunError, match=r"(?s)did not answer /collective_rpc within.*server-0\.log"):
        engine.load_weights(hang_in_the_broadcast(), 3)
    engine.close()
    wait_until_gone(started)
