"""The code that a GPU runs. These tests run on CPU in CI, and unchanged on CUDA in `make gpu-check`."""

import os

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
