"""What optimizer steps do, and leave undone, across ranks."""

from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_grpo.backend.network import Network
from megatron_grpo.errors import RunError
from megatron_grpo.models import ModelSource
from tests.support import oracle
from tests.support.layouts import ADAM, OVERLAPPED, STEPS, credited_records, named, on_layout, train_steps
from tests.support.recorded import merged, replay_config, skewed_records
from tests.support.sweep import swept_after
from tests.support.tiny import save_tiny_model


@pytest.mark.parametrize(
    ("family", "parallel"),
    swept_after(
        3,
        [
            ("qwen2", {}),
            ("qwen3", {"tensor": 2, "pipeline": 2}),
            ("qwen2", {"data": 3}),
            ("qwen2", {"data": 2, **OVERLAPPED}),  # the export must wait for the overlapped gather
            ("qwen3", {"data": 2, "pipeline": 2, "virtual_pipeline": 2, **OVERLAPPED}),
            ("qwen3_moe", {"expert": 2, **OVERLAPPED}),
            ("qwen3_moe", {"tensor": 2, "sequence": True, "expert_tensor": 1}),
        ],
    ),
    ids=named,
)
def test_adamw_with_clipping_and_decay_tracks_torch(tiny_model, family, parallel):
    folder, algorithm = tiny_model(family), {"updates_per_step": 2}
    model = oracle.load(folder)
    start = oracle.hub_tensors(model)
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": ADAM["weight_decay"]}, {"params": vectors, "weight_decay": 0}]
    adam = torch.optim.AdamW(groups, lr=ADAM["lr"], eps=ADAM["eps"])

    sizes = []

    def clip_and_step():
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), ADAM["max_grad_norm"]) > ADAM["max_grad_norm"]
        before = {name: tensor.clone() for name, tensor in oracle.hub_tensors(model).items()}
        adam.step()
        sizes.append(_sampled_size(before, oracle.hub_tensors(model)))

    for records in STEPS[:2]:
        oracle.train_step(model, None, records, algorithm, optimizer=clip_and_step)
    (result,) = train_steps([replay_config(folder, parallel=parallel, algorithm=algorithm, optimizer=ADAM)], STEPS[:2])
    moved, expected = (
        {name: w[name] - start[name] for name in start} for w in (result["weights"], oracle.hub_tensors(model))
    )
    assert oracle.worst_error(moved, expected)[0] < 2e-4
    assert [step["update_size"] for step in result["metrics"]] == pytest.approx(
        [fmean(sizes[:2]), fmean(sizes[2:])], rel=1e-4
    )


def _sampled_size(before, after):
    """The root mean square of the change, from every 61st row of each tensor."""
    changes = [(after[name] - before[name]).movedim(max(after[name].ndim - 2, 0), 0) for name in after]
    return (sum(each[::61].square().mean() * each.numel() for each in changes) / sum(map(torch.numel, changes))) ** 0.5


@pytest.mark.parametrize(
    ("parallel", "sections"),
    swept_after(
        1,
        [
            ({"data": 2}, [{"optimizer": {"name": "sgd"}}, {"optimizer": {"offload": True}}, {"lora": {"rank": 4}}]),
            ({"tensor": 2, "pipeline": 2}, [{"optimizer": {"name": "sgd"}}, {"lora": {"rank": 4}}]),
        ],
    ),
    ids=named,
)
def test_the_size_of_an_update_is_the_same_at_any_layout_with_any_optimizer(tiny_model, parallel, sections):
    def sizes(layout):
        configs = [
            merged(replay_config(tiny_model("qwen3"), parallel=layout, optimizer=ADAM), each) for each in sections
        ]
        return [result["metrics"][0]["update_size"] for result in train_steps(configs, STEPS[:1])]

    assert min(alone := sizes({})) > 0
    assert sizes(parallel) == pytest.approx(alone, rel=1e-4)


