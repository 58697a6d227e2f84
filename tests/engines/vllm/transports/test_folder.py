"""The folder through which a stock server gets its weights holds only the run's files."""

import pytest

from megatron_grpo.errors import InputError


def test_a_killed_runs_weights_are_removed_and_a_users_are_refused(make_engine, fake, tmp_path):
    (folder := tmp_path / "vllm" / "weights").mkdir(parents=True)
    for name in ("model-000-00007.safetensors", "mine.safetensors", "notes.run"):
        (folder / name).touch()
    with pytest.raises(InputError, match=r"vLLM would load .*mine\.safetensors"):
        make_engine(urls=[fake.url], transport="folder")
    (folder / "mine.safetensors").unlink()
    make_engine(urls=[fake.url], transport="folder").close()
    assert [path.name for path in folder.iterdir()] == ["notes.run"]
