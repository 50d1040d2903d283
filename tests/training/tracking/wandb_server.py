"""As much of a W&B server, on loopback, as the real client needs to start, feed and end a run."""

import gzip
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

DROP = "drop"  # as a status: hang up without an answer


class WandbServer(ThreadingHTTPServer):
    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.status = 200  # of every answer; None never answers
        self.first = {"GET": [], "POST": [], "PUT": []}  # statuses that come before that one
        self.stopped = False  # the Stop button
        self.sweep, self.trials = None, []  # its config, and the commands for its agent
        self.upserts = []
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
        if "SweepWithRuns" in query:
            return {"project": {"sweep": {"config": self.sweep, "runs": {"edges": []}}}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "1"}}}
        if "agentHeartbeat" in query:
            trials, self.trials = self.trials, []
            return {"agentHeartbeat": {"agent": {"id": "1"}, "commands": json.dumps(trials)}}
        if "upsertBucket" in query:
            self.upserts.append(variables)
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
        if "ServerFeaturesQuery" in query:  # unanswered, it is asked again, and blocks in an outage
            return {"serverInfo": {"features": []}}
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
        first = self.server.first[self.command]
        status, answer = first.pop(0) if first else self.server.status, {}
        if status == DROP:
            return
        if status is None:
            self.server.closing.wait()
            return
        path = urlsplit(self.path).path  # a proxy is given the whole address
        if status == 200 and self.command == "GET":
            status = 405
        elif status == 200 and path == "/graphql":
            request = json.loads(body)
            answer = {"data": self.server.graphql(request["query"], request.get("variables"))}
        elif status == 200 and path.endswith("/file_stream"):
            self.server.stream(json.loads(body))
            answer = {"stopped": self.server.stopped}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_PUT = do_POST

    def log_message(self, *arguments):
        pass
