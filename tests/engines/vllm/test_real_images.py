"""Runs with images through real vLLM."""

import re

import pytest
import yaml

from tests.support.recorded import merged, read_jsonl, write_jsonl
from tests.support.sweep import swept_after
from tests.support.tiny import DELTA_NETS
from tests.support.tiny_vision import PICTURE_SIZES, png, save_tiny_vision_model
from tests.support.vllm.servers import command, real_executable

pytestmark = pytest.mark.vllm
ROPE = {"rope_type": "default", "rope_theta": 100.0}
SIZES = {  # that vLLM's CPU kernels take
    "idefics3": {"head_dim": 32},
    "qwen2_5_vl": {
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "rope_parameters": ROPE | {"mrope_section": [6, 5, 5]},
    },
    "qwen3_vl": {"head_dim": 32, "rope_parameters": ROPE | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}},
    "qwen3_5": {
        "head_dim": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": DELTA_NETS["rope_parameters"] | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
    },
}
REWARD = "def mean_id(completion_ids): return [sum(ids) / len(ids) / 256 for ids in completion_ids]"


def run(tmp_path, name, family, sections):
    """Two pictures have one size, and so the same ids."""
    for number, size in enumerate([PICTURE_SIZES[1], *PICTURE_SIZES[1:4]]):
        (tmp_path / f"{number}.png").write_bytes(png(size, number))
    rows = [{"prompt": "What?", "images": [f"{each}.png" for each in shown]} for shown in ([0], [1], [2, 3], [])]
    (tmp_path / "reward.py").write_text(REWARD)
    values = {
        "output_dir": "run",
        "model": {"path": str(save_tiny_vision_model(tmp_path / "model", family, **SIZES[family]))},
        "data": {"train": write_jsonl(tmp_path / "rows.jsonl", rows)},
        "rewards": [{"function": "reward.py:mean_id"}],
        "rollout": {"engine": "vllm", "prompts_per_step": 4, "group_size": 3, "max_new_tokens": 4, "bucket_mib": 0.02},
        "vllm": {"executable": real_executable()},
        "train": {"steps": 3},
        "optimizer": {"lr": 0.01},
        "checkpoint": {"every": None},
    }
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump(merged(values, sections)))
    with command(log := tmp_path / "output.log", name, config) as process:
        assert process.wait(600) == 0, log.read_text()
    return log.read_text()


@pytest.mark.parametrize(
    ("family", "sections"),
    swept_after(
        1,
        [
            ("qwen3_vl", {"model": {"vision": "trained"}, "parallel": {"pipeline": 2}}),
            ("idefics3", {"lora": {"rank": 4}}),
            ("idefics3", {"vllm": {"transport": "folder"}}),
            ("qwen2_5_vl", {"data": {"processor_kwargs": {"max_pixels": 400}}}),
            ("qwen3_5", {"model": {"dtype": "bfloat16"}}),
        ],
    ),
)
def test_the_server_gives_the_trainers_log_probs_at_each_step(tmp_path, family, sections):
    run(tmp_path, "train", family, sections)
    steps = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert all(step["grad_norm"] > 0 and not step["engine_failures"] for step in steps)
    assert max(step["logprob_gap"] for step in steps) < (0.05 if family == "qwen3_5" else 1e-4)
    assert "cache miss" not in (tmp_path / "run/vllm/server-0.log").read_text()


@pytest.mark.sweep
def test_verify_sends_images_to_the_shrunken_server(tmp_path):
    table = run(tmp_path, "verify", "qwen3_vl", {})
    assert "with images through a frozen tower" in table
    assert re.search(r"engine log-probs.* ok +vllm", table)
