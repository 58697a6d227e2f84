"""A KL reference that is another model."""

import pytest

import megatron_grpo
from megatron_grpo.cli.main import main
from megatron_grpo.errors import InputError
from tests.support import oracle
from tests.support.layouts import LIMIT, named, train_cases
from tests.support.recorded import cut, dialogues, replay_config, write_jsonl
from tests.support.runs import write_config

RECORDS = cut(dialogues(groups=2))
ALGORITHM, TEMPERATURE = {"kl_coef": 0.3}, 0.8


@pytest.mark.parametrize("parallel", [{}, {"tensor": 2, "sequence": True, "pipeline": 2}], ids=named)
def test_the_update_equals_the_oracles(tiny_model, parallel):
    policy, reference = tiny_model(), tiny_model("glm4_moe", hidden_size=48, num_hidden_layers=5, vocab_size=300)
    config = replay_config(
        policy,
        reference={"path": reference},
        algorithm=ALGORITHM,
        rollout={"temperature": TEMPERATURE},
        parallel=parallel,
        optimizer={"name": "sgd", "max_grad_norm": None},
    )
    (result,) = train_cases([(config, RECORDS)])
    models = oracle.load(policy), oracle.load(reference)
    ((loss, gradients),) = oracle.train_step(*models, RECORDS, ALGORITHM, lr=0, temperature=TEMPERATURE)
    assert result["metrics"][0]["kl"] > 0.01
    assert result["metrics"][0]["loss"] == pytest.approx(loss, abs=LIMIT)
    assert oracle.worst_error(result["gradients"][0], gradients)[0] < LIMIT


def test_a_second_stage_keeps_the_first_ones_reference(tiny_model, tmp_path, capsys):
    path = write_jsonl(tmp_path / "rollouts.jsonl", RECORDS)

    def config(name, model, steps=1, **sections):
        settings = {"algorithm": ALGORITHM, "optimizer": {"name": "sgd", "lr": 0.05}, "train": {"steps": steps}}
        return replay_config(model, path, str(tmp_path / name), **settings | sections)

    write_jsonl(path, RECORDS + [record | {"step": 2} for record in RECORDS])
    whole, first = (megatron_grpo.train(config(name, tiny_model(), steps)) for name, steps in (("a", 2), ("b", 1)))
    for name, lora in {"full": {}, "lora": {"rank": 2}}.items():
        second = config(name, str(first.model_path), reference={"path": tiny_model()}, lora=lora)
        assert megatron_grpo.train(second).metrics[0]["kl"] == pytest.approx(whole.metrics[1]["kl"], rel=1e-3)
    assert whole.metrics[1]["kl"] > 1e-4
    assert main(["check", write_config(second)]) == 0
    assert "KL reference: " in capsys.readouterr().out
    for message, sections in {
        "has no effect": {"reference": {"path": tiny_model()}, "algorithm": {}},
        "reference.path: it has 260 embeddings": {"reference": {"path": tiny_model(vocab_size=260)}},
        "reference.path is where this run would write": {"reference": {"path": str(first.model_path)}},
    }.items():
        with pytest.raises(InputError, match=message):
            megatron_grpo.train(config("b", tiny_model(), 2, **sections))
