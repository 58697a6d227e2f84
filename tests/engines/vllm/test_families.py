"""What families and router replay ask of a server, against a stand-in."""

import base64
import io
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron_grpo.config.sections.vllm import VllmConfig
from megatron_grpo.engines.vllm.launch.command import ServerSpec, servable
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.models import open_model
from tests.support import hub_folders
from tests.support.tiny import save_tiny_model
from tests.support.vllm.fake_vllm import GENERATE
from tests.support.vllm.servers import generate, requests, sync

ASKED = requests(1, size=1, prompt=[5, 6])  # with the stand-in's answer, five tokens


def as_vllm_sends(array):
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


def vllm_routing(tokens=4, dtype=np.uint8):
    """A row for each token but the last, and in it zeros for the dense first layer."""
    routing = np.random.default_rng(0).random((tokens, 4, 8)).argsort()[..., :3].astype(dtype)
    routing[:, 0] = 0
    return routing


def flags(folder, dtype=torch.float32, gpus=(), routing=False):
    source = open_model(str(folder))
    with servable(source, dtype) as model:
        settings = VllmConfig(executable=sys.executable)
        return ServerSpec(settings, model, dtype, 99, gpus, source=source, returns_routing=routing).command(0)


@pytest.fixture
def attach(make_engine, fake, tiny_model):
    def make(family, routed=False):
        folder = fake.config["model_config"]["model"] = tiny_model(family)
        context = {"routed": open_model(folder).architecture if routed else None}
        return make_engine(Path(folder), context, urls=[fake.url])

    return make


@pytest.fixture
def routed_answer(attach, fake, tiny_model):
    fake.config["aux_output_config"]["enable_return_routed_experts"] = True
    engine, shapes = attach("glm4_moe", routed=True), open_model(tiny_model("glm4_moe")).architecture.streamed()
    sync(engine, {name: torch.zeros(shape) for name, shape in shapes.items()}, 0)

    def answer(**fields):
        fake.routes[GENERATE] = lambda request: fake.completion(request, **fields)
        return generate(engine, ASKED)[0]

    return answer


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_routing_is_kept_for_the_layers_with_experts(routed_answer, dtype):
    sent = vllm_routing(dtype=dtype)
    assert routed_answer(routed_experts=as_vllm_sends(sent)).routing.tolist() == np.sort(sent[:, 1:]).tolist()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "is missing"),
        ("text", "is not base64"),
        (as_vllm_sends(vllm_routing(tokens=2)), r"holds uint8 of shape \(2, 3, 3\).*\(4, 3, 3\) are needed"),
        (as_vllm_sends(vllm_routing() * 0), "names one expert twice"),
        (as_vllm_sends(vllm_routing() + 8), "names an expert that is not among the model's 8"),
    ],
    ids=["missing", "text", "short", "never captured", "out of range"],
)
def test_unusable_routing_ends_the_run(routed_answer, value, message):
    with pytest.raises(RunError, match=f"sample 0 of group 0, gave no usable routing: routed_experts {message}"):
        routed_answer(routed_experts=value)


def test_a_server_that_returns_no_routing_is_refused_and_none_is_started_on_a_cpu(attach, tiny_model):
    with pytest.raises(InputError, match="started with --enable-return-routed-experts"):
        attach("glm4_moe", routed=True)
    assert "--enable-return-routed-experts" in flags(tiny_model("glm4_moe"), gpus=(0,), routing=True)
    with pytest.raises(InputError, match="router_replay=sampler needs vLLM on GPUs"):
        flags(tiny_model("glm4_moe"), routing=True)


def test_a_server_must_leave_out_its_vision_tower(attach, fake):
    fake.config["model_config"]["multimodal_config"] = {"language_model_only": False}
    with pytest.raises(InputError, match="needs --language-model-only"):
        attach("gemma3")


def test_a_stock_server_is_refused_for_gpt_oss(attach):
    with pytest.raises(InputError, match="leaves gpt-oss's experts as they were"):
        attach("gpt_oss")


def test_a_rope_that_vllm_would_pair_otherwise_is_refused(make_engine, fake, tmp_path):
    with pytest.raises(InputError, match="ignores the model's rope_interleave"):
        make_engine(save_tiny_model(tmp_path / "model", "deepseek_v3", rope_interleave=False), urls=[fake.url])


def test_linear_attention_needs_bfloat16_only_on_a_cpu(tiny_model):
    assert "--no-enable-prefix-caching" not in flags(tiny_model("qwen3_5"), gpus=(0,))
    with pytest.raises(InputError, match=r"set model\.dtype=bfloat16"):
        flags(tiny_model("qwen3_5"))


def test_a_quantized_source_is_served_without_its_weights(tiny_model, tmp_path):
    folder = hub_folders.kimi_in_fp8(tiny_model("deepseek_v3"), tmp_path / "fp8")[0]
    assert "--load-format=dummy" in flags(folder)
    with servable(open_model(folder), torch.float32) as served:
        assert not open_model(served, weights=False).is_quantized
    assert not Path(served).exists()
