"""A run starts its lost servers again, and makes a sync again that a loss broke. With stand-ins."""

import json
import re
from contextlib import closing, nullcontext
from pathlib import Path

import pytest
import torch

from megatron_grpo.engines.vllm import generation
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm import EXTENSION, PROTOCOL, channels
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm.board import Board
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm.receiver import Receiver
from tests.support.recorded import merged, read_jsonl, write_jsonl
from tests.support.runs import Run, start, train, write_config
from tests.support.sweep import swept_after
from tests.support.vllm.fake_vllm import GENERATE
from tests.support.vllm.sampling_server import Sampler
from tests.support.vllm.servers import command, settings, wait_for, wait_for_text

CPU = torch.device("cpu")
TRAINING, EVALUATING, PROBING = (rf'{GENERATE} at %s-.*"temperature": {each},' for each in (0.5, 0.0, 1.0))


def without_delays():
    generation.RETRY_DELAYS = ()


@pytest.fixture
def config(model_folder, tmp_path):
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    return settings(model_folder, tmp_path / "run") | {
        "data": {"train": prompts, "eval": prompts},
        "rewards": [{"function": "tests.support.custom:high_tokens"}],
        "rollout": {"engine": "vllm", "prompts_per_step": 2, "group_size": 2, "max_new_tokens": 3, "temperature": 0.5},
        "optimizer": {"lr": 0.02},
        "train": {"steps": 3},
        "checkpoint": {"every": None},
    }


@pytest.fixture
def dying(config, executable, tmp_path):
    """A config whose servers die once for each pattern. They hold no model, so the probe's limit is wide."""

    def make(*cues, **sections):
        (folder := tmp_path / "deaths").mkdir()
        for number, cue in enumerate(cues):
            (folder / str(number)).write_text(cue)
        vllm = {"executable": executable, "extra_args": [f"--deaths={folder}"], "max_logprob_gap": 100}
        return merged(config, {"vllm": vllm}, sections)

    return make


def launches(run):
    return [each for log in run.folder.glob("vllm/*.log") for each in re.split(r"(?m)^\$ ", log.read_text())[1:]]


@pytest.mark.parametrize(
    "sections",
    swept_after(
        2,
        [
            {"parallel": {"data": 2}, "rollout": {"lag": 1}},
            {"vllm": {"colocate": True}},
            {"parallel": {"pipeline": 2}, "rollout": {"streaming": True, "lag": 1}},
            {},
        ],
    ),
)
def test_the_only_server_comes_back_wherever_it_dies_and_no_episode_is_lost(dying, sections):
    run = train(dying(TRAINING % 0, "/collective_rpc at 1-", EVALUATING % 3, **sections), without_delays)
    assert len(launches(run)) == 4
    for log in launches(run):  # each was synced, and then probed, though maybe beside other requests
        assert re.search(r"/collective_rpc(?s:.*)" + PROBING % r"\d", log)
    assert [len(line["completion_ids"]) for line in run.rollouts] == [2] * 12
    assert not any(line.get("engine_failures") for line in (*run.metrics, *read_jsonl(run.folder / "eval.jsonl")))


def test_one_of_two_servers_comes_back_at_the_next_sync(dying):
    run = train(dying(TRAINING % 0, vllm={"servers": 2}), without_delays)
    assert "Going on with 1 of 2" in run.output
    assert sorted(bool(re.search(TRAINING % 1, log)) for log in launches(run)) == [False, True, True]
    assert sum(bool(re.search(PROBING % 1, log)) for log in launches(run)) == 2


def test_a_server_that_keeps_dying_ends_the_run_with_the_cause(dying):
    outcome = start(config := dying(*["/collective_rpc"] * 9), without_delays).wait()
    assert outcome.codes == [1]
    assert re.search(r"no vLLM server is left, after 3 restarts in a row: .*/collective_rpc", outcome.output)
    assert len(launches(Run(config))) == 4


