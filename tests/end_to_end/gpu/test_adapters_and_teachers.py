"""LoRA and a teacher on the device's own kernels. These tests do without PEFT, which a GPU host may lack."""

import pytest

from megatron_grpo.cli.main import main
from megatron_grpo.config import parse_config
from tests.support import oracle
from tests.support.gpu import DEVICE
from tests.support.gpu.host_reads import no_host_reads
from tests.support.gpu.training import KERNELS
from tests.support.layouts import BUCKET_BYTES, collect, credited_records, learners
from tests.support.recorded import merged, replay_config, skewed_records
from tests.support.runs import write_config


def config_for(tiny_model, tmp_path, family="qwen3_moe", **sizes):
    sections = {"lora": {"rank": 5}, "teacher": {"path": tiny_model(**sizes)}, "algorithm": {"kl_coef": 0.1}}
    return merged(replay_config(tiny_model(family, **sizes), tmp_path, tmp_path / "run", **sections), KERNELS)


@pytest.mark.skipif(DEVICE == "cpu", reason="there, tests/verify/test_lora.py runs it")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_verify_passes(tiny_model, tmp_path, family, dtype, quantize):
    config = merged(config_for(tiny_model, tmp_path, family), {"model": {"dtype": dtype, "quantize": quantize}})
    assert main(["verify", write_config(config)]) == 0


def _gradients(config):
    with learners(parse_config(config).parallel) as build:
        learner = build(config)
        learner.learn(1, credited_records(learner, skewed_records(groups=1)))  # so that the Bs are not 0
        (part,) = learner.prepare(credited_records(learner, skewed_records(groups=1)))
        learner.backward(part)
        return collect(learner.policy.gradients([0], BUCKET_BYTES))


def assert_same_gradients(config, changes):
    config = merged(config, {"optimizer": {"name": "sgd", "lr": 0.1}, "train": {"kernels": "torch"}})
    config = merged(config, {"model": {"dtype": "float32"}})  # a GPU's default is bfloat16
    assert oracle.worst_error(_gradients(merged(config, changes)), _gradients(config))[0] < 1e-4


@pytest.mark.triton
def test_tritons_grouped_products_take_an_adapters_narrow_matrices(tiny_model, tmp_path):
    assert_same_gradients(config_for(tiny_model, tmp_path, num_hidden_layers=1), {"train": {"kernels": "triton"}})


@pytest.mark.te
def test_transformer_engine_fuses_no_norm_that_an_adapter_reads(tiny_model, tmp_path):
    config = merged(config_for(tiny_model, tmp_path, "qwen3"), {"lora": {"targets": ["v_proj", "down_proj"]}})
    assert_same_gradients(config, {"model": {"layers": "transformer_engine"}})


def test_the_host_never_waits_inside_a_micro_batch(tiny_model, tmp_path):
    config = config_for(tiny_model, tmp_path)
    with learners(parse_config(config).parallel) as build:
        learner = build(config)
        learner.learn(1, credited_records(learner, skewed_records()))  # kernels load and compile
        passes = []

        def watch(run):
            def watched(batches, *args, **options):
                passes.append(len(batches))
                with no_host_reads():
                    return run(batches, *args, **options)

            return watched

        for network in (learner.policy, learner.frozen["teacher"]):
            network.run = watch(network.run)
        learner.learn(2, credited_records(learner, skewed_records(groups=3)))
    assert len(passes) == 3  # the reference, the teacher and the update: `old` takes none of its own


@pytest.mark.triton
@pytest.mark.sweep
def test_tritons_products_train_on_a_quantized_base(tiny_model, tmp_path):
    config = merged(config_for(tiny_model, tmp_path, num_hidden_layers=1), {"model": {"quantize": "nf4"}})
    assert_same_gradients(config, {"train": {"kernels": "triton"}})
