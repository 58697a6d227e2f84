"""`check --episode-tokens` finds what fits, from config.json alone."""

import re
import shlex
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.large_models import ONE_GPU_RECIPES, write_config_json
from benchmarks.long_rows import fits
from megatron_grpo.check.episodes import plan_episodes
from megatron_grpo.check.memory_plan import Hardware
from megatron_grpo.cli.main import main
from megatron_grpo.config import load_config
from megatron_grpo.parallel.layout import Layout


@pytest.fixture
def check(tmp_path, capsys):
    """Gives the exit status, all that was printed, and each suggestion's overrides."""

    def check(model, tokens, gib, *arguments, config=()):
        folder = write_config_json(model, tmp_path / "model")
        flags = ["--episode-tokens", str(tokens), "--gpu-gib", str(gib)]
        status = main(["check", *config, f"model.path={folder}", *arguments, *flags])
        printed = "".join(capsys.readouterr())
        return status, printed, [shlex.split(line) for line in re.findall(r"^    .*GiB.*:  (.*)$", printed, re.M)]

    return check


@pytest.mark.parametrize(
    ("model", "tokens", "gib", "wanted"),
    [
        ("Qwen/Qwen3-8B", 256_000, 79, {"lora.rank=16", "train.recompute=offload", "model.rope_scaling.factor=6.25"}),
        ("openai/gpt-oss-120b", 16_000, 79, {"model.quantize=stored", "lora.targets=[q_proj,k_proj,v_proj,o_proj]"}),
        ("Qwen/Qwen3-32B", 8_000, 31, {"lora.rank=16", "model.quantize=nf4"}),
    ],
)
def test_it_finds_how_a_large_run_fits_one_card_and_says_that_the_update_changes(check, model, tokens, gib, wanted):
    status, printed, suggestions = check(model, tokens, gib)
    assert (status, "On 1 rank(s), the cheapest that fits changes the update" in printed) == (2, True)
    assert wanted <= set(suggestions[0])
    assert ("YaRN" in printed, "4 bits" in printed) == (tokens > 40_960, "model.quantize=nf4" in wanted)
    for overrides in suggestions[:2]:
        status, printed, _ = check(model, tokens, gib, *overrides)
        assert (status, "YaRN" in printed) == (0, False), printed


def test_it_saves_no_more_than_it_must(check):
    def cheapest(tokens, *arguments):
        overrides = check("Qwen/Qwen3-8B", tokens, 79, *arguments)[2][0]
        return [each for each in overrides if not each.startswith(("rollout.", "model.rope_scaling."))]

    lora = [cheapest(tokens, "lora.rank=16") for tokens in (4_000, 16_000, 100_000, 200_000)]
    assert lora == [[], *([f"train.recompute={name}"] for name in ("selective", "full", "offload"))]
    assert cheapest(4_000) == ["train.recompute=selective", "optimizer.offload=true"]  # before LoRA
    assert cheapest(4_000, "lora.rank=16", "train.micro_batch_tokens=30000") == ["train.micro_batch_tokens=auto"]


def test_small_micro_batches_come_before_another_update_or_more_gpus(check):
    settings = "lora.rank=16", "model.quantize=nf4", "train.recompute=offload", "optimizer.offload=true"
    status, printed, suggestions = check("Qwen/Qwen3-32B", 2_000, 25.2, *settings, "train.micro_batch_tokens=4096")
    assert (status, "Nothing fits" in printed) == (2, False), printed
    assert suggestions == [["rollout.max_new_tokens=1000", "train.micro_batch_tokens=auto"]]
    status, printed, _ = check("Qwen/Qwen3-32B", 2_000, 25.2, *settings, *suggestions[0])
    assert (status, "Nothing fits" in printed, "micro-batches of 2,048" in printed) == (0, False, True), printed


def test_it_stretches_a_configs_own_yarn_further(check):
    recipe = ["qwen3_8b_256k_1gpu"]
    status, printed, suggestions = check("Qwen/Qwen3-8B", 300_000, 79, config=recipe)
    assert (status, suggestions[0]) == (0, ["rollout.max_new_tokens=298976", "model.rope_scaling.factor=9.25"]), printed


def test_it_states_the_host_memory_of_offloading(check):
    printed = check("Qwen/Qwen3-8B", 32_768, 79, "train.recompute=offload", "optimizer.offload=true")[1]
    inputs, state, prefix = 36 * 32_768 * 4096 * 2, 8.19e9 * 12, 1024 * (36 * 2048 + 4096) * 6
    stated = float(re.search(r"pins up to ([\d.]+) GiB", printed)[1])
    assert stated == pytest.approx((inputs + state + prefix) / 2**30, abs=0.1)


