"""`verify --full` in bfloat16, which runs on text, and tries another after a near miss."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from megatron_grpo.backend import policy
from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.tokenizer import load_tokenizer
from megatron_grpo.cli.main import main
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.models import open_model
from megatron_grpo.records import Prompt
from megatron_grpo.verify.prose import prose_groups
from megatron_grpo.verify.shrinking import random_adapter
from megatron_grpo.verify.subject import trained_rows
from tests.support.adapters import opened
from tests.support.hub_folders import rewritten
from tests.support.sweep import swept_after
from tests.support.verifying import case


@pytest.mark.parametrize("data", [DataConfig(), DataConfig(system_prompt="Be brief.")], ids=["plain", "chat"])
def test_the_attempts_have_the_same_shapes_and_other_tokens(tiny_model, tmp_path, data):
    source = open_model(tiny_model())
    tokenizer = load_tokenizer(source.folder)
    attempts = [list(trained_rows(groups).values()) for groups in prose_groups(source, data, 2, [])]
    assert len({tuple((len(row.prompt_ids), *row.loss_mask) for row in rows) for rows in attempts}) == 1
    assert len({tokenizer.decode(rows[1].completion_ids) for rows in attempts}) == 3
    assert "village lies where" in tokenizer.decode(attempts[0][3].prompt_ids)
    (first,) = {row.prompt_ids[0] for rows in attempts for row in rows}
    assert first == Codec(source.folder, data).encode(Prompt("The sum?", {}, "test"))[0]
    assert prose_groups(replace(source, folder=tmp_path), data, 2, []) == []


@pytest.mark.parametrize("factor", [0.01, 10])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_random_adapter_is_a_small_share_of_any_trained_weight(tiny_model, tmp_path, family, factor):
    folder = rewritten(tiny_model(family), tmp_path / "model", lambda each: {k: v * factor for k, v in each.items()})
    source = opened(folder, rank=8, alpha=32)
    adapter = random_adapter(source.adapter, source.architecture, source)
    for name, change in adapter.changes.items():
        left, right = change.factors(adapter.initial)
        assert 0.02 < (change.scale * left @ right).norm() / source.read(name).norm() < 0.08, name


@pytest.mark.parametrize(
    ("factors", "code", "retries"),
    swept_after(2, [([1.1, 1.0], 0, 1), ([2.0, 1.0], 1, 0), ([1.1, 1.1, 1.1], 1, 2)]),
    ids=["a near miss once", "a gross error once", "a small fault each time"],
)
def test_only_a_near_miss_that_does_not_repeat_passes(
    tiny_model, tmp_path, monkeypatch, capsys, factors, code, retries
):
    finalize, remaining = policy.finalize_model_grads, iter(factors)

    def finalize_and_scale(modules, *arguments, **options):
        finalize(modules, *arguments, **options)
        modules[0].scale_gradients(next(remaining))

    monkeypatch.setattr(policy, "finalize_model_grads", finalize_and_scale)
    path, *_ = case(tmp_path, tiny_model(num_hidden_layers=1), {"model": {"dtype": "bfloat16"}})
    assert main(["verify", path, "--full"]) == code
    table = capsys.readouterr().out
    assert table.count("is just over the limit (gradient norm") == retries
    assert bool(re.search("gradient norm .*MISMATCH", table)) == bool(code)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    swept_after(1, ["lora_quickstart", "quickstart", "lora_quickstart model.path=ibm-granite/granite-4.0-350m"]),
)
def test_a_trained_model_passes(tmp_path, config):
    """On random tokens, some of SmolLM2's gradients are off by more than their size, in transformers too."""
    command = [sys.executable, "-m", "megatron_grpo", "verify", *config.split(), "model.dtype=bfloat16", "--full"]
    subprocess.run(command, cwd=tmp_path, check=True)
