"""Each process runs the user's module as a script would, and leaves nothing behind."""

import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from megatron_grpo.agents.processes import pool
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.records import AGENT
from tests.support import ROOT
from tests.support.agents.stage import Script, call, staged
from tests.support.runs import is_gone, wait_for

STATEFUL = """
import os, random
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
import numpy as np
import torch

GENERATORS = np.random.default_rng(), np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
TORCH = {"tasks": (torch.Generator(),)}  # the garbage collector lists none of the three
AT_IMPORT = np.random.random(), random.random(), torch.rand(1).item()
CORPUS = open(Path(__file__).with_name("corpus"), "rb", buffering=0)
POOL = ProcessPoolExecutor(1)

class Tasks:
    def __init__(self, stock):
        self.item = stock["items"].pop()

    def reset(self, line):
        draws = [each.random() for each in GENERATORS] + [GENERATORS[1].spawn(1)[0].random()]
        draws.append(torch.rand(1, generator=TORCH["tasks"][0]).item())
        CORPUS.seek(4 * line)
        echoed = POOL.submit(abs, -line).result()
        return f"|{[draws, AT_IMPORT, os.getpid(), int(CORPUS.readline()), echoed, self.item]}|"

    def get_reward(self):
        return 1
"""
SESSIONS = """
import atexit, os, subprocess, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
LOG = open(FOLDER / "log", "a")
atexit.register(lambda: (FOLDER / f"exited-{os.getpid()}").touch())

class Session:
    def __init__(self):
        self.file = FOLDER / f"open-{os.getpid()}"
        self.file.touch(exist_ok=False)

    def reset(self, prompt):
        LOG.write(prompt + "\\n")
        self.prompt = prompt
        if prompt == "raise":
            raise OSError("no luck")
        while prompt == "hang":
            time.sleep(0.01)
        if prompt == "wait":  # even after an interruption
            with ThreadPoolExecutor(1) as pool:
                pool.submit(time.sleep, 600).result()

    def serve(self) -> str:
        '''Start two processes that leave the group, and wait.'''
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        daemon = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True, text=True)
        (FOLDER / "partial").write_text(f"{child.pid} {daemon}")
        (FOLDER / "partial").rename(FOLDER / "started")
        time.sleep(600)

    def get_reward(self):
        return 1

    async def close(self):
        self.file.unlink()
        if self.prompt == "stick":
            raise OSError("the door is stuck")
"""


def write(folder, source, name="mine"):
    (file := folder / f"{name}.py").write_text(textwrap.dedent(source))
    return file


def told(script):
    return eval(script.seen(0).split("|[")[1].split("]|")[0])


def test_episodes_share_no_generator_file_pool_or_keyword_argument(tmp_path):
    (tmp_path / "corpus").write_text("".join(f"{line:03}\n" for line in range(48)))
    agent = {
        "environment": f"{write(tmp_path, STATEFUL)}:Tasks",
        "environment_kwargs": {"stock": {"items": ["a", "b"]}},
        "concurrency": 8,
    }
    with staged(tmp_path, agent, [{"prompt": "Go.", "line": line} for line in range(48)]) as stage:
        scripts = [Script(stage.codec, "Done.") for _ in range(49)]
        stage.play_all(stage.episode(script, row % 48, seed=row % 48) for row, script in enumerate(scripts))
    *seen, again = map(told, scripts)
    draws, at_import, pids, lines, echoed, items = zip(*seen, strict=True)
    assert [len(set(each)) for each in zip(*draws, strict=True)] == [48] * 6
    assert again[0][1:] == draws[0][1:]  # a seeded generator follows the episode's seed, in whichever process
    assert [len(set(each)) for each in zip(*at_import, strict=True)] == [len(set(pids))] * 3 == [8] * 3
    assert (lines, echoed, set(items)) == (tuple(range(48)), tuple(range(48)), {"b"})


