"""A stand-in for a stock vLLM 0.36 server, for faults that the real one cannot be made to show on demand.

Run as a script, it takes `vllm serve`'s arguments and has a worker process that ignores SIGTERM.
"""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

GENERATE = "/inference/v1/generate"


class FakeVllm(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, model, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.config = {
            "model_config": {
                "model": str(model),
                "hf_overrides": {},
                "dtype": "torch.float32",
                "max_model_len": 512,
                "logprobs_mode": "processed_logprobs",
                "enable_sleep_mode": False,
                "quantization": None,
                "config_format": "auto",
            },
            "aux_output_config": {"enable_return_routed_experts": False},
            "cache_config": {"cache_dtype": "auto"},
            "parallel_config": {"worker_extension_cls": "", "data_parallel_size": 1, "is_moe_model": False},
            "device_config": {"device": "cpu"},
        }
        self.label = "default"
        self.tokens = 0
        self.calls = []  # the path of every POST but those to GENERATE
        self.requests = []
        self.routes = {}  # path: a function from the body to (status, body), or to None to drop the connection
        self.closing = threading.Event()
        self.connections = []  # of every request

    def completion(self, request, **changes):
        """The seed, and a stop token."""
        parameters = request["sampling_params"]
        ids = changes.get("token_ids", [parameters["seed"], parameters["stop_token_ids"][0]])
        choice = {
            "token_ids": ids,
            "logprobs": {"content": [{"logprob": -1.0}, {"logprob": 0.0}]},
            "finish_reason": "stop",
            "aux_objects": None,
            "weight_versions": [{"version": self.label, "start": 0, "end": len(ids)}],
        }
        return 200, {"choices": [choice | changes]}

    def hang(self, body):
        self.closing.wait()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # a cancelled request
            super().handle_error(request, client_address)

    def answer(self, method, target, body):
        path = target.partition("?")[0]
        if path == GENERATE and body:
            self.requests.append(body)
        elif method == "POST":
            self.calls.append(target)
        if path in self.routes:
            return self.routes[path](body)
        if path == GENERATE:
            return self.completion(body) if body else (405, {})
        if path == "/update_weight_version":
            self.label = body["new_version"]
        return 200, {
            "/version": {"version": "0.36.0"},
            "/server_info": {"vllm_config": self.config},
            "/metrics": f'vllm:generation_tokens_total{{engine="0"}} {self.tokens}\n',
        }.get(path, {"success": True})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.connections.append(self.connection)
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.answer(self.command, self.path, json.loads(content) if content else None)
        if answer is not None:
            status, body = answer
            self.send_response(status)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


def main(model, *flags):
    if "--fail" in flags:
        print("(EngineCore pid=1) ValueError: the root cause", *["EngineDeadError: see above"] * 10_000, sep="\n")
        sys.exit(3)
    stubborn = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
    worker = subprocess.Popen([sys.executable, "-S", "-c", stubborn])
    print(f"server {os.getpid()} worker {worker.pid}", flush=True)
    if "--never-ready" in flags:
        worker.wait()
    port = next(int(flag.partition("=")[2]) for flag in flags if flag.startswith("--port="))
    server = FakeVllm(model, port)
    for flag in flags:
        if flag.startswith("--deaths="):
            _die_on_cue(server, Path(flag.partition("=")[2]))
    server.serve_forever()


def _die_on_cue(server, folder):
    """Each file there holds a pattern. The first server to get a matching request removes the file, and dies."""
    answer, lock = server.answer, threading.Lock()

    def answer_or_die(method, target, body):
        with lock:
            print(request := f"{method} {target} at {server.label} {json.dumps(body)}", flush=True)
            for cue in sorted(folder.iterdir()):
                with suppress(FileNotFoundError):
                    if re.search(cue.read_text(), request):
                        cue.unlink()
                        os._exit(1)
        if target == GENERATE and body:
            parameters = body["sampling_params"]
            return server.completion(body, token_ids=[3 + parameters["seed"] % 200, parameters["stop_token_ids"][0]])
        return answer(method, target, body)

    server.answer = answer_or_die


if __name__ == "__main__":
    main(*sys.argv[2:])
