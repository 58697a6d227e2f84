"""What an episode holds: open files, and its environment."""

import resource
import socket
import threading

import pytest

from megatron_grpo.errors import InputError
from megatron_grpo.parallel import open_files
from megatron_grpo.records import AGENT
from megatron_grpo.rewards.workers.snapshots import Environments, take_snapshot
from tests.support.agents.stage import PROGRAMS, staged

RELEASED = []


class Wrapper:
    """It pickles, but loading it recurses."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Sandbox:
    def __init__(self):
        self.value, self.lock = 3, threading.Lock()

    def doubled(self):
        return 2 * self.value


class Owner:
    def __init__(self):
        self.value = 4

    def __del__(self):
        RELEASED.append(self.value)


def test_a_copy_has_what_can_be_copied_and_releases_nothing():
    originals = [Wrapper({"value": 2}), Sandbox(), Owner(), {"value": 5}]
    copies = Environments(list(map(take_snapshot, originals)))
    assert [copies[0].get("value"), copies[1].doubled(), copies[2].value, copies[3]] == [2, 6, 4, {"value": 5}]
    assert isinstance(copies[2], Owner)
    assert not hasattr(copies[1], "lock")
    del copies
    assert RELEASED == []


def test_reservations_of_open_files_add_up_to_the_hard_limit(monkeypatch):
    limits = [(1024, 4096)]
    monkeypatch.setattr(open_files, "_reserved", {})
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    for setting, count in [("a", 100), ("a", 1000), ("b", 2000)]:
        open_files.reserve_open_files(setting, count)
    assert limits[1:] == [(1512, 4096), (3512, 4096)]
    with pytest.raises(InputError, match="needs 4512 open files, and 4096 are allowed; lower a or b"):
        open_files.reserve_open_files("b", 3000)


def test_a_fork_that_finds_no_free_file_fails_its_episode_and_the_next_one_works(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(24, "Too many open files")

    with staged(tmp_path, {"environment": f"{PROGRAMS}:Counter"}, [{"prompt": "Count.", "target": 0}]) as stage:
        with monkeypatch.context() as patch:
            patch.setattr(socket, "send_fds", refuse)
            cause = stage.play("Done.")[0].failures[AGENT]
        assert cause == "could not be started: its host could not be reached: [Errno 24] Too many open files"
        assert stage.play("Done.")[0].reward == 1
