"""An array that the package has never heard of reaches the micro-batch, and the loss, at any layout."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_grpo.batching.packing import TokenSplit, pack
from megatron_grpo.batching.tree import RowId
from megatron_grpo.records import Row
from tests.support.layouts import RECORDS, as_groups, credited, named, on_layout
from tests.support.recorded import replay_config


def with_arrays(row):
    """Both can be told from the ids."""
    ids = np.concatenate([row.prompt_ids, row.completion_ids])
    return replace(row, values={"half": row.completion_ids / 2}, inputs={"pair": np.stack([ids, 2 * ids], 1)})


class Halves:
    metrics, changes_advantages = ("half",), True

    def prepare(self, update_batch):
        for batch in update_batch.batches:
            if batch.paths:
                assert torch.equal(batch.inputs["pair"], torch.stack([batch.tokens, 2 * batch.tokens], 1).int())

    def assign(self, head, tokens):
        assert torch.equal(tokens.value("half")[head.local_indices], head.targets / 2)
        tokens.advantages = tokens.value("half")


def _learn(build, config, groups):
    learner = build(config)
    return learner.learn(1, credited(learner, groups)._replace(token_credits=[Halves()])).metrics


@pytest.mark.parametrize("parallel", [{}, {"data": 2, "context": 2}], ids=named)
def test_new_arrays_need_no_change_to_exchange_or_packing(tiny_model, parallel):
    groups = [
        tuple(replace(episode, rows=tuple(map(with_arrays, episode.rows))) for episode in group)
        for group in as_groups(RECORDS)
    ]
    config = replay_config(tiny_model(), parallel=parallel, algorithm={"reduction": "token_mean"})
    metrics = on_layout(config, _learn, config, groups)[0]
    rows = [row for group in groups for episode in group for row in episode.rows]
    mean = np.concatenate([row.completion_ids[row.loss_mask] for row in rows]).mean() / 2
    assert metrics["half"] == pytest.approx(mean)
    assert metrics["loss"] == pytest.approx(-mean)  # the ratio is 1, so a token's loss is minus its advantage


def test_rows_merge_only_while_their_inputs_agree():
    row = with_arrays(Row.from_ids([1, 2, 3, 4], [5]))
    other = replace(row, inputs={"pair": row.inputs["pair"] + (np.arange(5) >= 3)[:, None].astype(np.int32)})
    assert pack({RowId(0, 0): row, RowId(1, 0): row}, True, TokenSplit()).computed == 4
    assert pack({RowId(0, 0): row, RowId(1, 0): other}, True, TokenSplit()).computed == 5
