import os

import pytest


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
    for module in ("norms", "heads", "delta"):  # so that small inputs make each program loop
        monkeypatch.setattr(f"megatron_grpo.kernels.triton_{module}._PROGRAMS", 2)
