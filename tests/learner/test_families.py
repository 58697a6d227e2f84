"""Each family's logits and gradients against float64 transformers, on forked episodes, at each kind of parallelism."""

import functools

import pytest
import torch
import torch.distributed as dist

from megatron_grpo.backend.groups import parallel_state
from tests.support import oracle
from tests.support.head import capped
from tests.support.layouts import BUCKET_BYTES, LIMIT, OVERLAPPED, collect, credited_records, named, on_layout
from tests.support.recorded import cut, dialogues, forgetful, replay_config, skewed_records
from tests.support.sweep import swept_after
from tests.support.tiny import GEMMA4_EXPERTS, GEMMA4_SMALL

# Forks at several depths, one-token rows, and a row that is longer than a chunk of the delta rule.
RECORDS = [
    *forgetful(cut(dialogues(groups=2))),
    *(record | {"group": 2} for record in skewed_records(groups=1)),
    {"step": 1, "group": 2, "prompt_ids": list(range(100, 170)), "completion_ids": [4, 5, 6], "reward": 0.3},
]
DENSE = [
    ("gemma3_text", {}),
    ("gemma4_text", {}),
    ("mistral", {}),
    ("phi3", {}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
    ("qwen3_5_text", {}),
    ("smollm3", {}),
]
SPARSE = [("deepseek_v3", {}), ("glm4_moe", {}), ("gpt_oss", {}), ("qwen3_5_moe_text", {})]
SPARSE += [("gemma4_text", GEMMA4_EXPERTS)]
ON_ONE_STAGE = [("gemma4_text", GEMMA4_SMALL)]


@functools.cache
def expected(folder):
    """The logits that predict each loss token, and the gradients."""
    model = oracle.load(folder)
    with torch.no_grad():
        logits = {
            (episode, number): model(torch.tensor([row["prompt_ids"] + row["completion_ids"]])).logits[
                0, len(row["prompt_ids"]) - 1 : -1
            ][oracle.mask_of(row)]
            for episode, record in enumerate(oracle.episodes_of(RECORDS))
            for number, row in enumerate(record["rows"])
        }
    return logits, oracle.train_step(model, None, RECORDS, algorithm_for(model))[0][1]


def algorithm_for(model):
    return {"entropy_coef": 0.01, "router_aux_coef": 0.1 * bool(oracle.expert_blocks(model))}


def _compute(build, configs):
    return [_logits_and_gradients(build(config)) for config in configs]


def _logits_and_gradients(learner):
    (part,) = learner.prepare(credited_records(learner, RECORDS))
    logits, group = [], parallel_state.get_tensor_model_parallel_group()

    def keep(index, head):
        shares = [torch.empty(len(head.hidden), len(head.weight)) for _ in range(group.size())]
        dist.all_gather(shares, capped(head.hidden @ head.weight.T, head.softmax.logit_cap), group=group)
        logits.append((list(part.batches[index].paths), head.local_indices, torch.cat(shares, 1)))
        return head.hidden.new_zeros(())

    with torch.no_grad():
        learner.policy.run(part.batches, keep)
    learner.backward(part)
    return logits, collect(learner.policy.gradients([0], BUCKET_BYTES))


def assert_families_match(folders, parallel, train):
    configs = [
        replay_config(folder, parallel=parallel, train=train, algorithm=algorithm_for(oracle.load(folder)))
        for folder in folders
    ]
    results = on_layout(configs[0], _compute, configs)
    for folder, by_rank in zip(folders, zip(*results, strict=True), strict=True):
        logits, gradients = expected(folder)
        seen = [batch for batches, _ in by_rank for batch in batches if batch[0]]
        assert sum(len(own) for _, own, _ in seen) == parallel.get("tensor", 1) * sum(map(len, logits.values()))
        for rows, own, actual in seen:
            wanted = torch.cat([logits[row] for row in rows])[own]
            assert (actual[:, : wanted.shape[1]] - wanted).abs().le(10 * LIMIT).all(), folder
        error, name = oracle.worst_error(by_rank[0][1], gradients)
        # transformers runs the delta rule in float32 whatever the dtype, which alone costs it 1e-5.
        assert error < (3 * LIMIT if "qwen3_5" in folder else LIMIT), (folder, name)


@pytest.mark.parametrize(
    ("parallel", "train"),
    swept_after(
        2,
        [
            ({}, {}),
            ({"tensor": 2, "sequence": True}, {"recompute": "selective"}),
            ({}, {"share_prompts": False, "recompute": "full"}),
            ({"tensor": 2}, {}),
            ({"tensor": 4, "sequence": True, "expert_tensor": 2, "expert": 2}, {}),  # above the KV heads
            ({"pipeline": 2, "virtual_pipeline": 2}, {"micro_batch_tokens": 40}),
            ({"context": 2}, {"recompute": "selective"}),
            ({"expert": 2, **OVERLAPPED}, {"micro_batch_tokens": 40}),
            (
                {"tensor": 2, "sequence": True, "context": 2, "expert": 2},
                {"recompute": "full", "micro_batch_tokens": 60},
            ),
        ],
    ),
    ids=named,
)
def test_logits_and_gradients(tiny_model, parallel, train):
    dense = {key: value for key, value in parallel.items() if "expert" not in key}
    dense |= {"data": 2} if "overlap_grad_reduce" in parallel else {}
    families = DENSE if "pipeline" in parallel else DENSE + ON_ONE_STAGE
    assert_families_match([tiny_model(family, **changes) for family, changes in families], dense, train)
    if parallel != {"tensor": 2}:  # experts need SP
        assert_families_match([tiny_model(family, **changes) for family, changes in SPARSE], parallel, train)


@pytest.mark.sweep
def test_variants(tiny_model):
    variants = [
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1}),
        ("deepseek_v3", {"attention_bias": True, "norm_topk_prob": False}),
        ("glm4_moe", {"use_qk_norm": False, "attention_bias": False}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 3}),
        ("gemma4_text", GEMMA4_SMALL | GEMMA4_EXPERTS | {"attention_k_eq_v": True, "attention_bias": True}),
        ("gemma4_text", {"num_global_key_value_heads": 2, "final_logit_softcapping": None, "num_kv_shared_layers": 1}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 3}),
        ("mistral", {"sliding_window": 2}),
    ]
    folders = [tiny_model(family, **changes) for family, changes in variants]
    assert_families_match(folders, {"tensor": 2, "sequence": True}, {})


def test_latent_attention_without_sequence_parallelism(tiny_model):
    assert_families_match([tiny_model("deepseek_v3", first_k_dense_replace=4)], {"tensor": 2}, {})
