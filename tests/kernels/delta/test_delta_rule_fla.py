"""The call of flash-linear-attention: against a stand-in that holds it to that package's contract, and for real."""

import importlib.util
import os
import subprocess
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from megatron_grpo.kernels.delta import rule, rule_fla
from tests.support.gpu import DEVICE
from tests.support.gpu.delta_net import TREES, assert_matches, check_inference
from tests.support.recorded import replay_config
from tests.support.runs import write_config

CUDA = torch.device("cuda", 0)


def chunk_gated_delta_rule(
    q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, chunk_indices
):
    """As fla-core 0.6.2 documents and checks its arguments."""
    (batch, tokens, key_heads, key_dim), (heads, value_dim) = k.shape, v.shape[2:]
    assert (batch, q.shape, v.shape[:2], heads % key_heads) == (1, k.shape, (1, tokens), 0)
    assert g.shape == beta.shape == v.shape[:3]
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16
    assert g.dtype == torch.float32
    assert output_final_state
    assert use_qk_l2norm_in_kernel
    for table in (cu_seqlens, chunk_indices):
        assert (table.dtype, table.device, table.is_contiguous()) == (torch.int64, q.device, True)
    bounds, chunks = list(pairwise(cu_seqlens.tolist())), chunk_indices.tolist()
    assert (bounds[0][0], bounds[-1][1]) == (0, tokens)
    assert chunks == [[n, i] for n, (start, stop) in enumerate(bounds) for i in range(len(range(start, stop, 64)))]
    shape = len(bounds), heads, key_dim, value_dim
    states = g.new_zeros(shape) if initial_state is None else initial_state
    assert (states.shape, states.dtype) == (shape, torch.float32)

    q, k = (x[0].float().repeat_interleave(heads // key_heads, 1)[:, :, None] for x in (q, k))
    q, k = (x / (x.square().sum(3, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    outputs, finals = [], []
    for state, (start, stop) in zip(states, bounds, strict=True):
        for t in range(start, stop):
            state = state * g[0, t, :, None, None].exp()
            state = state + k[t].mT * beta[0, t, :, None, None] * (v[0, t, :, None] - k[t] @ state)
            outputs.append(q[t] @ state * key_dim**-0.5)
        finals.append(state)
    return torch.stack(outputs).view(v.shape).to(v.dtype), torch.stack(finals)


@contextmanager
def installed(fla="0.6.2", triton="3.7.1", tilelang=None, capability=9, loads=True, nvcc=True):
    def package(name, version):
        return SimpleNamespace(__version__=version, __spec__=ModuleSpec(name, None)) if version else None

    modules = {
        name: package(name, version) for name, version in (("fla", fla), ("triton", triton), ("tilelang", tilelang))
    }
    modules["fla.utils"] = SimpleNamespace(has_usable_nvcc=lambda: nvcc)
    modules["fla.ops.gated_delta_rule"] = (
        SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule) if loads else None
    )
    with (
        mock.patch.dict(sys.modules, modules),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(capability, 0)),
    ):
        yield


def check_without_the_torch_scan():
    with mock.patch.object(rule, "scan", side_effect=AssertionError):
        assert_matches(TREES, torch.bfloat16)
        check_inference(torch.bfloat16, 4)


def test_the_call_keeps_the_contract():
    with mock.patch.multiple(rule_fla, supports=lambda tokens: True, _kernel=lambda device: chunk_gated_delta_rule):
        check_without_the_torch_scan()


@pytest.mark.skipif(DEVICE != "cuda" or not importlib.util.find_spec("fla"), reason="needs a GPU and fla-core")
def test_the_real_kernels():
    if rule_fla._kernel(torch.empty(0, device=DEVICE).device) is None:
        pytest.skip("fla-core does not work here; the log says why")
    check_without_the_torch_scan()


@pytest.mark.parametrize(
    ("packages", "advice"),
    [
        ({}, None),
        ({"triton": "3.6.0", "capability": 8}, None),
        ({"triton": "3.6.0", "tilelang": "0.1.9"}, None),
        ({"triton": "3.6.0+git1234"}, "or tilelang with nvcc"),
        ({"triton": "3.6.0", "tilelang": "0.1.9", "nvcc": False}, "or tilelang with nvcc"),
        ({"fla": "0.5.2"}, "pip install --upgrade fla-core"),
        ({"fla": None}, "is not installed"),
        ({"loads": False}, "does not load (ModuleNotFoundError"),
    ],
)
def test_an_installation_that_would_fail_is_passed_over(packages, advice, caplog):
    with installed(**packages):
        kernel = rule_fla._kernel.__wrapped__(CUDA)
    assert kernel is (None if advice else chunk_gated_delta_rule)
    assert advice is None or advice in caplog.text


NOT_FOR_TRANSFORMERS = """
import traceback
if any("/transformers/" in frame.filename for frame in traceback.extract_stack()):
    raise SystemExit("transformers has imported fla")
raise ImportError  # Megatron looks for it too
"""


@pytest.mark.skipif(DEVICE == "cuda", reason="there, test_training.py runs verify beside the real package")
def test_verifys_reference_takes_no_kernel_from_an_installed_fla(tiny_model, tmp_path):
    """transformers looks for one when it imports a family, and up to 5.17 sends it any tensor."""
    (tmp_path / "fla.py").write_text(NOT_FOR_TRANSFORMERS)
    config = write_config(replay_config(tiny_model("qwen3_5_text"), tmp_path, tmp_path / "run"))
    command = [sys.executable, "-m", "megatron_grpo", "verify", config]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
