"""`verify` passes each family, and catches a fault in each kind of layer."""

import contextlib
import io
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import yaml

from megatron_grpo.backend import site
from megatron_grpo.backend.forest import Lineage
from megatron_grpo.batching.routing import RoutingTape
from megatron_grpo.cli.main import main
from megatron_grpo.engines.embedded import cache, decoder
from megatron_grpo.models.layers import LatentAttention, Router, stacked_experts
from megatron_grpo.parallel.world import join_world
from tests.families import hub_folders
from tests.ranks import run_ranks
from tests.recorded import merged
from tests.sweep import swept_after
from tests.tiny import WIDE_HEADS

RankSite, attend, lineage_of, head_of = site.RankSite, site.RankSite.attend, Lineage.of, LatentAttention._head


def _verify_each(cases):
    results = []
    with join_world():
        for path, fault, flags in cases:
            planted = mock.patch.object(*FAULTS[fault][1]) if fault else contextlib.nullcontext()
            with planted, contextlib.redirect_stdout(io.StringIO()) as table:
                results.append((main(["verify", path, *flags]), table.getvalue()))
    return results


def case(tmp_path, folder, sections, fault=None, flags=()):
    base = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": folder},
        "data": {"train": "generated:addition"},
        "rewards": [{"function": "addition_sentence"}],
    }
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}.yaml"
    path.write_text(yaml.safe_dump(merged(base, sections)))
    return str(path), fault, flags


SPLIT = {"parallel": {"tensor": 2, "sequence": True}}
BALANCED = {"parallel": {"expert": 2}, "algorithm": {"router_aux_coef": 0.1}, "optimizer": {"weight_decay": 0.1}}
SAMPLER, TRAINER = ({"algorithm": {"router_replay": mode}} for mode in ("sampler", "trainer"))


@pytest.mark.parametrize("dtype", swept_after(1, ["bfloat16", "float32"]))
def test_each_family_passes(tmp_path, tiny_model, dtype):
    kimi, _ = hub_folders.kimi_in_fp8(tiny_model("deepseek_v3"), tmp_path / "kimi")
    qwen = hub_folders.qwen3_5(tiny_model("qwen3_5_moe", **WIDE_HEADS), tmp_path / "qwen")
    families = [
        (kimi, merged(BALANCED, SAMPLER)),
        (qwen, {"parallel": {"context": 2}} | TRAINER),
        (tiny_model("gemma3"), {"parallel": {"pipeline": 2}}),
        (tiny_model("glm4_moe"), SPLIT),
        (tiny_model("gpt_oss"), BALANCED),
        *((tiny_model(family), SPLIT) for family in ("phi3", "smollm3", "qwen3_5_text") if dtype == "float32"),
    ]
    cases = [
        case(tmp_path, folder, sections | {"model": {"path": folder, "dtype": dtype}}) for folder, sections in families
    ]
    if dtype == "float32":
        cases += [case(tmp_path, folder, SPLIT, flags=["--full"]) for folder in (kimi, qwen, tiny_model("gemma3"))]
    for (code, table), (path, *_) in zip(run_ranks(2, _verify_each, cases)[0], cases, strict=True):
        print(path, table)
        assert code == 0
        assert len(re.findall(r"  ok\b", table)) >= 6


def branches_start_afresh(parents, *rest):
    return lineage_of(np.where(parents == np.arange(len(parents)) - 1, parents, -1), *rest)


def attending(change):
    return RankSite, "attend", lambda self, lookback, *rest: attend(self, *change(lookback, *rest))


def never_replayed(tape, layer, chosen):
    return chosen


GRADIENTS = r"gradients .*MISMATCH"
# The family, what is patched with what, and the line of the table that shows it.
FAULTS = {
    "a window is one token too wide": (
        "mistral",
        attending(lambda lookback, *rest: (replace(lookback, window=lookback.window + 1), *rest)),
        GRADIENTS,
    ),
    "a sink counts twice": ("gpt_oss", attending(lambda *rest: (*rest[:-1], rest[-1] + np.log(2))), GRADIENTS),
    "an expert's activation lacks its shift": (
        "gpt_oss",
        (
            stacked_experts,
            "swiglu",
            lambda *rest, real=stacked_experts.swiglu: real(*rest[:-1], rest[-1]._replace(shift=0.0)),
        ),
        GRADIENTS,
    ),
    "a centered norm is taken for a plain one": (
        "gemma3_text",
        (
            RankSite,
            "add_norm",
            lambda self, *rest, real=RankSite.add_norm: real(self, *rest[:2], replace(rest[2], centered=False)),
        ),
        GRADIENTS,
    ),
    "latent rope turns the wrong pairs": (
        "deepseek_v3",
        (LatentAttention, "_head", lambda self, *parts: head_of(replace(self, interleaved=False), *parts)),
        GRADIENTS,
    ),
    "a router ignores its groups": (
        "glm4_moe",
        (Router, "_within_best_groups", lambda self, merits: merits),
        r"routing .*MISMATCH",
    ),
    "a router lacks its correction": (
        "glm4_moe",
        (RankSite, "constant", lambda self, name: torch.zeros(())),
        r"routing .*MISMATCH",
    ),
    "a branch loses its parent's state": ("qwen3_5_text", (Lineage, "of", branches_start_afresh), GRADIENTS),
    "the engine keeps a wrong state for the next turn": (
        "qwen3_5_text",
        (cache.Cache, "memories_of", lambda self, lane, real=cache.Cache.memories_of: real(self, 1)),
        r"engine log-probs .*MISMATCH",
    ),
    "the trainer's routing is not replayed": (
        "qwen3_moe",
        (RoutingTape, "replay_or_record", never_replayed),
        r"router replay .*MISMATCH +trainer",
    ),
    "the sampler's routing is not replayed": (
        "qwen3_moe",
        (RoutingTape, "replay_or_record", never_replayed),
        r"router replay .*MISMATCH +sampler",
    ),
    "the sampler's routing is of the wrong layers": (
        "qwen3_moe",
        (decoder, "as_routing", lambda chosen, real=decoder.as_routing: real(chosen[::-1])),
        r"engine routing .*MISMATCH",
    ),
}


def test_a_fault_in_each_kind_of_layer_is_caught(tmp_path, tiny_model):
    cases = [
        case(
            tmp_path,
            tiny_model(family),
            SAMPLER if "sampler's" in name else TRAINER if "trainer's" in name else {},
            name,
        )
        for name, (family, _, _) in FAULTS.items()
    ]
    for (_, name, _), outcome in zip(cases, (run_ranks(1, _verify_each, [each])[0] for each in cases), strict=True):
        ((code, table),) = outcome
        print(name, table)
        assert code == 1, name
        assert re.search(FAULTS[name][2], table), name
