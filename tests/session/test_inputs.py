import json
from pathlib import Path

import pytest

import megatron_grpo
from megatron_grpo.errors import InputError
from megatron_grpo.models.storage import files


def test_a_model_is_audited_in_the_launch_that_downloads_it(live, tiny_model, tmp_path, monkeypatch):
    hub, cache = Path(tiny_model("qwen3")), tmp_path / "cache"

    def download(name, key, patterns, commit=None):
        files.copy_files(hub, files.files_like(hub, patterns), cache)
        config = files.read_json(cache / "config.json") | {"is_causal": False}
        (cache / "config.json").write_text(json.dumps(config))
        return cache

    monkeypatch.setattr(files, "_download", download)
    with pytest.raises(InputError, match="is_causal is off"):
        megatron_grpo.train(live(model={"path": "someone/model"}, train={"steps": 1}))
