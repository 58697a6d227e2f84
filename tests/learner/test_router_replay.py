"""With router replay, an update uses the recorded experts, through trees, recomputation and every layout."""

import base64
import io
import random

import numpy as np
import pytest
import torch

from megatron_grpo.config import parse_config
from megatron_grpo.errors import InputError
from megatron_grpo.models import open_model
from megatron_grpo.models.planning.memory import Models
from megatron_grpo.rollout.files import RolloutLine, to_groups
from megatron_grpo.rollout.replay import index_replay
from megatron_grpo.session.models import check_settings
from tests.support import oracle
from tests.support.layouts import BUCKET_BYTES, LIMIT, collect, credited, named, on_layout
from tests.support.recorded import cut, dialogues, forgetful, merged, read_jsonl, replay_config, write_jsonl
from tests.support.runs import train
from tests.support.sweep import swept_after
from tests.support.tiny import GEMMA4_EXPERTS

RECORDS = forgetful(cut(dialogues(groups=2)))
LR = 0.05
LAYOUTS = [
    ({}, {"recompute": "full"}),
    ({"tensor": 2, "sequence": True, "context": 2, "expert": 2}, {"recompute": "selective"}),
    ({"pipeline": 2, "expert": 2}, {"micro_batch_tokens": 30}),
]


def as_text(array):
    np.save(file := io.BytesIO(), np.asarray(array))
    return base64.b64encode(file.getvalue()).decode()


def randomly_routed(records, model):
    """A token's experts follow from its prefix, except that episode 1 strays in the middle of the system prompt."""
    count, (layers, per_token), routed = model.experts.count, model.routing_shape, []
    for record in records:
        ids = record["prompt_ids"] + record["completion_ids"]
        draws = (random.Random(str((ids[:end], record["episode"] == 1 and end == 4))) for end in range(1, len(ids)))
        experts = [[draw.sample(range(count), per_token) for _ in range(layers)] for draw in draws]
        routed.append(record | {"experts": experts, "routing": as_text(experts)})
    return routed


def routed_by(model, records):
    """As `model` routes them now."""

    def own_choice(record):
        whole = {"prompt_ids": record["prompt_ids"][:1], "reward": 0}
        whole["completion_ids"] = record["prompt_ids"][1:] + record["completion_ids"]
        return oracle.forward(model, whole)[3].tolist()

    return [record | {"experts": own_choice(record)} for record in records]


def overruled_share(model, records):
    differs = []
    for record in records:
        own = oracle.forward(model, record)[3]
        given = torch.tensor(record["experts"])[len(record["prompt_ids"]) - 1 :][oracle.mask_of(record)]
        differs.append((own[..., None] != given[..., None, :]).all(-1))
    return torch.cat(differs).double().mean().item()


def _learn(build, cases):
    results = []
    for config, records in cases:
        learner = build(config)
        routed = learner.policy.model if config["algorithm"]["router_replay"] == "sampler" else None
        groups = list(to_groups(map(RolloutLine.model_validate, records), routed).values())
        metrics = learner.learn(1, credited(learner, groups)).metrics
        results.append((metrics, collect(learner.policy.weights([0], BUCKET_BYTES))))
    return results


def update_error(weights, model, before):
    after = oracle.hub_tensors(model)
    moves = ({name: tensors[name] - before[name] for name in after} for tensors in (weights, after))
    actual, expected = (torch.cat([move.flatten() for move in each.values()]) for each in moves)
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("parallel", "settings"), swept_after(1, LAYOUTS), ids=named)
def test_updates_follow_the_recorded_experts(tiny_model, parallel, settings):
    optimizer = {"name": "sgd", "lr": LR, "max_grad_norm": None}
    cases = []
    for family in ("qwen3_moe", "deepseek_v3", "gpt_oss", "gemma4_text"):
        folder = tiny_model(family, **GEMMA4_EXPERTS if family == "gemma4_text" else {})
        config = replay_config(folder, parallel=parallel, train=settings, optimizer=optimizer)
        sampled = randomly_routed(RECORDS, open_model(folder).architecture)
        cases.append((merged(config, {"algorithm": {"router_replay": "sampler"}}), sampled))
        algorithm = {"router_replay": "trainer", "updates_per_step": 2, "epochs": 2}
        cases.append((merged(config, {"algorithm": algorithm}), routed_by(oracle.load(folder), RECORDS)))
    for (config, records), (metrics, weights) in zip(cases, on_layout(cases[0][0], _learn, cases)[0], strict=True):
        replayed, free = (oracle.load(config["model"]["path"]) for _ in range(2))
        before = oracle.hub_tensors(free)
        if config["algorithm"]["router_replay"] == "sampler":
            assert metrics["routing_mismatch"] == pytest.approx(overruled_share(free, records))
        else:
            assert 0 < metrics["routing_mismatch"] < 0.5
        oracle.train_step(replayed, None, records, config["algorithm"], LR)
        oracle.train_step(free, None, RECORDS, config["algorithm"], LR)
        assert update_error(weights, replayed, before) < 10 * LIMIT, config
        assert update_error(weights, free, before) > 0.01, config


