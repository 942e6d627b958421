"""A stand-in for the Hub, on loopback. It knows huggingface_hub's requests to look at a repository and to commit."""

import base64
import hashlib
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
        self.public = set()  # Each as "OWNER/NAME".
        self.refuses_commits = False
        self.is_down = False
        self.on_large_file = lambda: None  # Called in the middle of an upload.

    def put(self, repository, files, public=False, branch="main"):
        self.branches.setdefault(f"{repository}@main", {})
        self.branches[f"{repository}@{branch}"] = dict(files)
        if public:
            self.public.add(repository)


def _commit_id(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


def _sibling(path, content):
    large = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "pointerSize": 130}
    return {"rfilename": path, "lfs": large if path.endswith((".safetensors", ".bin", ".gguf")) else None}


class _Requests(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self._answer(unquote(urlsplit(self.path).path).strip("/").split("/"), body)
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        if isinstance(answer, bytes):
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("X-Repo-Commit", self.path.split("/")[4])
        elif status == 404 and "code" in answer:
            self.send_header("X-Error-Code", answer["code"])
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST

    def _answer(self, path, body):
        hub = self.server
        if hub.is_down:
            return 503, {"error": "The Hub is down."}
        if path[0] == "storage":
            hub.on_large_file()
            hub.large_files[path[1]] = body
            return 200, {}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid username or password."}
        match path:
            case ["api", "whoami-v2"]:
                return 200, {"name": OWNER}
            case ["api", "repos", "create"]:
                return self._create(json.loads(body))
            case ["api", "validate-yaml"]:
                return 200, {}
            case ["api", "models", owner, name]:
                return self._describe(f"{owner}/{name}", "main")
            case ["api", "models", owner, name, "revision", branch]:
                return self._describe(f"{owner}/{name}", branch)
            case ["api", "models", owner, name, "branch", branch]:
                hub.branches.setdefault(f"{owner}/{name}@{branch}", dict(hub.branches[f"{owner}/{name}@main"]))
                return 200, {}
            case [_, _, "resolve", commit, *file]:
                return 200, next(files for files in hub.branches.values() if _commit_id(files) == commit)[
                    "/".join(file)
                ]
            case ["api", "models", owner, name, "tree", branch]:
                files = hub.branches[f"{owner}/{name}@{branch}"]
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
                files = hub.branches[f"{owner}/{name}@{branch}"]
                if json.loads(body.splitlines()[0])["value"].get("parentCommit") not in (None, _commit_id(files)):
                    return 412, {"error": "A commit has happened since."}
                self._commit(files, body)
                return 200, {"commitUrl": f"{hub.address}/{owner}/{name}/commit/0", "commitOid": "0"}
        return 404, {"error": "Unknown request."}

    def _create(self, request):
        """A repository that exists keeps its visibility."""
        hub, repository = self.server, f"{request['organization'] or OWNER}/{request['name']}"
        hub.created.append(request)
        exists = f"{repository}@main" in hub.branches
        if not exists:
            hub.put(repository, {}, public=not (request.get("private") or request.get("visibility") == "private"))
        return 409 if exists else 200, {"url": f"{hub.address}/{repository}"}

    def _describe(self, repository, branch):
        hub = self.server
        if (files := hub.branches.get(f"{repository}@{branch}")) is None:
            code = "RevisionNotFound" if f"{repository}@main" in hub.branches else "RepoNotFound"
            return 404, {"error": "Not found.", "code": code}
        siblings = [_sibling(path, content) for path, content in files.items()]
        private = repository not in hub.public
        return 200, {"id": repository, "private": private, "sha": _commit_id(files), "siblings": siblings}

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
        downloads = hub.address + "/{repo_id}/resolve/{revision}/{filename}"  # Built from the endpoint at import.
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", hub.address)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
