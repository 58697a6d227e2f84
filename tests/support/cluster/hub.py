"""As much of the Hugging Face hub as downloading takes, on loopback. FOLDER holds models/ and datasets/.

python -m tests.support.cluster.hub FOLDER PORT
"""

import hashlib
import json
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
MISSING = "d" * 40  # as a mirror may, it names this as a model's `main`, and has only the older one
FILE = re.compile(r"/(?:(datasets)/)?([^/]+/[^/]+)/resolve/[^/]+/(.+)")
API = re.compile(r"/api/(models|datasets)/([^/]+/[^/]+)(?:/(revision|tree)/[^/]+)?")


def digest(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        root, route = Path(sys.argv[1]), unquote(urlsplit(self.path).path).rstrip("/")
        if MISSING in route:
            self.answer(404, b"{}")
        elif (match := FILE.fullmatch(route)) and (
            path := root / (match[1] or "models") / match[2] / match[3]
        ).is_file():
            self.answer(200, path.read_bytes(), ETag=digest(path))
        elif (match := API.fullmatch(route)) and (files := list((root / match[1] / match[2]).glob("*"))):
            tree = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": digest(f)} for f in files]
            commit = MISSING if match[1] == "models" and COMMIT not in route else COMMIT
            info = {"id": match[2], "sha": commit, "siblings": [{"rfilename": f.name} for f in files]}
            self.answer(200, json.dumps(tree if match[3] == "tree" else info).encode())
        else:
            self.answer(404, b"{}", **{"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Hub)
    print("ready", flush=True)
    server.serve_forever()
