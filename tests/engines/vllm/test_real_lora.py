"""Real vLLM takes an adapter alone, takes merged weights too, and serves as a teacher."""

from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from megatron_grpo.models import open_model
from megatron_grpo.sync.folder import read_buckets
from tests.support.adapters import adapter_for
from tests.support.recorded import merged
from tests.support.runs import train
from tests.support.sweep import swept_after
from tests.support.tiny import save_tiny_model
from tests.support.vllm.servers import command, fetch, real_executable, unsynced_gap, wait_for_text

pytestmark = pytest.mark.vllm


def test_one_server_takes_the_adapter_and_then_merged_weights(live, model_folder, tmp_path):
    """It starts from other weights than the run's, and is asked for prompts that fill its prefix cache."""
    adapter = adapter_for(model_folder, rank_pattern={"k_proj": 9}, alpha_pattern={"o_proj": 1}, use_rslora=True)
    sections = {
        "model": {"path": str(model_folder)},
        "lora": {"path": adapter},
        "data": {"system_prompt": "Be brief. " * 15},
        "rollout": {"engine": "vllm"},
        "vllm": {"executable": real_executable()},
        "optimizer": {"lr": 0.02},
    }
    other = save_tiny_model(tmp_path / "other", seed=1, head_dim=32)
    (path := tmp_path / "serve.yaml").write_text(
        yaml.safe_dump(live(**merged(sections, {"model": {"path": str(other)}})))
    )
    with command(log := tmp_path / "serve.log", "serve", path, "--port=0") as process:
        url = wait_for_text(process, log, "vllm.urls=[").partition("]")[0]
        sections["vllm"]["urls"] = [url]
        alone = train(live("alone", **sections, parallel={"tensor": 2}))
        assert "vLLM gets the adapter alone" in alone.output
        assert max(alone.column("logprob_gap")) < 1e-4
        assert unsynced_gap(AutoModelForCausalLM.from_pretrained(model_folder), url) < 1e-4
        (card,) = (card for card in fetch(f"{url}/v1/models")["data"] if card["id"] == "megatron-grpo")
        assert list(alone.folder.glob("vllm/adapter-*")) == [Path(card["root"])]

        streamed = train(
            live("streamed", **merged(sections, {"rollout": {"streaming": True, "lag": 2}, "train": {"steps": 5}}))
        )
        assert "vLLM gets the adapter alone" in streamed.output  # and after each sync, the probe has passed

        whole = train(live("merged", **merged(sections, {"vllm": {"merge_lora": True}}), parallel={"pipeline": 2}))
        assert "megatron-grpo" not in [card["id"] for card in fetch(f"{url}/v1/models")["data"]]
        assert whole.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=1e-3)
        assert unsynced_gap(AutoModelForCausalLM.from_pretrained(whole.folder / "model"), url) < 1e-4


@pytest.mark.sweep
def test_a_colocated_server_of_the_runs_own_gets_only_the_adapter(live, model_folder):
    vllm = {"executable": real_executable(), "colocate": True}
    run = train(
        live(
            model={"path": str(model_folder)},
            lora={"rank": 4},
            rollout={"engine": "vllm"},
            vllm=vllm,
            optimizer={"lr": 0.05},
            algorithm={"kl_coef": 0.01},
        )
    )
    assert "vLLM gets the adapter alone" in run.output
    assert not list(run.folder.glob("vllm/adapter-*"))
    assert max(run.column("logprob_gap")) < 1e-4 < 0.01 < run.column("kl")[-1]


@pytest.mark.parametrize("is_attached", swept_after(1, [True, False]))
def test_a_server_samples_from_the_dequantized_base(live, model_folder, request, is_attached):
    vllm = {"executable": real_executable(), "urls": request.getfixturevalue("urls") if is_attached else []}
    model = {"path": str(model_folder), "quantize": "nf4"}
    run = train(live(model=model, lora={"rank": 4}, rollout={"engine": "vllm"}, vllm=vllm, optimizer={"lr": 0.05}))
    assert "vLLM gets merged weights, as model.quantize is set" in run.output
    assert max(run.column("logprob_gap")) < 1e-4


def test_servers_teach_as_their_model_does_on_the_trainers_ranks(live, urls, make_engine, model_folder, tiny_model):
    engine = make_engine(urls=urls)  # other tests have left their weights there
    engine.load_weights(read_buckets(open_model(str(model_folder)), torch.float32, torch.device("cpu"), 1 << 20), 0)
    student = {"model": {"path": tiny_model("qwen3", vocab_size=290)}, "rollout": {"temperature": 0.7}}
    asked = train(live("remote", **student, teacher={"urls": urls}, parallel={"data": 2}))
    local = train(live("local", **student, teacher={"path": str(model_folder)}))
    assert any(None in line["teacher_logprobs"] for line in asked.rollouts)
    for key in ("teacher_kl", "grad_norm"):
        assert asked.column(key) == pytest.approx(local.column(key), rel=1e-3)
