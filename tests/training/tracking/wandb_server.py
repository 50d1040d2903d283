"""As much of a W&B server, on loopback, as the real client needs to start, feed and end a run."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status = 200  # of every answer; None never answers
        self.runs = set()
        self.history = []
        self.summary = {}
        self.exit_codes = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on a server that fails, and the tests kill some."""

    def graphql(self, query, variables):
        if "upsertBucket" in query:
            self.runs.add(name := variables.get("name") or variables["id"])
            return {"upsertBucket": {"bucket": self._run(name), "inserted": True}}
        if "RunResumeStatus" in query:
            name = variables["name"]
            return {"model": {"bucket": self._run(name) if name in self.runs else None}}
        if "createArtifact(" in query:  # one that is already there needs no upload
            return {"createArtifact": {"artifact": {"id": "1", "state": "COMMITTED"}}}
        if "createRunFiles(" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/file"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "team", "username": "user"}}
        return {"project": None}

    def stream(self, body):
        for name, file in body.get("files", {}).items():
            lines = [json.loads(line) for line in file["content"] if line.startswith("{")]
            if name == "wandb-history.jsonl":
                self.history[file["offset"] : file["offset"] + len(lines)] = lines
            elif name == "wandb-summary.json":
                self.summary = lines[-1]
        if body.get("complete"):
            self.exit_codes.append(body["exitcode"])

    def _run(self, name):
        return {
            "id": name,
            "name": name,
            "displayName": name,
            "project": {"id": "1", "name": "pipeloom", "entity": {"id": "1", "name": "team"}},
            "config": "{}",
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": json.dumps(self.summary),
            "historyLineCount": len(self.history),
            "historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, answer = self.server.status, {}
        if status is None:
            self.server.closing.wait()
            return
        if status == 200 and self.path == "/graphql":
            request = json.loads(body)
            answer = {"data": self.server.graphql(request["query"], request.get("variables"))}
        elif status == 200 and self.path.endswith("/file_stream"):
            self.server.stream(json.loads(body))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_PUT = do_POST

    def log_message(self, *arguments):
        pass
