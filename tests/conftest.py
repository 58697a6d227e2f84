import functools
import gc
import importlib.util
import os

import pytest
from hypothesis import settings

# The suite compares with float64 on CPU, and its ranks outnumber any machine's GPUs.
if os.environ.get("TEST_DEVICE") != "cuda":  # set by `make gpu-check`, for tests/gpu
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
        from megatron_grpo.verify.plain_torch import import_without_kernels

        for family in ("qwen3_5", "qwen3_5_moe"):
            import_without_kernels(family)


def pytest_collection_finish():
    gc.freeze()  # each later collection would walk all of torch, transformers and the tests


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny model of a family, with changes to its config."""
    from tests.tiny import save_tiny_model

    @functools.cache
    def folder(family="llama", **overrides):
        return str(save_tiny_model(tmp_path_factory.mktemp(family), family, **overrides))

    return folder
