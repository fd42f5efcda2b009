"""As much of a wandb server as the real client needs to create, resume and fill a run."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}  # by id: the settings that the client has sent
        self.history = {}  # by id, then by the line number that the client gave
        self.summaries = {}
        self.exit_codes = []
        self.answers = threading.Event()  # cleared, it takes requests and never answers
        self.answers.set()
        self.refuses_rows = False

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request on purpose."""

    def rows(self, run_id):
        return [row for _, row in sorted(self.history.get(run_id, {}).items())]

    def graphql(self, query, variables):
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, {})
            run.update({key: value for key, value in variables.items() if value is not None})
            return {"upsertBucket": {"bucket": self._bucket(name), "inserted": True}}
        if "RunResumeStatus" in query:
            name = variables["name"]
            return {"model": {"bucket": self._bucket(name) if name in self.runs else None}}
        if "query Run(" in query:
            return {"project": {"run": self._bucket(variables["name"]) | {"state": "finished"}}}
        if "createRunFiles" in query:
            files = [{"name": f, "uploadUrl": f"{self.url}/upload"} for f in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "lab", "username": "lab", "flags": "{}"}}

    def _bucket(self, name):
        rows = self.rows(name)
        return {
            "id": name,
            "name": name,
            "displayName": name,
            "project": {"name": self.runs[name].get("project"), "entity": {"name": "lab"}},
            "config": self.runs[name].get("config", "{}"),
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": self.summaries.get(name, "{}"),
            "historyLineCount": len(rows),
            "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }

    def file_stream(self, name, body):
        if chunk := body.get("files", {}).get("wandb-history.jsonl"):
            for number, line in enumerate(chunk["content"], chunk["offset"]):
                self.history.setdefault(name, {})[number] = json.loads(line)
        if chunk := body.get("files", {}).get("wandb-summary.json"):
            self.summaries[name] = chunk["content"][-1]
        if body.get("complete"):
            self.exit_codes.append(body["exitcode"])


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.answers.wait()
        is_zipped = self.headers.get("Content-Encoding") == "gzip"
        status, reply = 200, {}
        if self.path.endswith(("/graphql", "/file_stream")):
            body = json.loads(gzip.decompress(data) if is_zipped else data)
            if self.path.endswith("/graphql"):
                reply = {"data": self.server.graphql(body["query"], body.get("variables"))}
            elif self.server.refuses_rows:
                status = 403
            else:
                self.server.file_stream(self.path.split("/")[-2], body)
        text = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
