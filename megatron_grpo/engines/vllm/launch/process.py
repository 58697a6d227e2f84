"""A server that this process started, and its log."""

import logging
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from megatron_grpo.engines.vllm.launch import supervisor
from megatron_grpo.engines.vllm.launch.command import ServerSpec
from megatron_grpo.errors import InputError, writing
from megatron_grpo.parallel.environment import is_loopback

logger = logging.getLogger(__name__)

_TAIL_LINES = 30
_EXCEPTION = re.compile(r"(?:^|\] |\) )([\w.]+(?:Error|Exception): .*)")


class ServerProcess:
    """A server that ends with this process at the latest. Without a `log`, it writes to our own output."""

    def __init__(self, spec: ServerSpec, log: Path | None, port: int = 0) -> None:
        self._spec, self._log, self._port = spec, log, port
        self._start()

    def restart(self) -> None:
        """Stop the server, and start it again at the same URL."""
        self.stop()
        self._start()

    def _start(self) -> None:
        spec, log, host = self._spec, self._log, self._spec.settings.host
        with _bind(host, self._port) as reservation:
            port = reservation.getsockname()[1]
            command, environment = spec.command(port), spec.environment()
            # vLLM binds only after its imports. Keeping the port bound until then stops others from being given it.
            self._reservation = reservation.dup()
        self._host, self._port = host, port
        self.url = server_url(host, port, "::1" if ":" in host else "127.0.0.1")
        if not is_loopback(host):
            logger.warning("vLLM has no authentication: anyone who can reach port %d on %s controls it", port, host)
        output = None
        if log:
            with writing(log):
                log.parent.mkdir(parents=True, exist_ok=True)
                output = log.open("ab", buffering=0)  # a resumed run keeps the log of the one that failed
                output.write(f"$ {shlex.join(command)}\n".encode())
        self._supervisor = subprocess.Popen(
            [sys.executable, "-I", supervisor.__file__, str(os.getpid()), *command],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        if output:
            output.close()

    @property
    def running(self) -> bool:
        return self._supervisor.poll() is None

    def url_from_elsewhere(self, machine: str) -> str:
        """The URL for other nodes, which know this one as `machine`."""
        return server_url(self._host, self._port, machine)

    def ask_to_stop(self) -> None:
        self._supervisor.terminate()

    def stop(self) -> None:
        self.ask_to_stop()
        with suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(supervisor.GRACE_SECONDS + 2)
        if self._reservation.fileno() >= 0:  # only once: the group's number may later be another's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._supervisor.pid, signal.SIGKILL)
            self._supervisor.wait()
            self._reservation.close()


def server_url(host: str, port: int, wildcard: str) -> str:
    """`wildcard` stands in for a host that means every address."""
    name = wildcard if host in ("0.0.0.0", "::") else host
    return f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"


def log_tail(log: Path) -> str:
    """The end of the last start's log, for an error message. Empty if this node cannot read it."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 2**24))
            lines = file.read().decode(errors="replace").rpartition("\n$ ")[2].splitlines()
    except OSError:
        return ""
    # When the engine fails, a traceback for each request in flight follows, and pushes the cause out of the tail.
    found = (_EXCEPTION.search(line) for line in lines[:-_TAIL_LINES])
    causes = list(dict.fromkeys(match[1] for match in found if match))[-4:]
    shown = [*causes, "...", *lines[-_TAIL_LINES:]] if causes else lines[-_TAIL_LINES:]
    return f"\nThe end of {log}:\n" + "\n".join(f"  {line[:500]}" for line in shown)


def _bind(host: str, port: int) -> socket.socket:
    reservation = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reservation.bind((host, port))
    except (OSError, OverflowError) as error:
        reservation.close()
        raise InputError(f"a vLLM server cannot bind to vllm.host {host}, port {port}: {error}") from None
    return reservation