def test_libraries_and_preloaded_modules_are_imported_once_as_the_users_code_had_set_them_up(tmp_path):
    write(tmp_path, "import os; IMPORTER = os.getpid()", "corpus")
    write(tmp_path, "import os; IMPORTER = os.getpid()", "agents")  # the name of a library that is shared
    source = """
        import os, sys
        HAD = "huggingface_hub" in sys.modules, "HF_HOME" in os.environ
        os.environ["HF_HOME"] = "/elsewhere"
        import agents, corpus, huggingface_hub.constants

        class Report:
            def reset(self):
                importers = [module.IMPORTER == os.getpid() for module in (agents, corpus)]
                return f"|{[*HAD, huggingface_hub.constants.HF_HOME, *importers]}|"

            def get_reward(self):
                return 1
    """
    agent = {"environment": f"{write(tmp_path, source)}:Report", "preload": ["corpus"]}
    with staged(tmp_path, agent) as stage:
        assert told(stage.play("Done.")[1]) == (True, "HF_HOME" in os.environ, "/elsewhere", True, False)
    with pytest.raises(InputError, match=r"agent.preload: cannot import nowhere"):  # noqa: SIM117
        with staged(tmp_path, agent | {"preload": ["nowhere"]}):
            pass


def test_what_a_preloaded_module_made_lasts_until_the_run_ends_and_a_process_cleans_up_only_its_own(tmp_path):
    source = """
        import atexit, multiprocessing, os, tempfile, time
        HERE = os.path.dirname(__file__)
        FOLDER = tempfile.TemporaryDirectory(prefix="made-", dir=HERE)
        atexit.register(os.rmdir, tempfile.mkdtemp(prefix="made-", dir=HERE))
        POOL = multiprocessing.Pool(1)  # if the exit hangs on it, FOLDER stays
        SERVER = multiprocessing.Process(target=time.sleep, args=[600])
        SERVER.start()
    """
    write(tmp_path, source, "services")
    report = """
        import services

        class Report:
            def reset(self):
                return f"|{[services.SERVER.pid]}|"

            def get_reward(self):
                return 1
    """
    agent = {"environment": f"{write(tmp_path, textwrap.dedent(source) + textwrap.dedent(report))}:Report"}
    with staged(tmp_path, agent | {"preload": ["services"]}) as stage:
        assert len(list(tmp_path.glob("made-*"))) == 2
        assert not is_gone(server := psutil.Process(told(stage.play("Done.")[1])))
    assert is_gone(server)
    assert not list(tmp_path.glob("made-*"))


def test_fewer_episodes_run_at_once_where_their_imports_would_not_fit(tmp_path, monkeypatch, caplog):
    source = """
        import os
        CORPUS = os.urandom(64 << 20)

        def where() -> int:
            '''Say where.'''
            return os.getpid()
    """
    monkeypatch.setattr(pool, "host_share", lambda: 200 << 20)
    with staged(
        tmp_path, {"tools": [f"{write(tmp_path, source)}:where"]}, rewards=[{"function": "os:getpid"}]
    ) as stage:
        attempts = stage.play_all(stage.episode(Script(stage.codec, call("where"), "Done.")) for _ in range(6))
    assert len({attempt.messages[1]["content"] for attempt in attempts}) == 2
    assert "so 2 episodes run at once" in caplog.text


def test_an_import_that_works_only_once_at_a_time_stops_the_run_and_names_the_remedy(tmp_path):
    source = """
        import fcntl
        fcntl.flock(LOCK := open(__file__), fcntl.LOCK_EX | fcntl.LOCK_NB)

        def solve():
            import time; time.sleep(60)
    """
    agent = {"function": f"{write(tmp_path, source)}:solve"}
    with staged(tmp_path, agent) as stage, pytest.raises(RunError, match=r"BlockingIOError.*agent\.preload"):
        stage.play_all(stage.episode(Script(stage.codec, "Done.")) for _ in range(2))


