"""As much of the Hugging Face Hub, on loopback, as its real client needs to download a model."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "made-up/model"
DROP = "drop"  # hang up without an answer
CUT = "cut"  # hang up in the middle of the file


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.requests = []  # (method, file)
        self.fault = lambda method, file: None  # or a status, DROP or CUT
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def push(self, folder, *refs):
        """Make the folder's files the newest commit, and return its hash."""
        commit = hashlib.sha1(bytes([len(self.commits)])).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.refs |= dict.fromkeys(("main", commit, *refs), commit)
        return commit

    def fail(self, file, fault, method="HEAD", times=1000):
        faults = iter([fault] * times)
        self.fault = lambda *asked: next(faults, None) if asked == (method, file) else None

    def downloaded(self):
        return {file for method, file in self.requests if method == "GET"}

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if asked := re.fullmatch(f"/{NAME}/resolve/([^/]+)/(.+)", path):
            self._file(*map(unquote, asked.groups()))
        elif asked := re.fullmatch(f"/api/models/{NAME}/(revision|tree)/([^/]+)", path):
            self._describe(asked[1], self.server.refs[unquote(asked[2])])
        else:
            self._answer(401, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def _file(self, revision, name):
        self.server.requests.append((self.command, name))
        commit, fault = self.server.refs.get(revision), self.server.fault(self.command, name)
        if fault == DROP:
            return
        if isinstance(fault, int):
            self._answer(fault, {})
        elif not commit:
            self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif (content := self.server.commits[commit].get(name)) is None:
            self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(content)}"'}
            self._answer(200, headers, content, cut=fault == CUT)

    def _describe(self, kind, commit):
        files = self.server.commits[commit]
        model = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": _digest(content)}
            for name, content in files.items()
        ]
        self._answer(200, {}, json.dumps(tree if kind == "tree" else model).encode())

    def _answer(self, status, headers, content=b"", cut=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if cut else content)

    def log_message(self, *arguments):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()
