"""What can be checked of the plug-in without vLLM."""

import ast
import os
import sys
from pathlib import Path

import pytest
import torch

from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm import channels

CPU = torch.device("cpu")


def test_it_imports_only_torch_vllm_and_the_standard_library_and_no_pickle():
    imported = set()
    for path in Path(channels.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                imported.add("." * node.level + (node.module or "").partition(".")[0])
    assert imported - sys.stdlib_module_names == {"torch", "vllm"}
    assert not imported & {"pickle", "marshal", "shelve", "multiprocessing"}


def test_a_shared_buffer_shows_later_writes():
    buffer = channels.SharedBuffer(100, CPU)
    seen = channels.open_shared(buffer.export(), CPU)
    buffer.data.fill_(7)
    buffer.close()
    assert seen.tolist() == [7] * 100


def test_a_handle_to_an_ordinary_file_is_refused(tmp_path):
    with (tmp_path / "file").open("wb") as file, pytest.raises(ValueError, match="not a weight buffer"):
        channels.open_shared({"pid": os.getpid(), "descriptor": file.fileno()}, CPU)


@pytest.mark.parametrize("settings", ["max_split_size_mb:64, expandable_segments: True", "max_split_size_mb:64"])
def test_expandable_segments_are_off_only_while_a_buffer_is_made(settings, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", settings)
    write, written = torch._C._accelerator_setAllocatorSettings, [settings]
    write(settings)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", lambda new: written.append(new) or write(new))
    try:
        with channels.plain_segments():
            assert "True" not in written[-1]
            assert "max_split_size_mb:64" in written[-1]
        assert written[-1] == settings
    finally:
        write("expandable_segments:False")