def test_an_environment_is_closed_however_its_episode_ends_and_close_is_no_tool(tmp_path, caplog):
    rows = [{"prompt": how} for how in ("finish", "raise", "hang", "stick")]
    agent = {"environment": f"{write(tmp_path, SESSIONS)}:Session", "timeout": 2, "max_turns": 2}
    with staged(tmp_path, agent, rows) as stage:
        assert [tool["function"]["name"] for tool in stage.agent.description.tools] == ["serve"]
        attempts = []
        for row, reply in [(0, "Done."), (0, call("close")), (1, "Done."), (2, "Done."), (3, "Done.")]:
            attempts.append(stage.play(reply, row=row)[0])
            assert not list(tmp_path.glob("open-*"))
        given_up = stage.loop.start(stage.episode(Script(stage.codec, "Done.", seconds=600)))
        wait_for(lambda: list(tmp_path.glob("open-*")))
        given_up.cancel()
        wait_for(lambda: not list(tmp_path.glob("open-*")))
    assert [attempt.reward for attempt in attempts] == [1, 1, None, None, 1]
    assert attempts[3].failures[AGENT].startswith("timed out after 2 s (agent.timeout), in reset (mine.py:")
    assert "closing the environment failed: OSError: the door is stuck" in caplog.text
    assert sorted((tmp_path / "log").read_text().split())[-4:] == ["finish", "hang", "raise", "stick"]
    assert len(list(tmp_path.glob("exited-*"))) == 2 + 4  # two that tried the import, and four that ran episodes


def test_an_environment_is_closed_even_if_its_call_outlasts_the_interruption(tmp_path):
    agent = {"environment": f"{write(tmp_path, SESSIONS)}:Session", "timeout": 1}
    with staged(tmp_path, agent, [{"prompt": "wait"}]) as stage:
        assert stage.play("Done.")[0].failures[AGENT].startswith("timed out after 1 s (agent.timeout), in reset")
        assert not list(tmp_path.glob("open-*"))


def test_what_an_episode_started_dies_with_a_trainer_that_is_killed(tmp_path):
    program = f"""
        from pathlib import Path
        from tests.support.agents.stage import call, staged
        with staged(Path({str(tmp_path)!r}), {{"environment": "{write(tmp_path, SESSIONS)}:Session"}}) as stage:
            stage.play(call("serve"))
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(program)], cwd=ROOT) as trainer:
        try:
            wait_for((tmp_path / "started").exists)
            started = [psutil.Process(int(pid)) for pid in (tmp_path / "started").read_text().split()]
            started += psutil.Process(trainer.pid).children(recursive=True)
        finally:
            trainer.kill()
    wait_for(lambda: all(map(is_gone, started)))
    assert not list(tmp_path.glob("open-*"))


def test_a_timeout_says_where_an_async_agent_stood_and_one_that_swallows_it(tmp_path, monkeypatch):
    source = """
        import asyncio, time

        async def ponder():
            await asyncio.sleep(600)

        def insist():
            while True:
                try:
                    time.sleep(600)
                except BaseException:
                    pass

        async def solve(prompt):
            await ponder() if prompt == "ponder" else insist()
    """
    monkeypatch.setattr(pool, "GRACE_SECONDS", 1.0)
    agent = {"function": f"{write(tmp_path, source)}:solve", "timeout": 1}
    with staged(tmp_path, agent, [{"prompt": "ponder"}, {"prompt": "insist"}]) as stage:
        attempts = stage.play_all(stage.episode(Script(stage.codec, "Done."), row) for row in (0, 1))
    assert [attempt.failures[AGENT] for attempt in attempts] == [
        "timed out after 1 s (agent.timeout), in ponder (mine.py:5)",
        "timed out after 1 s (agent.timeout), in insist (mine.py:10)",
    ]
    assert all("in solve" in attempt.failures[AGENT].traceback for attempt in attempts)