class Receiving(Sampler):
    """It takes its weights as the plug-in does, and in sync `last_sync` ends after one bucket."""

    def __init__(self, fake, model_folder, device, last_sync=None):
        super().__init__(fake, model_folder)
        self.device, self.last_sync, self.receiver = device, last_sync, None
        fake.config["parallel_config"]["worker_extension_cls"] = EXTENSION

    def reload(self, body):
        call, arguments = body["args"]
        try:
            return 200, {"results": [getattr(self, call)(**json.loads(arguments)) or {}]}
        except Exception as error:
            self.reset()
            return None if self.fake.closing.is_set() else (200, {"results": [{"error": str(error)}]})

    def describe(self):
        place = {"rank": 0, "device_type": "cpu", "device": self.device, "nccl": {}}
        return place | {"protocol": PROTOCOL, "torch": torch.__version__, "model": self.model.config.to_dict()}

    def reset(self):
        with closing(self.receiver) if self.receiver else nullcontext():
            self.receiver = None

    def update(self, host, port, timeout, first_worker, start, **_):
        self.syncs.append(start)
        self.receiver = self.receiver or Receiver(
            Board.connect(host, port, timeout), host, first_worker, CPU, nullcontext
        )
        self.receiver.receive(start, self.load)

    def load(self, tensors):
        self.model.load_state_dict(tensors, strict=False)
        if len(self.syncs) == self.last_sync:
            self.fake.close()
            raise ConnectionError


@pytest.mark.parametrize(
    ("device", "parallel"),
    swept_after(1, [("elsewhere", {"tensor": 2, "pipeline": 2}), (channels.device_identity(CPU), {"tensor": 2})]),
    ids=["broadcast", "shared"],
)
def test_a_stream_that_a_dying_server_broke_is_sent_again_to_the_other(
    config, make_fake, model_folder, device, parallel
):
    bad, good = (Receiving(make_fake(), model_folder, device, last_sync) for last_sync in (2, None))
    sections = {"vllm": {"urls": [bad.fake.url, good.fake.url]}, "rollout": {"bucket_mib": 0.02}, "parallel": parallel}
    run = train(merged(config, sections, {"data": {"eval": None}}))
    assert "Going on with 1 of 2" in run.output
    assert len(good.syncs) == 3 + 1 + 1  # the steps, the repeat, and the last weights
    assert max(run.column("logprob_gap")) < 1e-4


def test_an_attached_server_that_answers_again_is_synced_and_used_again(config, make_fake, model_folder):
    bad, good = (Sampler(make_fake(), model_folder) for _ in range(2))
    bad.fake.routes[GENERATE] = lambda body: None if body and len(bad.syncs) == 1 else bad.generate(body)
    run = train(
        merged(config, {"vllm": {"urls": [bad.fake.url, good.fake.url]}, "data": {"eval": None}}), without_delays
    )
    assert f"Attaching to the vLLM server at {bad.fake.url} again (1 of 3" in run.output
    assert any(request["sampling_params"]["temperature"] == 0.5 for request in bad.fake.requests)
    assert max(run.column("logprob_gap")) < 1e-4


def test_a_jobs_only_server_is_started_again_by_serve_and_the_run_waits_for_it(dying, tmp_path):
    config = dying(TRAINING % 1)
    with command(log := tmp_path / "serve.log", "serve", write_config(config), "--port=0") as serve:
        url = wait_for_text(serve, log, "vllm.urls=[").partition("]")[0]
        run = train(merged(config, {"vllm": {"urls": [url]}, "slurm": {"vllm_nodes": 1}}), without_delays)
    assert log.read_text().count("vLLM is ready") == 2
    assert [len(line["completion_ids"]) for line in run.rollouts] == [2] * 12


def test_a_stop_is_saved_without_waiting_for_a_server_to_start_again(dying):
    job = start(config := dying(TRAINING % 1, train={"stop_grace": 0.1}, checkpoint={"every": 9}), without_delays)
    run = Run(config)
    wait_for(lambda: len(launches(run)) == 1 and "server " in launches(run)[0])
    Path(config["vllm"]["executable"]).write_text("#!/bin/sh\nexec sleep 600\n")
    wait_for(lambda: len(launches(run)) == 2)
    (run.folder / "STOP").touch()
    assert job.wait().codes == [0]
    assert (run.status["state"], run.checkpoints) == ("stopped", ["step-000001"])
