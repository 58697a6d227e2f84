"""Reading bitsandbytes' 4 bits, against the library itself."""

import json
import re
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from megatron_grpo.errors import InputError
from megatron_grpo.kernels import bitsandbytes
from megatron_grpo.kernels.layers.packed import unpack
from megatron_grpo.models import open_model
from megatron_grpo.models.quantization import with_quantization
from megatron_grpo.models.storage import four_bits
from megatron_grpo.models.storage.tensor_files import list_tensors
from tests.support.hub_folders import rewritten
from tests.support.quantized import saved_in_4bit, through_nf4
from tests.support.runs import stored_tensors
from tests.support.sweep import swept_after

WEIGHT = "model.layers.0.mlp.down_proj.weight"
STATE = f"{WEIGHT}.quant_state.bitsandbytes__nf4"


@given(st.data(), st.sampled_from([(7, 96), (5, 33), (3, 5, 26), (2, 4, 64), (1, 6)]))
def test_any_part_has_the_values_that_the_whole_tensor_gets(tmp_path_factory, data, shape):
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    whole.view(-1)[64:128] = 0
    if not (path := tmp_path_factory.getbasetemp() / f"{shape}.safetensors").exists():
        save_file({"weight": whole}, path)
    stored, expected = four_bits.QuantizedAsRead.of(next(list_tensors([path]))), through_nf4(whole.float())
    firsts = [data.draw(st.integers(0, size - 1)) for size in shape]
    box = tuple(slice(at, data.draw(st.integers(at + 1, size))) for at, size in zip(firsts, shape, strict=True))
    assert torch.equal(stored.read(box), expected[box])
    if shape[-1] % 2 == 0:
        matrix = firsts[0] if len(shape) == 3 else 0
        rows = unpack(stored.packed_rows(matrix, box[-2]), torch.float32)[0]
        assert torch.equal(rows, expected.view(-1, *shape[-2:])[matrix, box[-2]])


def test_a_process_that_holds_nothing_on_a_gpu_quantizes_on_the_cpu(tiny_model, monkeypatch):
    """Importing bitsandbytes initializes CUDA wherever there is a GPU."""
    source = with_quantization(open_model(tiny_model()), "nf4")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert source.weights.tensors[WEIGHT].packed_rows(0, slice(0, 1)).codes.is_cpu


def test_no_ratio_of_two_bfloat16s_lies_near_a_boundary_between_codes():
    """So a GPU, whose division rounds otherwise, gives a bfloat16 checkpoint the codes that a CPU does."""
    table = four_bits.NF4.table(torch.device("cpu")).double()
    mantissas, boundaries = torch.arange(128, 256).double(), ((table[1:] + table[:-1]) / 2).abs()
    ratios = (mantissas[:, None] / mantissas).view(-1, 1) / 2.0 ** torch.arange(8)
    assert (ratios.view(-1, 1) / boundaries - 1).abs().min() > 4 * torch.finfo(torch.float32).eps


@pytest.mark.parametrize(
    ("kind", "nested", "storage"),
    swept_after(2, [("nf4", True, "bfloat16"), ("fp4", False, "uint8"), ("fp4", True, "float32")]),
)
def test_a_saved_folder_reads_as_bitsandbytes_dequantizes_it(tiny_model, kind, nested, storage):
    # Its matrices have several nested blocks, and its head is quantized too.
    folder, twin = saved_in_4bit(tiny_model("qwen2", intermediate_size=1100), kind, nested, storage, ("q_proj",))
    source = open_model(folder)
    for name, expected in stored_tensors(twin).items():
        assert torch.equal(source.read(name), expected), name
        if (stored := source.weights.tensors[name]).format:
            assert torch.equal(unpack(stored.packed_rows(0, slice(3, len(expected))), torch.float32)[0], expected[3:])
    held = with_quantization(source, "stored").architecture
    assert held.quantization.format.name == kind
    assert {name.split(".")[2] for name in held.quantized_parameters} == {"output", "gate_up", "down"}


def without(key):
    return lambda tensors: {name: each for name, each in tensors.items() if name != key}


def with_changed(key, change):
    return lambda tensors: tensors | {key: change(tensors[key])}


def with_state(**fields):
    def change(state):
        return torch.tensor(list(json.dumps(json.loads(state.numpy().tobytes()) | fields).encode()), dtype=torch.uint8)

    return with_changed(STATE, change)


DAMAGE = {
    f"{WEIGHT}.absmax is missing": without(f"{WEIGHT}.absmax"),
    f"{WEIGHT}.nested_quant_map is missing": without(f"{WEIGHT}.nested_quant_map"),
    f"but {WEIGHT} is missing": without(WEIGHT),
    f"no quant_state describes {WEIGHT}.absmax": without(STATE),
    "has 767 bytes, but its quant_state implies 768": with_changed(WEIGHT, lambda codes: codes[1:]),
    "has 24 bytes, but its quant_state implies 12": with_state(blocksize=128),
    "is damaged: blocksize": with_state(blocksize=7),
    "is damaged: quant_type": with_state(quant_type="int4"),
    "is damaged: Invalid JSON": with_changed(STATE, lambda state: state[:-3]),
    "is damaged: Invalid JSON: EOF while parsing a value": with_changed(STATE, lambda state: state[:0]),
    "half of the nested settings": with_state(nested_offset=None),
    "holds U8, but its quant_state implies floats": with_state(nested_offset=None, nested_blocksize=None),
    "has shape (48, 32), but config.json implies (32, 48)": with_state(shape=[48, 32]),
    "does not hold the values of nf4": with_changed(f"{WEIGHT}.quant_map", lambda table: table.flip(0)),
    "has scales that are not finite": with_changed(f"{WEIGHT}.nested_absmax", lambda scales: scales * torch.nan),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_is_refused_by_name(tiny_model, tmp_path, message):
    folder = rewritten(saved_in_4bit(tiny_model("qwen2"), nested=True)[0], tmp_path / "model", DAMAGE[message])
    with pytest.raises(InputError, match=re.escape(message)):
        open_model(folder).read(WEIGHT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "config.json has no quantization_config for that"),
        ({"quant_method": "mxfp4"}, "config.json has no quantization_config for that"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes is supported in 4 bits"),
        ("nf4", "must be a JSON object"),
    ],
)
def test_a_config_that_disagrees_with_the_files_is_refused(tiny_model, tmp_path, settings, message):
    folder = rewritten(saved_in_4bit(tiny_model("qwen2"), nested=True)[0], tmp_path / "m", quantization_config=settings)
    with pytest.raises(InputError, match=message):
        open_model(folder)


def test_a_weight_that_is_not_finite_is_not_quantized(tiny_model, tmp_path):
    folder = rewritten(tiny_model(), tmp_path / "model", with_changed(WEIGHT, lambda weight: weight / 0))
    with pytest.raises(InputError, match=f"{WEIGHT} holds values that are not finite"):
        with_quantization(open_model(folder), "nf4").read(WEIGHT)


def test_the_import_hides_the_package_that_would_ask_the_hub_and_names_a_missing_library(monkeypatch):
    before = sys.modules.get("kernels")
    monkeypatch.setattr(bitsandbytes, "import_module", lambda name: sys.modules["kernels"])
    assert bitsandbytes.import_bitsandbytes.__wrapped__() is None
    assert sys.modules.get("kernels") is before
    monkeypatch.undo()
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    with pytest.raises(InputError, match="4-bit weights need bitsandbytes"):
        bitsandbytes.import_bitsandbytes.__wrapped__()
