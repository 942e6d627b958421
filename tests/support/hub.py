"""A stand-in for the Hub's write API, on loopback. It knows the requests that huggingface_hub makes for a commit."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_standin"
OWNER = "someone"


class Hub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Requests)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.created = []  # The requests to create a repository.
        self.branches = {}  # For each "OWNER/NAME@BRANCH", its files' contents.
        self.large_files = {}  # By their SHA-256.
        self.refuses_commits = False


class _Requests(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self._answer(unquote(urlsplit(self.path).path).strip("/").split("/"), body)
        text = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_PUT = do_POST

    def _answer(self, path, body):
        hub = self.server
        if path[0] == "storage":
            hub.large_files[path[1]] = body
            return 200, {}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid username or password."}
        match path:
            case ["api", "repos", "create"]:
                hub.created.append(request := json.loads(body))
                return 200, {"url": f"{hub.address}/{request['organization'] or OWNER}/{request['name']}"}
            case ["api", "validate-yaml"] | ["api", "models", _, _, "branch", _]:
                return 200, {}
            case ["api", "models", owner, name, "tree", branch]:
                if (files := hub.branches.get(f"{owner}/{name}@{branch}")) is None:
                    return 404, {"error": "No commit yet."}
                return 200, [{"type": "file", "path": each, "size": len(files[each]), "oid": "0"} for each in files]
            case ["api", "models", _, _, "preupload", _]:
                paths = [each["path"] for each in json.loads(body)["files"]]
                modes = {each: "lfs" if each.endswith(".safetensors") else "regular" for each in paths}
                return 200, {
                    "files": [{"path": each, "uploadMode": modes[each], "shouldIgnore": False} for each in paths]
                }
            case [_, _, "info", "lfs", "objects", "batch"]:
                objects = json.loads(body)["objects"]
                for each in objects:
                    each["actions"] = {"upload": {"href": f"{hub.address}/storage/{each['oid']}"}}
                return 200, {"transfer": "basic", "objects": objects}
            case ["api", "models", owner, name, "commit", branch]:
                if hub.refuses_commits:
                    return 403, {"error": "The storage quota is used up."}
                self._commit(hub.branches.setdefault(f"{owner}/{name}@{branch}", {}), body)
                return 200, {"commitUrl": f"{hub.address}/{owner}/{name}/commit/0", "commitOid": "0"}
        return 404, {"error": "Unknown request."}

    def _commit(self, files, body):
        for line in map(json.loads, body.splitlines()):
            kind, change = line["key"], line["value"]
            if kind == "file":
                files[change["path"]] = base64.b64decode(change["content"])
            elif kind == "lfsFile":
                files[change["path"]] = self.server.large_files[change["oid"]]
            elif kind == "deletedFile":
                del files[change["path"]]


@contextmanager
def stand_in_hub(monkeypatch):
    """While it runs, huggingface_hub sends its requests here and nowhere else."""
    from huggingface_hub import constants

    with Hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.address)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", hub.address)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
