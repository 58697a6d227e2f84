"""What a program can see and use. Each of these would be harmless if its limit failed."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from megatron_grpo.config.sections.rewards import RewardConfig
from megatron_grpo.errors import InputError
from megatron_grpo.rewards.code.inside.limits import PROCESSES, Job
from megatron_grpo.rewards.code.sandbox import close_idle_sandboxes, require_sandbox, run_program
from tests.support.rewards.scoring import start
from tests.support.runs import is_gone, wait_for


def run(source, seconds=30, memory_mib=256):
    return run_program(Job(seconds, memory_mib, shows_errors=True), source)


def sandboxed(parent=None):
    """The supervisors and programs under a process."""
    found = []
    for each in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [each] * (each.name() != "bwrap" and "/sandbox" in each.cmdline())
    return found


@pytest.fixture
def fresh():
    close_idle_sandboxes()


def test_it_cannot_reach_a_listener_of_this_machine():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert run(f"import socket; socket.create_connection({server.getsockname()})").failure == "exit code 1"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_it_sees_no_file_variable_or_process_of_the_users(fresh, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("hidden")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("A_TOKEN", "hidden")
    paths = [str(secret), secret.name, __file__]
    result = run(
        f"import os; print(any(map(os.path.exists, {paths})), 'A_TOKEN' in open('/proc/self/environ').read(),"
        "sum(map(str.isdigit, os.listdir('/proc'))))"
    )
    assert result.output == "False False 2\n"  # itself and the supervisor


def test_it_can_write_only_to_its_own_tmp():
    walk = """
import os, sys
folders = ['/', '/dev', '/etc', '/usr/lib', '/sandbox/inside', '/tmp', *sys.path]
print({folder for folder in folders if os.access(folder, os.W_OK)})
"""
    assert run(walk).output == "{'/tmp'}\n"


def test_nothing_of_a_program_is_left_for_the_next(fresh):
    leaves = "import os, time\nif not os.fork(): os.setsid(); time.sleep(60)"
    looks = "import os; print(os.listdir('/tmp'), sum(map(str.isdigit, os.listdir('/proc'))))"
    assert run(leaves).failure is None
    (supervisor,) = sandboxed()
    assert (run(looks).output, sandboxed()) == ("[] 2\n", [supervisor])
    assert run("open('/dev/shm/note', 'w')").failure is None
    assert run(looks).output == "[] 2\n"


def test_it_can_neither_harm_the_supervisor_nor_keep_things_in_the_kernel(fresh):
    tries = """
import ctypes, os, resource, signal
for number in (signal.SIGINT, signal.SIGSTOP, signal.SIGKILL):
    os.kill(1, number)
for each in ("resource.prlimit(1, resource.RLIMIT_NOFILE, (9, 9))", "os.setpriority(0, 1, 9)", "open('/proc/1/mem')"):
    try: print(eval(each))
    except PermissionError: pass
libc = ctypes.CDLL(None)
print(libc.shmget(0, 4096, 0o600), libc.memfd_create(b"a", 0), libc.unshare(0x10000000))
"""
    assert run(tries) == (None, "-1 -1 -1\n", ())


@pytest.mark.parametrize(
    ("source", "failure"),
    [
        ("bytearray(300 << 20)", "exit code 1"),
        ("import os, time; os.fork(); os.fork(); a = b'a' * (30 << 20); time.sleep(20)", "used over 100 MiB of memory"),
        (
            "import time\nfor n in range(12): open(str(n), 'wb').write(bytes(10 << 20))\ntime.sleep(20)",
            "used over 100 MiB of memory",
        ),
        ("open('a', 'wb').write(bytes(20 << 20))", "exit code 1"),
        ("for _ in range(20):\n try: print('a' * (1 << 20))\n except OSError: pass", "printed over 16 MiB"),
    ],
)
def test_memory_files_and_output_are_limited(source, failure):
    assert run(source, memory_mib=100).failure == failure


def test_time_is_limited_and_earlier_output_is_kept():
    assert run("import time; print('so far'); time.sleep(60)", seconds=0.5) == ("timed out after 0.5 s", "so far\n", ())


def test_processes_are_limited_for_root_too():
    counts = f"""
import subprocess
started = []
try:
    while len(started) < {2 * PROCESSES}: started.append(subprocess.Popen(['sleep', '20']))
except BlockingIOError: print(len(started))
"""
    assert int(run(counts, memory_mib=1024).output) == PROCESSES - 2


def test_a_program_may_use_processes_and_threads():
    uses = """
import asyncio, multiprocessing, subprocess, sys
with multiprocessing.get_context("fork").Pool(2) as pool: print(pool.map(abs, [-1]), asyncio.run(asyncio.sleep(0)))
subprocess.run([sys.executable, "-c", "print(2)"])
"""
    assert run(uses, memory_mib=1024) == (None, "[1] None\n2\n", ())


def test_a_sandbox_that_was_killed_while_idle_is_replaced(fresh):
    run("")
    (supervisor,) = sandboxed()
    supervisor.kill()
    assert run("print(1)") == (None, "1\n", ())


def test_a_program_ends_when_its_caller_is_killed():
    call = "from megatron_grpo.rewards import unit_tests as f; f(['```\\nimport os, time; os.fork(); time.sleep(60)'], "
    with subprocess.Popen([sys.executable, "-c", call + "timeout=60, inputs=[''], outputs=['1'])"]) as caller:
        try:
            wait_for(lambda: len(sandboxed(caller.pid)) == 3, 60)  # the supervisor, the program and its child
            processes = psutil.Process(caller.pid).children(recursive=True)
        finally:
            caller.kill()
    wait_for(lambda: all(map(is_gone, processes)), 20)


def test_a_bubblewrap_that_cannot_isolate_is_refused_with_its_reason(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(InputError, match=r"No permissions to create new namespace.*apt install bubblewrap"):
        require_sandbox()


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_without_bubblewrap_the_rewards_do_not_load(is_wrapped, tmp_path, monkeypatch):
    wrapper = Path(tmp_path, "mine.py")
    wrapper.write_text("from megatron_grpo.rewards import unit_tests\ndef f(**row): return unit_tests(**row)")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"rewards.0: .*bwrap is not on the PATH.*apt install bubblewrap"):
        start(RewardConfig(function=f"{wrapper}:f" if is_wrapped else "unit_tests"))
