"""The plug-in's update under each of vLLM's ways to reload, with a stand-in for `vllm.model_executor` of 0.36."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

LOADING = "megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm.loading"


class MLAAttention(nn.Module):
    """vLLM registers two parameters here that no checkpoint has."""

    def process_weights_after_loading(self, kv_b_proj):
        self.W_UK_T, self.W_UV = (nn.Parameter(half.clone()) for half in kv_b_proj.chunk(2))


class Model(nn.Module):
    def __init__(self, is_direct):
        super().__init__()
        self.embed_tokens, self.kv_b_proj, self.attention = nn.Embedding(4, 2), nn.Linear(2, 4, False), MLAAttention()
        self.lm_head = self.embed_tokens
        if is_direct:  # `record_checkpoint_layout`, which comes before the processing, and lists aliases too
            self._ckpt_param_names = frozenset(name for name, _ in self.named_parameters(remove_duplicate=False))
        finish_reload(self, None, None)

    def load_weights(self, weights):
        return {name for name, tensor in weights if self.get_parameter(name).data.copy_(tensor) is not None}


def start_reload(model):
    if not hasattr(model, "_ckpt_param_names"):  # a layerwise reload restores the parameters of before the processing
        model.attention._parameters.clear()


def finish_reload(model, model_config, device):
    model.attention.process_weights_after_loading(model.kv_b_proj.weight.data)


@pytest.fixture
def update():
    reload = SimpleNamespace(start_reload=start_reload, finish_reload=finish_reload)
    platform = SimpleNamespace(is_cuda=lambda: True, is_cpu=lambda: False)
    modules = {
        "vllm.model_executor.model_loader": SimpleNamespace(reload=reload),
        "vllm.platforms": SimpleNamespace(current_platform=platform),
    }
    with mock.patch.dict(sys.modules, modules):
        loading = importlib.import_module(LOADING)

    def run(model, tensors):
        each = loading.WeightReload(model, SimpleNamespace(quantization=None), torch.device("cpu"))
        each.load(tensors)
        return each.finish()

    return run


@pytest.mark.parametrize("is_direct", [False, True])
def test_derived_parameters_follow_a_sync_and_only_a_checkpoints_can_be_missing(update, is_direct):
    model, tensors = Model(is_direct), {"embed_tokens.weight": torch.randn(4, 2), "kv_b_proj.weight": torch.randn(4, 2)}
    assert update(model, tensors) == []
    assert torch.equal(model.attention.W_UV, tensors["kv_b_proj.weight"][2:])
    assert update(model, {"embed_tokens.weight": torch.randn(4, 2)}) == ["kv_b_proj.weight"]
