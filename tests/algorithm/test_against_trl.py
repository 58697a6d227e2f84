"""Where TRL has the same loss, its own code gives the same gradient, off-policy."""

import datasets
import pytest
import torch
import trl
from torch.nn.utils.rnn import pad_sequence

from megatron_grpo.kernels.bitsandbytes import import_bitsandbytes
from tests.support import oracle
from tests.support.layouts import collect, credited_records, on_layout
from tests.support.recorded import MAX_NEW_TOKENS, replay_config, skewed_records

RECORDS = [record | {"loss_mask": None, "reward": record["reward"] or 0.0} for record in skewed_records()]
PAIRS = [
    ({"reduction": "token_mean", "clip_high": 0.28}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    ({"reduction": "sequence_mean", "kl_coef": 0.3}, {"loss_type": "grpo", "beta": 0.3}),
    ({"reduction": "constant", "dual_clip": 1.3}, {"loss_type": "dr_grpo", "delta": 1.3}),
    (
        {"objective": "gspo", "reduction": "sequence_mean", "clip_low": 0.05, "clip_high": 0.05},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05},
    ),
    ({"objective": "cispo", "clip_high": 0.2}, {"loss_type": "cispo", "epsilon_high": 1.2}),
]


def _gradients(build, configs, olds, refs):
    results = []
    for config in configs:
        learner = build(config)
        (part,) = learner.prepare(credited_records(learner, RECORDS))
        for batch, tokens in zip(part.batches, part.tokens, strict=True):
            if batch.episodes:
                tokens.old, tokens.ref = (torch.cat([values[i] for i in batch.episodes]) for values in (olds, refs))
        learner.backward(part)
        results.append(collect(learner.policy.gradients([0], 1 << 20)))
    return results


def trl_gradients(folder, output_dir, settings, olds, refs):
    defaults = {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "use_bias_correction_kl": False}
    import_bitsandbytes()  # before TRL does, so that nothing asks the hub
    arguments = trl.GRPOConfig(
        str(output_dir), max_completion_length=MAX_NEW_TOKENS, report_to=[], **defaults | settings
    )
    data = datasets.Dataset.from_dict({"prompt": ["unused"] * 8})
    trainer = trl.GRPOTrainer(folder, lambda completions, **_: [0.0] * len(completions), arguments, data)
    trainer.current_gradient_accumulation_steps = 1
    inputs = {
        "advantages": torch.tensor(oracle.advantages_of(RECORDS, oracle.DEFAULTS)),
        "old_per_token_logps": pad_sequence(olds, batch_first=True),
        "ref_per_token_logps": pad_sequence(refs, batch_first=True),
        "num_items_in_batch": torch.tensor(float(sum(map(len, olds)))),
    }
    for part, side in (("prompt", "left"), ("completion", "right")):
        rows = [torch.tensor(record[f"{part}_ids"]) for record in RECORDS]
        inputs[f"{part}_ids"] = pad_sequence(rows, batch_first=True, padding_side=side)
        inputs[f"{part}_mask"] = pad_sequence(
            [torch.ones_like(row) for row in rows], batch_first=True, padding_side=side
        )
    trainer.model.train()
    trainer._compute_loss(trainer.model, inputs).backward()
    return oracle.hub_tensors(trainer.model, gradients=True)


@pytest.mark.filterwarnings("ignore")
def test_gradients_match_trl(tiny_model, tmp_path):
    folder, generator = tiny_model("qwen2"), torch.Generator().manual_seed(0)
    model = oracle.load(folder)
    exact = [oracle.forward(model, record)[0].detach().float() for record in RECORDS]
    olds, refs = ([row + 0.3 * torch.randn(len(row), generator=generator) for row in exact] for _ in range(2))
    sections = {"parallel": {"tensor": 2}, "train": {"micro_batch_tokens": 40}}
    configs = [replay_config(folder, algorithm=ours, **sections) for ours, _ in PAIRS]
    for actual, (_, theirs) in zip(on_layout(configs[0], _gradients, configs, olds, refs)[0], PAIRS, strict=True):
        assert oracle.worst_error(actual, trl_gradients(folder, tmp_path, theirs, olds, refs))[0] < 1e-5, theirs
