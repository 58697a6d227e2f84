"""The promise: gradients before clipping equal a float64 reference at every layout."""

import itertools
import random

import pytest
import torch

from megatron_grpo.learner.scoring import score_tokens
from tests.support import oracle
from tests.support.layouts import (
    LIMIT,
    OVERLAPPED,
    RECORDS,
    REDUCTIONS,
    as_groups,
    assert_matches,
    expected,
    named,
    on_layout,
    train_steps,
)
from tests.support.recorded import merged, replay_config
from tests.support.sweep import swept_after

TINY, SMALL, HUGE = 1, 30, 100_000


@pytest.mark.parametrize("family", swept_after(1, ["qwen3", "llama", "qwen2"]))
@pytest.mark.parametrize(
    "parallel",
    swept_after(2, [{}, {"data": 2}, {"tensor": 2}, {"pipeline": 2}, {"data": 3}, {"tensor": 2, "pipeline": 2}]),
    ids=named,
)
def test_every_reduction_packing_and_budget(tiny_model, family, parallel):
    assert_matches(
        [
            replay_config(
                tiny_model(family),
                parallel=parallel,
                algorithm={"reduction": reduction},
                train={"share_prompts": share, "micro_batch_tokens": budget},
            )
            for reduction, share, budget in itertools.product(REDUCTIONS, (True, False), (TINY, HUGE))
        ]
    )


def test_the_rollouts_tell_the_reductions_apart(tiny_model):
    """Otherwise a mean of micro-batch means would pass the test above."""
    gradients = [expected(tiny_model("llama"), reduction=reduction)[1] for reduction in REDUCTIONS]
    for one, other in itertools.combinations(gradients, 2):
        assert oracle.worst_error(one, other)[0] > 0.1


FEATURES = [
    ("qwen3", {"parallel": {"tensor": 2, "sequence": True}}),
    ("qwen3", {"parallel": {"context": 2}}),
    ("qwen3", {"parallel": {"pipeline": 2, "virtual_pipeline": 2}}),
    ("llama", {"parallel": {"pipeline": 3}}),  # 4 layers
    ("qwen2", {"parallel": {"tensor": 4}}),  # 2 KV heads
    ("qwen3", {"train": {"recompute": "selective"}}),
    ("qwen3", {"train": {"recompute": "full"}}),
    ("qwen2", {"parallel": {"data": 2, **OVERLAPPED}}),
    ("qwen3_moe", {"parallel": {"expert": 2}}),
    ("qwen2", {"parallel": {"context": 3}}),
    ("qwen2", {"parallel": {"pipeline": 2, "virtual_pipeline": 2}}),
    ("qwen3", {"parallel": {"tensor": 4, "sequence": True}}),
    ("llama", {"parallel": {"data": 2, "overlap_grad_reduce": True}}),
    ("llama", {"parallel": {"data": 2, "tensor": 2}, "optimizer": {"name": "sgd"}}),
    ("mistral", {"parallel": {"tensor": 2}}),
    ("granite", {"parallel": {"tensor": 2, "sequence": True}, "train": {"recompute": "selective"}}),
    ("granitemoehybrid", {"parallel": {"tensor": 2, "pipeline": 2}, "train": {"recompute": "full"}}),
    ("qwen3_moe", {}),
    ("qwen3_moe", {"parallel": {"expert": 2, "data": 4}}),
    ("qwen3_moe", {"parallel": {"tensor": 2, "sequence": True}}),
    ("qwen3_moe", {"parallel": {"tensor": 2, "sequence": True, "expert_tensor": 1}, "optimizer": {"name": "sgd"}}),
    ("qwen3_moe", {"parallel": {"tensor": 2, "sequence": True, "expert_tensor": 1, "expert": 4, **OVERLAPPED}}),
    ("qwen3_moe", {"parallel": {"tensor": 4, "sequence": True, "expert_tensor": 2, "expert": 2}}),
    ("qwen3", {"parallel": {"tensor": 2, "pipeline": 2, "context": 2}}),
]


@pytest.mark.parametrize(("family", "sections"), swept_after(9, FEATURES), ids=named)
def test_each_feature(tiny_model, family, sections):
    config = replay_config(tiny_model(family), algorithm={"entropy_coef": 0.01}, **sections)
    variants = [(SMALL, True), (HUGE, True), (SMALL, False)]
    assert_matches([merged(config, {"train": {"micro_batch_tokens": n, "share_prompts": s}}) for n, s in variants])


def test_a_recomputed_mlp_with_a_bias(tiny_model):
    train = {"recompute": "selective", "micro_batch_tokens": SMALL}
    assert_matches([replay_config(tiny_model("llama", mlp_bias=True), train=train)])


def _score_first_row(build, config):
    learner = build(config)
    return score_tokens(learner.policy, learner.config, as_groups(RECORDS)[1][0].rows)[0]


def test_scoring_at_temperature_1_keeps_the_models_logit_scaling(tiny_model):
    config = replay_config(tiny_model("granitemoehybrid"), rollout={"temperature": 0.7})
    (actual,) = on_layout(config, _score_first_row, config)
    expected = oracle.forward(oracle.load(tiny_model("granitemoehybrid")), RECORDS[3])[0]
    torch.testing.assert_close(actual, expected.float())