def test_rows_merge_as_far_as_their_ids_and_routing_agree(tiny_model):
    folder = tiny_model("qwen3_moe")
    records = randomly_routed(RECORDS, open_model(folder).architecture)
    tokens = [
        [
            (token, str(np.sort(experts)))
            for token, experts in zip(r["prompt_ids"] + r["completion_ids"], r["experts"], strict=False)
        ]
        for r in records
    ]
    distinct = {tuple(row[:end]) for row in tokens for end in range(1, len(row) + 1)}
    by_id = {tuple(token for token, _ in prefix) for prefix in distinct}
    cases = [(replay_config(folder, algorithm={"router_replay": mode}), records) for mode in ("sampler", "trainer")]
    results = on_layout(cases[0][0], _learn, cases)[0]
    assert [metrics["computed_tokens"] for metrics, _ in results] == [len(distinct), len(by_id)]
    assert len(distinct) > len(by_id)


def test_a_live_run_records_its_routing_and_resumes_and_replays_with_it(tiny_model, tmp_path):
    (tmp_path / "noise.py").write_text("def noise(completion_ids): return [ids[0] / 100 for ids in completion_ids]")
    config = {
        "output_dir": str(tmp_path / "live"),
        "model": {"path": tiny_model("deepseek_v3")},
        "data": {"train": "generated:addition"},
        "rewards": [{"function": f"{tmp_path}/noise.py:noise"}],
        "rollout": {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 6, "lag": 1},
        "algorithm": {"router_replay": "sampler"},
        "optimizer": {"lr": 0.003},
        "train": {"steps": 3},
        "checkpoint": {"every": 1},
    }
    train(merged(config, {"train": {"steps": 2}}))
    live = train(config)
    # The first step's sampler had the trainer's weights, and later ones are a step behind.
    assert [record["routing_mismatch"] > 0 for record in live.metrics][:2] == [False, True]
    first = read_jsonl(live.folder / "rollouts/step-000001.jsonl")
    for record in routed_by(oracle.load(config["model"]["path"]), first):
        assert np.load(io.BytesIO(base64.b64decode(record["routing"]))).tolist() == np.sort(record["experts"]).tolist()
    replay = {"engine": "replay", "replay_path": str(live.folder)}
    again = train(merged(config, {"output_dir": str(tmp_path / "replay"), "rollout": replay}))
    assert oracle.worst_error(again.weights, live.weights)[0] == 0


GOOD = np.tile([0, 1], (4, 4, 1))


@pytest.mark.parametrize(
    ("routing", "message"),
    [
        (None, "routing is missing"),
        ([[0, 1]], "routing is not a string"),
        ("figs", "not base64 of a .npy array"),
        (as_text(GOOD)[:-8], "not base64 of a .npy array"),
        (as_text(GOOD[1:]), r"shape \(3, 4, 2\), where integers of shape \(4, 4, 2\)"),
        (as_text(GOOD / 1), "holds float64"),
        (as_text(GOOD * 4), "not among the model's 4"),
        (as_text(GOOD * 0), "one expert twice"),
    ],
    ids=range(8),
)
def test_unusable_routing_is_refused_only_where_it_would_be_replayed(tiny_model, tmp_path, routing, message):
    line = {"step": 1, "group": 0, "prompt_ids": [3, 4], "completion_ids": [5, 6, 7], "reward": 1, "routing": routing}
    config = replay_config(tiny_model("qwen3_moe"), write_jsonl(tmp_path / "rollouts.jsonl", [line]))
    model = open_model(tiny_model("qwen3_moe")).architecture
    assert len(index_replay(parse_config(config), Models(model))) == 1
    with pytest.raises(InputError, match=f"rollouts.jsonl:1: .*{message}"):
        index_replay(parse_config(merged(config, {"algorithm": {"router_replay": "sampler"}})), Models(model))


def test_a_model_without_experts_has_nothing_to_replay(tiny_model):
    config = parse_config(replay_config(tiny_model(), algorithm={"router_replay": "trainer"}))
    with pytest.raises(InputError, match="router_replay is set, but the model has no experts"):
        check_settings(config, open_model(tiny_model()), {})
