"""Takes the place of `python` in a batch script, so that its rules can be tested in seconds.

It plays torchrun with the trainer's contract for stops, and `serve`. Other commands go to the real Python.
STAND_IN picks a behaviour: train, finish, fail, stall (it trains no step), die (it cannot save) or no-server.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path


def record(name, config, arguments):
    call = {"arguments": arguments, "node": os.environ["SLURMD_NODENAME"], "gpus": os.environ.get("SLURM_STEP_GPUS")}
    partial = config.with_name(f"{name}.partial")
    partial.write_text(json.dumps(call))
    partial.rename(config.with_name(f"{name}.call"))


def train(behaviour, output_dir):
    def write_status(**status):
        (output_dir / "run.json").write_text(json.dumps(status))

    status, stop_file = output_dir / "run.json", output_dir / "STOP"
    step = json.loads(status.read_text())["step"] if status.exists() else 0
    if behaviour == "finish":
        return write_status(state="finished", step=step + 1)
    signals = []
    signal.signal(signal.SIGTERM, signal.SIG_DFL if behaviour == "die" else lambda *_: signals.append("SIGTERM"))
    trained = behaviour != "stall" and not stop_file.exists()
    (output_dir / "training").touch()
    while (output_dir / "hold").exists() or not (signals or stop_file.exists()):
        time.sleep(0.1)
    if behaviour == "fail":
        sys.exit(1)
    stop_file.unlink(missing_ok=True)
    write_status(state="stopped", step=step + trained, reason=signals[0] if signals else "stop file")


def main(arguments):
    behaviour = os.environ.get("STAND_IN", "train")
    if arguments[:2] == ["-m", "torch.distributed.run"]:
        config, node = Path(arguments[arguments.index("train") + 1]), os.environ["PET_NODE_RANK"]
        record(f"torchrun-{node}", config, arguments)
        if node == "0":
            train(behaviour, config.parents[1])
    elif arguments[:3] == ["-m", "megatron_grpo", "serve"]:
        if behaviour == "no-server":
            sys.exit("no room for the model")
        record(f"serve-{os.getpid()}", Path(arguments[3]), arguments)
        signal.pause()
    else:
        os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