def random_combination(seed):
    draw = random.Random(seed)
    family = ("qwen3_moe", "llama", "qwen3_moe", "qwen2", "qwen3")[seed % 5]
    sizes = [s for s in itertools.product((1, 2, 4), (1, 2, 3), (1, 2), (1, 2)) if 4 <= s[0] * s[1] * s[2] * s[3] <= 8]
    tensor, pipeline, context, data = draw.choice(sizes)
    experts = family == "qwen3_moe"
    parallel = {
        "tensor": tensor,
        "pipeline": pipeline,
        "context": context,
        "data": data,
        "virtual_pipeline": draw.choice((1, 2)) if pipeline > 1 else 1,
        "expert": context * data if experts else 1,
        "sequence": experts or draw.random() < 0.5,
        **(OVERLAPPED if draw.random() < 0.5 else {}),
    }
    train = {"recompute": draw.choice(("none", "selective", "full")), "micro_batch_tokens": draw.choice((25, 60))}
    algorithm = {"reduction": draw.choice(REDUCTIONS), "objective": draw.choice(("clip", "gspo", "cispo"))}
    return family, {"parallel": parallel, "train": train, "algorithm": algorithm | {"router_aux_coef": 0.1 * experts}}


@pytest.mark.parametrize("seed", swept_after(1, range(10)))
def test_random_combinations(tiny_model, seed):
    family, sections = random_combination(seed)
    assert_matches([replay_config(tiny_model(family, num_hidden_layers=7), **sections)])


@pytest.mark.parametrize(
    ("family", "overrides"),
    swept_after(
        1,
        [
            ("llama", {"tie_word_embeddings": False, "attention_bias": True}),
            ("llama", {"mlp_bias": True}),
            ("qwen2", {"tie_word_embeddings": True}),
            ("qwen3", {"tie_word_embeddings": False, "attention_bias": True, "num_key_value_heads": 4}),
            ("qwen3_moe", {"norm_topk_prob": False}),
        ],
    ),
    ids=named,
)
def test_model_variants(tiny_model, family, overrides):
    parallel = {"tensor": 2, "pipeline": 2, "sequence": family == "qwen3_moe" or "mlp_bias" in overrides}
    assert_matches([replay_config(tiny_model(family, **overrides), parallel=parallel)])


def test_a_context_shard_with_only_prompt_tokens(tiny_model):
    """The only loss tokens are predicted by the prompt's last row."""
    records = [record | {"completion_ids": record["completion_ids"][:1], "loss_mask": None} for record in RECORDS[3:7]]
    config = replay_config(tiny_model("qwen3"), parallel={"context": 2})
    assert_matches([merged(config, {"algorithm": {"objective": name}}) for name in ("clip", "gspo")], records)


@pytest.mark.parametrize(
    ("family", "parallel"),
    swept_after(1, [("llama", {}), ("llama", {"pipeline": 2}), ("qwen3_moe", {"expert": 2})]),
    ids=named,
)
@pytest.mark.parametrize("kept", [(0, 1, 1, 1), (1, 0, 0, 0)], ids=["3-and-1", "1-and-0"])
def test_ranks_with_unequal_work(tiny_model, family, parallel, kept):
    """One replica gets the long sequence and fillers, or nothing but fillers."""
    long = {"step": 1, "group": 0, "prompt_ids": [5, 6, 7], "completion_ids": list(range(60, 120)), "reward": 1.0}
    short = [
        long | {"completion_ids": [9 + i, 8, 7, 30], "reward": i / 8, "loss_mask": [kept[i]] * 4} for i in (1, 2, 3)
    ]
    config = replay_config(tiny_model(family), parallel=parallel | {"data": 2}, train={"micro_batch_tokens": TINY})
    assert_matches([config, merged(config, {"algorithm": {"objective": "gspo"}})], [long, *short])


def test_a_fully_masked_sequence_changes_nothing(tiny_model):
    """Without a reward it also leaves the advantages as they are."""
    extra = RECORDS[0] | {"completion_ids": list(range(100)), "reward": None}
    configs = [replay_config(tiny_model("llama"), algorithm={"reduction": name}) for name in REDUCTIONS[:4]]
    plain, padded = train_steps(configs, [RECORDS]), train_steps(configs, [[*RECORDS, extra]])
    for before, after in zip(plain, padded, strict=True):
        assert after["metrics"] == before["metrics"]
        assert oracle.worst_error(after["gradients"][0], before["gradients"][0])[0] == 0


@pytest.mark.parametrize("parallel", swept_after(1, [{}, {"tensor": 2, "sequence": True}]), ids=named)
def test_the_balancing_loss_does_not_scale_with_tokens_or_layout(tiny_model, parallel):
    """With equal rewards it is the whole gradient, and twice the rollouts give the same one."""
    records = [record | {"reward": 1.0} for record in RECORDS]
    doubled = records + [record | {"group": record["group"] + 4} for record in records]
    folder, algorithm = tiny_model("qwen3_moe"), {"router_aux_coef": 0.5}
    config = replay_config(folder, parallel=parallel, algorithm=algorithm, train={"micro_batch_tokens": SMALL})
    loss, gradients = oracle.train_step(oracle.load(folder), None, records, algorithm)[0]
    routers = {name: gradient for name, gradient in gradients.items() if name.endswith("mlp.gate.weight")}
    for rollouts in (records, doubled):
        (result,) = train_steps([config], [rollouts])
        assert oracle.worst_error({name: result["gradients"][0][name] for name in routers}, routers)[0] < LIMIT
        assert result["metrics"][0]["loss"] == pytest.approx(loss, rel=LIMIT)
