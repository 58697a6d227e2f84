"""Weights are cut into buckets, and those make a folder that loads."""

import pytest
import torch

from megatron_grpo.models import open_model
from megatron_grpo.sync.buckets import plan_buckets
from megatron_grpo.sync.folder import read_buckets, write_description, write_safetensors
from tests.support import oracle


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "granitemoehybrid"])
def test_a_sharded_folder_loads_in_transformers_and_here(tiny_model, tmp_path, family):
    source = open_model(tiny_model(family))
    write_description(source.folder, tmp_path, torch.float32)
    write_safetensors(read_buckets(source, torch.float32, torch.device("cpu"), 40_000), tmp_path)
    assert len(set(open_model(str(tmp_path)).files.values())) > 3
    assert (
        oracle.worst_error(*(oracle.hub_tensors(oracle.load(folder)) for folder in (tmp_path, source.folder)))[0] == 0
    )


def test_buckets_keep_the_order_and_the_size():
    shapes = {"a": (3,), "b": (2,), "huge": (9, 9), "c": (5,), "d": (1,)}
    assert [list(bucket) for bucket in plan_buckets(shapes, torch.bfloat16, 10)] == [["a", "b"], ["huge"], ["c"], ["d"]]
