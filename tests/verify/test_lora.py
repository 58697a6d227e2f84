"""`verify` passes runs with LoRA or a teacher, and catches a fault in either."""

import re
import sys
from unittest import mock

from megatron_grpo.backend import policy
from megatron_grpo.backend.layers import LayerModule
from megatron_grpo.backend.network import Network
from megatron_grpo.backend.site import RankSite
from megatron_grpo.cli.main import main
from megatron_grpo.credit.teacher import Teacher
from megatron_grpo.learner.learner import Learner
from tests.support.adapters import adapter_for
from tests.support.ranks import Job, run_ranks
from tests.support.recorded import merged
from tests.support.verifying import SPLIT, case, verify_each

LORA = {"lora": {"rank": 4, "alpha": 12}, "algorithm": {"kl_coef": 0.1}}
logprobs, assign = Network.logprobs, Teacher.assign


def summed_on_one_rank(site, x):
    return x.chunk(site.tensor_size)[site.tensor_rank]


# What is patched with what, and the line of the table that shows it.
FAULTS = {
    "A's product is not summed over TP": ((RankSite, "summed_over_heads", summed_on_one_rank), "gradients"),
    "an expert's whole factor keeps one slice's gradient": (
        (policy, "_SUMMED_OVER", {}),
        "gradients",
    ),
    "the stream lacks the adapter": ((policy, "merged", lambda buckets, *rest: buckets), "weight stream"),
    "the reference lacks the first adapter": ((LayerModule, "keep_initial_factors", lambda self: None), "KL reference"),
    "reference.path runs at temperature 1": (
        (Learner, "reference_logprobs", lambda self, batches: self.frozen["reference"].logprobs(batches, 1.0)),
        "KL reference log-probs",
    ),
    "the teacher has the rollouts' temperature": (
        (Network, "logprobs", lambda self, batches, *temperature, **rest: logprobs(self, batches, **rest)),
        "teacher log-probs",
    ),
    "the student has the rollouts' temperature": (
        (Teacher, "assign", lambda self, head, tokens: assign(self, mock.Mock(at=lambda _: head), tokens)),
        "gradients",
    ),
}


def _verify_with(fault, path):
    with mock.patch.object(*FAULTS[fault][0]):
        sys.exit(main(["verify", path]))


def test_it_passes(tmp_path, tiny_model):
    model, sparse = tiny_model("phi3"), {"teacher": {"path": tiny_model("qwen3_moe", vocab_size=260), "coef": 0.5}}
    narrow, reference = {"model": {"dtype": "bfloat16"}}, {"reference": {"path": tiny_model("qwen3_moe")}}
    cases = [
        case(tmp_path, tiny_model("gpt_oss"), merged(LORA, SPLIT, narrow, {"teacher": {"path": model}})),
        case(tmp_path, tiny_model("gemma3"), merged(LORA, sparse, reference, {"parallel": {"expert": 2}})),
        case(tmp_path, model, merged(SPLIT, sparse, {"lora": {"path": adapter_for(model)}}), flags=["--full"]),
        case(tmp_path, model, {"parallel": {"pipeline": 2}, "teacher": {"urls": ["http://127.0.0.1:9"]}}),  # not asked
    ]
    for (code, table), least in zip(run_ranks(2, verify_each, cases)[0], (10, 11, 9, 7), strict=True):
        print(table)
        assert code == 0
        assert len(re.findall(r"  ok\b", table)) >= least


def test_each_fault_is_caught(tmp_path, tiny_model):
    sections = merged(
        LORA,
        SPLIT,
        {
            "teacher": {"path": tiny_model()},
            "rollout": {"temperature": 0.8, "engine": "replay", "replay_path": "unused"},
        },
    )
    for name, (_, check) in FAULTS.items():
        reference = {"reference": {"path": tiny_model()}} if name.startswith("reference.path") else {}
        path, *_ = case(tmp_path, tiny_model("qwen3_moe"), sections | reference)
        outcome = Job(2, _verify_with, name, path).wait()
        assert outcome.codes[0] == 1, name
        assert re.search(f"{check} .*MISMATCH", outcome.output), outcome.output
