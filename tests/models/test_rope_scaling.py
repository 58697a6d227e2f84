"""`model.rope_scaling` gives the model that an edited config.json would."""

import json

import pytest
import torch
import transformers

import megatron_grpo
from megatron_grpo.cli.main import main
from megatron_grpo.errors import InputError
from megatron_grpo.models import open_model
from megatron_grpo.models.rope_scaling import with_rope_scaling
from megatron_grpo.models.source import audit_model
from megatron_grpo.models.storage.fingerprints import model_identity
from tests.support.recorded import merged, read_jsonl

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    "spelling", [{"rope_theta": 1e6, "rope_scaling": None}, {"rope_parameters": {"rope_theta": 1e6}}]
)
def test_it_has_transformers_frequencies_and_leaves_the_folder_alone(spelling, tmp_path):
    text = json.dumps({"model_type": "qwen3", "max_position_embeddings": 40960, **spelling})
    (tmp_path / "config.json").write_text(text)
    scaled = with_rope_scaling(open_model(str(tmp_path), weights=False), YARN)
    audit_model(scaled)
    theirs = transformers.models.qwen3.modeling_qwen3.Qwen3RotaryEmbedding(
        transformers.Qwen3Config(max_position_embeddings=262_144, rope_parameters=YARN | {"rope_theta": 1e6})
    )
    (rope,) = scaled.architecture.ropes
    assert torch.equal(torch.tensor(rope.frequencies), theirs.inv_freq)
    assert (rope.attention_factor, scaled.architecture.max_positions) == (theirs.attention_scaling, 262_144)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"config.json": text}
    assert with_rope_scaling(scaled, YARN) is scaled  # as for a run's exported model


def test_a_resume_sees_the_same_weights_with_another_config(tiny_model):
    source = open_model(tiny_model("qwen3"))
    plain, scaled, again = map(model_identity, (source, *(with_rope_scaling(source, YARN) for _ in range(2))))
    assert scaled == again
    assert [name for name in plain if plain[name] != scaled[name]] == ["config.json"]


@pytest.mark.parametrize(
    ("family", "scaling", "message"),
    [
        ("qwen3", YARN | {"faktor": 2}, "has no field 'faktor'"),
        ("qwen3", {"factor": 4}, "needs rope_type: yarn"),
        ("qwen3", {"rope_type": "yarn"}, "needs a factor of 1 or more, not None"),
        ("qwen3", YARN | {"original_max_position_embeddings": "long"}, "must be a whole number"),
        ("qwen3", YARN | {"beta_fast": "x"}, ""),
        ("gemma3_text", YARN, "a rope for each type of layer"),
    ],
)
def test_unusable_fields_are_refused(tiny_model, family, scaling, message):
    with pytest.raises(InputError, match=rf"^model\.rope_scaling.*{message}"):
        with_rope_scaling(open_model(tiny_model(family)), scaling)


def test_a_run_resumes_evaluates_and_exports_with_it_and_not_without(live, tmp_path):
    config = live(model={"rope_scaling": YARN}, lora={"rank": 2}, checkpoint={"every": 1}, data={"eval_split": 2})
    for steps in (1, 2):
        megatron_grpo.train(merged(config, {"train": {"steps": steps}}))
    assert [record["step"] for record in read_jsonl(tmp_path / "run/metrics.jsonl")] == [1, 2]
    unscaled = merged(config, {"model": {"rope_scaling": {}}})
    (trained,), (as_trained,) = (megatron_grpo.evaluate(each, checkpoint="latest") for each in (config, unscaled))
    assert (as_trained["step"], as_trained["reward"]) == (2, trained["reward"])
    assert main(["export", str(tmp_path / "run/checkpoints/step-000002"), str(tmp_path / "out")]) == 0
    assert open_model(str(tmp_path / "out")).architecture.max_positions == 262_144
    adapter = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == config["model"]["path"]
    with pytest.raises(InputError, match=r"model\.rope_scaling, changed"):
        megatron_grpo.train(merged(unscaled, {"train": {"steps": 3}}))


def test_a_run_does_not_start_from_a_folder_that_it_would_replace(live, tmp_path):
    config = live(train={"steps": 1}, checkpoint={"export_every": 1})
    megatron_grpo.train(config)
    own = {"path": str(tmp_path / "run/exports/step-000001"), "rope_scaling": YARN}
    with pytest.raises(InputError, match=r"model\.path: .*step-000001 is one of the files that the run"):
        megatron_grpo.train(merged(config, {"model": own, "train": {"steps": 2}}))
