"""Run a server, and end its whole process group when the server or the parent ends, even by SIGKILL.

    python -I supervisor.py PARENT_PID COMMAND...

A parent-death signal would reach only vLLM's first process, and leave its workers holding their GPUs. This runs as a
script that leads a session of its own, and uses only the standard library.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

GRACE_SECONDS = 5.0


def main(parent: int, command: list[str]) -> None:
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: stops.append(number))
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error}")
    try:
        while server.poll() is None and not stops and os.getppid() == parent:
            time.sleep(0.1)
        if (status := server.poll()) is not None:
            end = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
            print(f"vLLM {end}", flush=True)
        # Ask first, so that vLLM removes its shared memory and sockets.
        os.killpg(os.getpid(), signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            server.wait(GRACE_SECONDS)
        time.sleep(0.2)  # multiprocessing's resource tracker cleans up after the others have gone
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
