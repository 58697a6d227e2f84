"""Which world sizes a layout fits."""

import pytest

from megatron_grpo.config.sections.training import ParallelConfig
from megatron_grpo.errors import InputError
from megatron_grpo.parallel.layout import Layout


def test_world_sizes():
    assert Layout.resolve(ParallelConfig(tensor=2, pipeline=3), 12).data == 2
    assert Layout.resolve(ParallelConfig(context=2, expert=8)).world_size == 8
    with pytest.raises(InputError, match="world size of 5; sizes that work: 2, 4, 6"):
        Layout.resolve(ParallelConfig(tensor=2), 5)
    with pytest.raises(InputError, match="needs 4 ranks, but the world size is 8"):
        Layout.resolve(ParallelConfig(tensor=2, data=2), 8)
    with pytest.raises(InputError, match="must divide DP × CP"):
        Layout.resolve(ParallelConfig(expert=2, data=3))
