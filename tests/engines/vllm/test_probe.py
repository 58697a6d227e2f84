"""Whole runs against stand-in servers that sample with transformers from the weights that they are sent."""

import pytest
import torch

from tests.support.recorded import write_jsonl
from tests.support.runs import Run, start, train
from tests.support.sweep import swept_after
from tests.support.vllm.sampling_server import Sampler
from tests.support.vllm.servers import settings


@pytest.fixture
def make_config(model_folder, tmp_path):
    def make(samplers, lag=1, parallel=None, **vllm):
        urls = [sampler.fake.url for sampler in samplers]
        return settings(model_folder, tmp_path / "run", urls=urls, **vllm) | {
            "data": {"train": write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "a"}, {"prompt": "b"}])},
            "rewards": [{"function": "tests.support.custom:high_tokens"}],
            "rollout": {"engine": "vllm", "prompts_per_step": 2, "max_new_tokens": 3, "temperature": 0.5, "lag": lag},
            "parallel": parallel or {},
            "optimizer": {"lr": 0.02},
            "train": {"steps": 2},
            "checkpoint": {"every": None},
        }

    return make


@pytest.mark.parametrize(
    ("parallel", "layers"),
    swept_after(
        1,
        [
            ({"pipeline": 2, "virtual_pipeline": 2, "tensor": 2}, [{0, 2}, {1, 3}]),
            ({"pipeline": 2, "data": 2}, [{0, 1}, {2, 3}]),
            ({"context": 2}, [{0, 1, 2, 3}]),
        ],
    ),
)
def test_each_stage_sends_its_own_layers_and_stale_tokens_raise_no_alarm(
    fake, model_folder, make_config, parallel, layers
):
    sampler = Sampler(fake, model_folder)
    run = train(make_config([sampler], parallel=parallel, max_logprob_gap=1e-4))
    assert run.column("logprob_gap")[1] > 0.1
    last = sampler.syncs[-1]
    assert [{int(name.split(".")[2]) for name in last[stage] if "layers" in name} for stage in sorted(last)] == layers
    served = sampler.model.state_dict()
    assert all(torch.equal(tensor, served[name]) for name, tensor in run.weights.items())


def keep_the_first(syncs, tensors):
    return tensors if syncs == 1 else {}


def scramble_one_layer(syncs, tensors):
    return {name: tensor.flip(0) if "layers.1.mlp.up" in name else tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("change", "settings", "version"),
    [(keep_the_first, {"lag": 1}, 1), (scramble_one_layer, {"lag": 0, "colocate": True}, 0)],
)
def test_one_server_with_other_weights_ends_the_run_before_it_trains_on(
    make_fake, model_folder, make_config, change, settings, version
):
    samplers = [Sampler(make_fake(), model_folder), Sampler(make_fake(), model_folder, change)]
    outcome = start(config := make_config(samplers, **settings)).wait()
    assert all(outcome.codes)
    assert (
        f"{samplers[1].fake.url} does not compute what the trainer does from the weights of step {version}"
        in outcome.output
    )
    assert Run(config).steps_logged == version


def test_a_server_that_quantizes_what_it_loads_gets_more_room(fake, model_folder, make_config):
    def quantize(syncs, tensors):
        return {name: tensor.to(torch.float8_e4m3fn).float() for name, tensor in tensors.items()}

    fake.config["model_config"]["quantization"] = "fp8"
    run = train(make_config([Sampler(fake, model_folder, quantize)], lag=0))
    assert min(run.column("logprob_gap")) > 0.05  # above the limit of an unquantized one
