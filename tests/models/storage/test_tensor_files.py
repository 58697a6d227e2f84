"""Listing the tensors of a file."""

import json

from megatron_grpo.models.storage.tensor_files import StoredTensor, list_tensors


def test_a_file_larger_than_the_memory_is_listed(tmp_path):
    """Gemma 4 has files of 50 GB, and `check` may run on a small machine. This one is a hole, and takes no disk."""
    path, size = tmp_path / "model.safetensors", 1 << 38
    header = json.dumps({"wide": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    try:
        assert list(list_tensors([path])) == [StoredTensor(path, "wide", (size // 2,), "BF16")]
    finally:
        path.unlink()