def _parameters_after_training(build, config):
    learner = build(config)
    before = {name: parameter.detach().clone() for name, parameter in learner.policy.parameters.items()}
    for step, records in enumerate(STEPS, 1):
        learner.learn(step, credited_records(learner, records))
    return before, {name: parameter.detach().clone() for name, parameter in learner.policy.parameters.items()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "parallel", [{"tensor": 2}, {"tensor": 2, "sequence": True}, {"pipeline": 2, "data": 2}, {"pipeline": 3}], ids=named
)
def test_copies_stay_bit_equal(tiny_model, parallel, dtype):
    """The copies are norms on TP ranks, and tied embeddings on the first and last stage."""
    config = replay_config(tiny_model("qwen3"), parallel=parallel, optimizer=ADAM)
    config["model"]["dtype"] = dtype
    (start, first), *_, (_, last) = on_layout(config, _parameters_after_training, config)
    if "tensor" in parallel:
        pairs = [(name, name) for name in first if "norm" in name or "before_" in name]
        assert any("q_norm" in name for name, _ in pairs)
    else:
        pairs = [("embedding.weight", "head.weight")]
    for ours, theirs in pairs:
        assert torch.equal(first[ours], last[theirs])
        assert not torch.equal(first[ours], start[ours])


@pytest.mark.parametrize("data", [1, 2, 4])
def test_each_update_holds_the_same_groups(tiny_model, data):
    """Each update is normalised by its own tokens, so where every token's loss is 1, it is 1."""
    records = [
        {"step": 1, "group": group, "prompt_ids": [3], "completion_ids": [4] * (group + 1), "reward": 0.0}
        for group in range(16)
        for _ in range(2)
    ]
    algorithm = {"updates_per_step": 2, "advantage": "tests.support.custom:minus_ones"}
    config = replay_config(tiny_model(), parallel={"data": data}, algorithm=algorithm, optimizer={"lr": 0})
    (result,) = train_steps([merged(config, {"train": {"micro_batch_tokens": 20}})], [records])
    updates = result["metrics"][0]["updates"]
    assert [update["loss_tokens"] for update in updates] == [72, 200]
    assert [update["loss"] for update in updates] == pytest.approx([1.0, 1.0])


@pytest.mark.parametrize("data", [1, 2])
def test_token_mean_is_not_a_mean_of_means(tiny_model, data):
    """Token losses [4] and [0, 0, 0] give 1, where a mean of means gives 2."""
    base = {"step": 1, "group": 0, "prompt_ids": [3, 4]}
    records = [base | {"completion_ids": [5], "reward": -4.0}, base | {"completion_ids": [5, 6, 7], "reward": 0.0}]
    config = replay_config(
        tiny_model(), parallel={"data": data}, algorithm={"advantage": "tests.support.custom:raw_rewards"}
    )
    results = train_steps([merged(config, {"train": {"micro_batch_tokens": n}}) for n in (1, 3, 100)], [records])
    assert [result["metrics"][0]["loss"] for result in results] == pytest.approx([1.0] * 3)


def _snapshot(learner):
    return [
        t.detach().clone() for owned in learner.policy.optimizer.owned() for t in (owned.master, *owned.state.values())
    ]


def _unchanged(learner, snapshot):
    return all(torch.equal(*pair) for pair in zip(_snapshot(learner), snapshot, strict=True))


def _learn_nothing(build, config):
    learner = build(config)
    learner.learn(1, credited_records(learner, STEPS[0]))
    before = _snapshot(learner)
    masked = [record | {"loss_mask": [0] * len(record["completion_ids"])} for record in STEPS[1]]
    return learner.learn(2, credited_records(learner, masked)).metrics, _unchanged(learner, before)


def test_an_update_without_loss_tokens_is_skipped(tiny_model):
    config = replay_config(tiny_model(), parallel={"data": 2}, optimizer=ADAM, algorithm={"whiten_advantages": "step"})
    for metrics, unchanged in on_layout(config, _learn_nothing, config):
        assert unchanged
        assert [metrics[key] for key in ("loss", "grad_norm", "entropy", "loss_tokens")] == [0, 0, 0, 0]
        assert metrics["skipped_updates"] == 1
        assert metrics["updates"][0]["skipped"] == "no loss tokens"