def test_the_longest_recipe_fits_its_card_when_most_of_an_episode_is_the_prompt(check):
    recipe = ["qwen3_8b_256k_1gpu"]
    status, printed, _ = check("Qwen/Qwen3-8B", 256_000, 79, "data.max_prompt_tokens=240000", config=recipe)
    inputs, prefix = 36 * 360_000 * 4096 * 2, 240_000 * (36 * 2048 + 4096) * 6
    stated = float(re.search(r"pins up to ([\d.]+) GiB", printed)[1])
    assert (status, stated) == (0, pytest.approx((inputs + prefix) / 2**30, abs=0.1))


def test_a_config_needs_no_task_and_an_agent_gets_the_context(check, tmp_path):
    (tmp_path / "my.yaml").write_text("lora: {rank: 8}\nagent: {tools: [missing.py:search]}\n")
    _, printed, suggestions = check("Qwen/Qwen3-8B", 30_000, 79, config=[str(tmp_path / "my.yaml")])
    assert suggestions[0][0] == "agent.max_context_tokens=30000", printed
    _, printed, suggestions = check(
        "Qwen/Qwen3-8B", 30_000, 79, "rollout.max_new_tokens=40000", config=[str(tmp_path / "my.yaml")]
    )
    assert suggestions[0][:2] == ["agent.max_context_tokens=30000", "rollout.max_new_tokens=28976"], printed


def test_the_engine_is_named_as_the_obstacle_with_all_that_it_needs(check):
    """The weights and the cache alone would fit, at 64.9 GiB. A prefill beside them does not."""
    printed = check("Qwen/Qwen3-32B", 16_000, 77)[1]
    assert float(re.search(r"engine alone needs ([\d.]+) GiB", printed)[1]) > 77 * 0.85


@pytest.mark.parametrize(
    ("model", "tokens", "arguments", "message"),
    [
        ("Qwen/Qwen3-8B", 0, [], "--episode-tokens must be above 1"),
        ("Qwen/Qwen3-8B", 500, ["data.max_prompt_tokens=500"], "leaves no reply after data.max_prompt_tokens"),
        ("Qwen/Qwen3-8B", 500, ["algorithm.overlong_buffer=256"], "does not suit this run: algorithm.overlong_buffer"),
        ("Qwen/Qwen3-8B", 10**11, [], "does not suit this run: rollout.max_new_tokens: Input should be less"),
        ("Qwen/Qwen3-8B", 500, ["lora.rang=8"], "did you mean"),
        ("openai/gpt-oss-120b", 200_000, [], "over max_position_embeddings (131072, with YaRN)"),
        ("openai/gpt-oss-120b", 16_000, [], "With rollout.engine=vllm, several GPUs can share"),
    ],
)
def test_a_request_that_cannot_be_met_names_the_cause(check, model, tokens, arguments, message):
    status, printed, _ = check(model, tokens, 79, *arguments)
    assert (status, message in printed) == (2, True), printed


def test_a_model_alone_needs_a_length(capsys):
    assert main(["check", "model.path=a/b"]) == 2
    assert "give --episode-tokens too" in capsys.readouterr().err
    assert main(["check", "lora.rank=8", "--episode-tokens", "500"]) == 2
    assert capsys.readouterr().err == "error: model.path is required\n"


def test_each_recipe_for_one_gpu_fits_its_card_with_sampling():
    rows = list(fits(1))
    for row, (name, (_, completion)) in zip(rows, ONE_GPU_RECIPES.items(), strict=True):
        assert load_config(name).rollout.max_new_tokens == completion
        assert row["planned GiB"] <= row["room"]
        assert row["longest episode"] >= row["episode"] > completion
    cache = 257_024 * 36 * 2 * 8 * 128 * 2 / 2**30  # Qwen3-8B's, which never exists beside a pass
    assert rows[0]["planned GiB"] == pytest.approx(rows[0]["weights and state"] + cache, abs=1.5)


def test_on_this_machine_nothing_is_suggested_that_its_host_cannot_hold(tmp_path, monkeypatch):
    config = load_config("qwen3_8b_256k_1gpu", [f"model.path={write_config_json('Qwen/Qwen3-8B', tmp_path)}"])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8 * 2**30))
    search, _ = plan_episodes(config, 100_000, Hardware(Layout(), True, False, on_gpu=True, gpu_gib=79))
    assert [need.fits for need in search.plan.needs] == [True, False]
    assert search.lines()[1].endswith(" train.recompute=full")
