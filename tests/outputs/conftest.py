import pytest

from tests.support.recorded import merged, replay_config, skewed_records, write_jsonl


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def replayed(tiny_model, tmp_path, folder):
    """A config that needs no reward workers."""
    path = write_jsonl(tmp_path / "rollouts.jsonl", [line for step in (1, 2, 3) for line in skewed_records(step, 1)])
    base = replay_config(tiny_model(), path, folder, train={"steps": 3}, checkpoint={"every": 50})
    return lambda **sections: merged(base, sections)
