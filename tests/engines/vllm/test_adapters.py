"""An engine sends the adapter alone only to servers whose log-probs show that they use all of it."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from megatron_grpo.config.sections.lora import LoraConfig
from megatron_grpo.config.sections.vllm import VllmConfig
from megatron_grpo.engines.vllm.launch.command import reason_to_merge
from megatron_grpo.errors import RunError
from megatron_grpo.models import open_model
from megatron_grpo.models.lora.opening import open_adapter
from tests.support.vllm.servers import generate, requests, stream, sync

LOAD = "/v1/load_lora_adapter"


@pytest.fixture
def adapter(model_folder):
    return open_adapter(LoraConfig(rank=2, alpha=6), None, open_model(str(model_folder)).architecture, 0)


def with_lora(server, ignored="nothing", loads=1000):
    """Its log-probs depend on each B that it does not ignore. After so many `loads`, it keeps the adapter it has."""
    server.config["lora_config"], server.adapters = {"max_lora_rank": 8}, []

    def load(body):
        if len(server.adapters) < loads:
            server.adapters.append(load_file(Path(body["lora_path"], "adapter_model.safetensors")))
        return 200, "Success"

    def score(body):
        used = [each for name, each in server.adapters[-1].items() if "lora_B" in name and ignored not in name]
        logprob = -1 - abs(sum(place * each.sum().item() for place, each in enumerate(used, 1)))
        entries = [{str(token): {"logprob": logprob / 100}} for token in body["prompt"]]
        return 200, {"choices": [{"prompt_logprobs": entries}]}

    server.routes |= {LOAD: load, "/v1/completions": score}
    return server


def test_an_attached_server_gets_the_base_once_and_then_adapters(make_engine, fake, adapter, weights):
    engine = make_engine(context={"adapter": adapter}, urls=[with_lora(fake).url], colocate=True)
    assert engine.wanted_forms() == ["base", "adapter"]
    sync(engine, weights, 0)
    engine.release()
    assert fake.calls[-1] == "/sleep?level=1"  # it keeps the base
    assert engine.wanted_forms() == ["adapter"]
    ones, fake.calls[:] = {name: torch.ones(shape) for name, shape in adapter.shapes.items()}, []
    engine.load_adapter(stream(ones), 1)
    engine.resume()
    paths = [call.partition("?")[0] for call in fake.calls]
    assert paths == ["/wake_up", LOAD, "/reset_prefix_cache", "/update_weight_version", "/wake_up"]
    assert {each.unique().item() for name, each in fake.adapters[-1].items() if "lora_B" in name} == {6 / 2}
    assert generate(engine, requests(1))[0].versions == [1, 1]
    assert fake.requests[-1]["model"] == "megatron-grpo"
    fake.routes[LOAD] = lambda body: (404, "no such folder")
    with pytest.raises(RunError, match="no such folder"):
        engine.load_adapter(stream(ones), 2)


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (lambda server: with_lora(server, ignored="v_proj"), "ignores an adapter on self_attn.v_proj"),
        (lambda server: with_lora(server, loads=2), "ignores an adapter on self_attn.k_proj"),
        (lambda server: with_lora(server).routes.update({LOAD: lambda body: (400, "rank too high")}), "rank too high"),
        (lambda server: None, "runs without --enable-lora"),
    ],
)
def test_one_unfit_server_means_merged_weights_for_all(
    make_engine, make_fake, adapter, weights, caplog, prepare, reason
):
    fit, unfit = with_lora(make_fake()), make_fake()
    prepare(unfit)
    engine = make_engine(context={"adapter": adapter}, urls=[fit.url, unfit.url])
    assert engine.wanted_forms() == ["merged"]
    assert reason in caplog.text
    assert fit.calls[-1] == "/v1/unload_lora_adapter"  # its folder is gone
    sync(engine, weights, 0)
    generate(engine, requests(2))
    assert not any("model" in request for request in fit.requests + unfit.requests)


@pytest.mark.parametrize("keys_as_values", [True, False])
def test_an_adapter_on_keys_that_serve_as_values_is_merged(tiny_model, keys_as_values):
    model = open_model(tiny_model("gemma4_text", attention_k_eq_v=keys_as_values)).architecture
    assert bool(reason_to_merge(open_adapter(LoraConfig(rank=2), None, model, 0), VllmConfig())) == keys_as_values
