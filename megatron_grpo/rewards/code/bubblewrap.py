"""Start the supervisor under bubblewrap, with a view of nothing but Python and the system's libraries."""

import ctypes
import json
import os
import platform
import shutil
import site
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from megatron_grpo.errors import InputError
from megatron_grpo.rewards.code.syscalls import MACHINES, seccomp_filter

# Not all of /usr: /usr/src and /usr/local often hold a project.
_SYSTEM = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/share/zoneinfo")
_LOADER = ("/etc/ld.so.cache", "/etc/alternatives")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_LINKS = {
    "/dev/shm": "/tmp",
    "/dev/fd": "/proc/self/fd",
    **{f"/dev/{name}": f"/proc/self/fd/{number}" for number, name in enumerate(("stdin", "stdout", "stderr"))},
}
_VARIABLES = {
    "PATH": "/python/bin:/usr/bin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "LD_LIBRARY_PATH": "/python/lib",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # so that a program gets the same reward each time
    "PYTHONINTMAXSTRDIGITS": "0",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    # Each thread and each arena takes address space, which is limited.
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
_MAIN = "import sys; sys.path += sys.argv[2:]; from inside.supervisor import serve; serve(int(sys.argv[1]))"


class NoSandboxError(InputError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"cannot isolate a model's code: {cause}. That needs Linux 5.14 or later, bubblewrap (`apt install "
            "bubblewrap`, `dnf install bubblewrap` or `conda install -c conda-forge bubblewrap`), and leave to "
            "create user namespaces: see docs/rewards.md#the-sandbox"
        )


def memory_file(content: bytes = b"") -> BinaryIO:
    # Through libc, as conda's Python may lack `os.memfd_create`.
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"sandbox", 1)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    file = open(descriptor, "w+b")  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def start_supervisor(control: int) -> subprocess.Popen[bytes]:
    """It serves the socket `control` until that closes. Its stderr is a pipe, which says why if it cannot start."""
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise NoSandboxError(f"this is {sys.platform} on {platform.machine()}, not Linux on {' or '.join(MACHINES)}")
    if not (bwrap := shutil.which("bwrap")):
        raise NoSandboxError("bwrap is not on the PATH")
    with ExitStack() as stack:
        rules = stack.enter_context(memory_file(seccomp_filter(platform.machine())))
        options = ["--unshare-all", "--unshare-user", "--as-pid-1", "--hostname", "sandbox", "--cap-drop", "ALL"]
        passed = {"--seccomp": rules}
        if is_root := os.getuid() == 0:
            # No limit on processes binds root, so the supervisor must be able to become another user.
            (info, passed["--info-fd"]), (passed["--userns-block-fd"], gate) = _pipe(stack), _pipe(stack)
            options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        options += [text for option, file in passed.items() for text in (option, str(file.fileno()))]
        packages = _package_folders()
        python = ["/python/bin/python", "-SPB", "-c", _MAIN, str(control), "/sandbox", *packages]
        process = subprocess.Popen(
            [bwrap, *options, *_mounts(packages), *python],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[control, *(file.fileno() for file in passed.values())],
            env=_VARIABLES,
            start_new_session=True,  # it has no terminal to type into
        )
        if is_root:
            passed["--info-fd"].close()
            with suppress(OSError, ValueError):  # bubblewrap then fails, and says why
                _map_all_users(json.load(info)["child-pid"])
            gate.close()
    return process


def _pipe(stack: ExitStack) -> tuple[BinaryIO, BinaryIO]:
    reader, writer = os.pipe()
    return stack.enter_context(open(reader, "rb")), stack.enter_context(open(writer, "wb"))


def _map_all_users(pid: int) -> None:
    for name in ("uid_map", "gid_map"):
        ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
        Path(f"/proc/{pid}", name).write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))


def _package_folders() -> dict[str, str]:
    """The folders of installed packages, by their places in the sandbox. Their .pth files are never read."""
    folders = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return {f"/packages/{n}": path for n, path in enumerate(filter(os.path.isdir, folders + site.getsitepackages()))}


def _mounts(packages: dict[str, str]) -> list[str]:
    """Python gets a place of its own, as its real one may be in the home folder or in /tmp."""
    sources = {
        **{path: path for path in _SYSTEM + _LOADER},
        **{f"/python/{name}": f"{sys.base_prefix}/{name}" for name in ("lib", "lib64")},
        "/python/bin/python": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
        "/sandbox/inside": str(Path(__file__).with_name("inside")),
        **packages,
    }
    parents = sorted({str(parent) for place in (*sources, *_DEVICES) for parent in Path(place).parents[:-1]})
    return [
        *(text for parent in parents for text in ("--dir", parent)),  # made unasked, they are their owner's alone
        *(text for place, source in sources.items() for text in ("--ro-bind-try", source, place)),
        *(text for device in _DEVICES for text in ("--dev-bind", device, device)),
        *(text for link, target in _LINKS.items() for text in ("--symlink", target, link)),
        *("--proc", "/proc", "--tmpfs", "/tmp", "--remount-ro", "/", "--chdir", "/tmp"),
    ]
