import functools
import gc
import importlib.util
import json
import os
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hypothesis import settings

# The suite compares with float64 on CPU, and its ranks outnumber any machine's GPUs.
if os.environ.get("TEST_DEVICE") != "cuda":  # set by `make gpu-check`
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Tiny models gain nothing from threads, and spinning ones starve the other ranks.
os.environ["OMP_NUM_THREADS"] = "1"
# Where ranks outnumber cores, gloo's woken thread preempts the sender and spins on its lock. Batch threads do not
# preempt, which halves the cost of a collective. Every process that a test starts inherits this.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure():
    if any(map(importlib.util.find_spec, ("fla", "causal_conv1d"))):  # the oracle would run their kernels
        from megatron_grpo.verify.plain.imports import import_without_kernels

        for family in ("qwen3_5", "qwen3_5_moe"):
            import_without_kernels(family)


def pytest_collection_finish():
    gc.freeze()  # each later collection would walk all of torch, transformers and the tests


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny model of a family, with changes to its config."""
    from tests.support.tiny import save_tiny_model

    @functools.cache
    def folder(family="llama", **overrides):
        return str(save_tiny_model(tmp_path_factory.mktemp(family), family, **overrides))

    return folder


@pytest.fixture(scope="session")
def tiny_vision_model(tmp_path_factory):
    """The folder of a tiny model that sees images, with changes to its text config."""
    from tests.support.tiny_vision import save_tiny_vision_model

    @functools.cache
    def folder(family="qwen3_vl", **overrides):
        return str(save_tiny_vision_model(tmp_path_factory.mktemp(family), family, **overrides))

    return folder


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    """Ten rows, whose text ends in their number."""
    from tests.support.recorded import write_jsonl

    rows = [{"prompt": f"{'so ' * (row % 4)}row {row}", "flat": row % 3 == 0} for row in range(10)]
    return write_jsonl(tmp_path_factory.mktemp("data") / "prompts.jsonl", rows)


@pytest.fixture
def live(tiny_model, prompts, tmp_path):
    """A config that generates with the embedded engine, into the folder `name`."""
    from tests.support.recorded import merged

    def config(name="run", family="qwen3", **sections):
        base = {
            "output_dir": str(tmp_path / name),
            "model": {"path": tiny_model(family)},
            "data": {"train": prompts},
            "rewards": [{"function": "tests.support.custom:high_tokens"}],
            "rollout": {"prompts_per_step": 4, "group_size": 3, "max_new_tokens": 8},
            "train": {"steps": 3, "micro_batch_tokens": 48},
            "optimizer": {"lr": 3e-3, "eps": 1e-4},  # an eps that keeps rounding from flipping a step's sign
        }
        return merged(base, sections)

    return config


@pytest.fixture
def teacher(tiny_model):
    """It lacks the last two ids of `live`'s student."""
    return tiny_model("mistral", vocab_size=259, num_hidden_layers=2)


@pytest.fixture
def serve_teacher():
    from tests.support.vllm.teacher import TeacherServer

    with ExitStack() as stack:
        yield lambda folder: stack.enter_context(closing(TeacherServer(folder)))


@pytest.fixture(autouse=True)
def interpreter_like_a_gpu(monkeypatch):
    """Tensor cores give a product the same bits in tiles of any height, and numpy's float32 does not."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    import numpy as np
    from triton.runtime import interpreter

    def dot(builder, left, right, total, *options):
        exact = left.data.astype(np.float64) @ right.data.astype(np.float64) + total.data
        return interpreter.TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    for module in (
        "layers.triton_norms",
        "layers.triton_heads",
        "delta.triton_delta",
    ):  # so that small inputs make each program loop
        monkeypatch.setattr(f"megatron_grpo.kernels.{module}._PROGRAMS", 2)


@pytest.fixture(scope="session")
def one_layer_model(tiny_model):
    return Path(tiny_model(num_hidden_layers=1))


@pytest.fixture
def questions(tmp_path):
    """In GSM8K's layout."""
    rows = (
        {"question": f"Ann has {n} figs and buys 2. How many now?", "answer": f"Add.\n#### {n + 2}"} for n in range(12)
    )
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "questions.jsonl"
