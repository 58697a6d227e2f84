"""`verify` runs offloading and several tiles, though its rows are short."""

import re
from unittest import mock

from megatron_grpo.backend import tiles
from megatron_grpo.kernels.host_copies import HostCopy
from tests.support.ranks import run_ranks
from tests.support.verifying import GRADIENTS, case, verify_each


def _verify_with_faults(cases):
    def stale(copy, fetch=HostCopy.fetch):
        return fetch(copy).roll(1, 0)

    def only_the_inputs(output, grad, inputs, parameters, run=tiles._backward_quietly):
        run(output, grad, inputs, [])

    results = verify_each(cases)
    for fault in ((HostCopy, "fetch", stale), (tiles, "_backward_quietly", only_the_inputs)):
        with mock.patch.object(*fault):
            results += verify_each(cases)
    return results


def test_it_passes_and_finds_a_fault_in_either(tiny_model, tmp_path):
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4}}
    cases = [case(tmp_path, tiny_model("qwen3"), {"model": yarn, "train": {"recompute": "offload"}})]
    ((sound, *faulty),) = run_ranks(1, _verify_with_faults, cases)
    assert sound[0] == 0, sound[1]
    assert [(status, bool(re.search(GRADIENTS, table))) for status, table in faulty] == [(1, True)] * 2