def _poison_last_rank(build, config):
    learner = build(config)
    learner.learn(1, credited_records(learner, STEPS[0]))
    before = _snapshot(learner)
    if learner.policy.ranks.rank == learner.policy.ranks.layout.world_size - 1:
        learner.policy.parameters["final_norm.weight"].register_hook(lambda grad: grad * torch.inf)
    reasons = [
        learner.learn(step, credited_records(learner, STEPS[1])).metrics["updates"][0]["skipped"] for step in (2, 3)
    ]
    with pytest.raises(RunError, match="not finite in 3 updates in a row"):
        learner.learn(4, credited_records(learner, STEPS[1]))
    return reasons, _unchanged(learner, before)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_non_finite_gradient_on_one_rank_is_skipped_by_all(tiny_model, optimizer):
    config = replay_config(
        tiny_model("qwen2"), parallel={"data": 2, "pipeline": 2}, optimizer=ADAM | {"name": optimizer}
    )
    assert on_layout(config, _poison_last_rank, config) == [(["non-finite gradient"] * 2, True)] * 4


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_bfloat16_masters_come_from_the_loaded_weights(tiny_model, optimizer):
    """An update at lr 0 copies the master weights into the model, and must change nothing."""
    folder = tiny_model("qwen2")
    config = replay_config(folder, parallel={"data": 2}, optimizer={"name": optimizer, "lr": 0})
    (result,) = train_steps([merged(config, {"model": {"dtype": "bfloat16"}})], STEPS[:1])
    for name, tensor in load_file(f"{folder}/model.safetensors").items():
        assert torch.equal(result["weights"][name], tensor.bfloat16())
    assert {gradient.dtype for gradient in result["gradients"][0].values()} == {torch.float32}


def test_bfloat16_accumulates_steps_too_small_to_show(tiny_model):
    """Each step is a fifth of the spacing of bfloat16 near 1, so without float32 masters no norm weight would move."""
    folder = tiny_model("llama")
    config = merged(replay_config(folder, optimizer={"lr": 8e-4}), {"model": {"dtype": "bfloat16"}})
    (result,) = train_steps([config], STEPS[:1] * 8)
    start = load_file(f"{folder}/model.safetensors")["model.norm.weight"].bfloat16()
    assert (result["weights"]["model.norm.weight"] != start)[start > 1].any()


def test_vocabulary_padding_stays_out(tmp_path):
    """5 tokens at TP=2, where the second rank holds nothing but padding."""
    folder = save_tiny_model(tmp_path, "qwen2", vocab_size=5)
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"lm_head.weight": torch.zeros(5, 32)}, folder / "model.safetensors")
    records = [record | {"logprobs": [-1.609438] * len(record["completion_ids"])} for record in skewed_records(vocab=5)]
    (result,) = train_steps([replay_config(str(folder), parallel={"tensor": 2})], [records])
    assert result["metrics"][0]["logprob_gap"] < 1e-6
    assert result["metrics"][0]["entropy"] == pytest.approx(1.609438)
    assert result["weights"]["lm_head.weight"].shape == result["weights"]["model.embed_tokens.weight"].shape == (5, 32)


def _elements_read(build, config):
    read, counts = ModelSource.read, []
    ModelSource.read = lambda *args: counts.append((tensor := read(*args)).numel()) or tensor
    build(config)
    return sum(counts)


def test_a_rank_reads_only_its_own_slices(tiny_model):
    config = replay_config(tiny_model("qwen2"), parallel={"tensor": 2, "pipeline": 2})
    total = sum(tensor.numel() for tensor in load_file(f"{tiny_model('qwen2')}/model.safetensors").values())
    assert all(0.24 * total < count < 0.26 * total for count in on_layout(config, _elements_read, config))


def _count_forward_only_passes(build, configs):
    passes, run = [], Network.run
    Network.run = lambda *args, **named: passes.extend([1] * (not torch.is_grad_enabled())) or run(*args, **named)
    counts = []
    for config in configs:
        learner = build(config)
        learner.learn(1, credited_records(learner, STEPS[0]))
        counts.append(len(passes) - sum(counts))
    return counts


def test_no_forward_pass_is_spent_on_a_known_old(tiny_model):
    algorithms = [{}, {"epochs": 3}, {"updates_per_step": 4}, {"kl_coef": 0.1, "epochs": 2}]
    configs = [replay_config(tiny_model(), algorithm=algorithm) for algorithm in algorithms]
    assert on_layout(configs[0], _count_forward_only_passes, configs) == [[0, 0, 3, 1]]
