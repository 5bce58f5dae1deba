"""A stand-in for the Hugging Face Hub on loopback, with just the endpoints that publishing and downloading use."""

import base64
import hashlib
import json
import os
import re
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_stand_in"


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Refusal(Exception):
    """Holds a status and an error code."""


@dataclass
class Fault:
    status: int | None  # None closes the connection with no answer
    headers: dict = field(default_factory=dict)
    after_acting: bool = False


class Hub:
    def __init__(self):
        self.endpoint = None
        self.branches = {}  # repository -> branch -> commit
        self.commits = {}  # commit -> path -> content
        self.requests = []  # (method, path)
        self.private = set()
        # Commits to these paths fail, as if the upload had been cut off.
        self.interrupted = set()
        self.may_create = True
        # Called with a request's method and path, and how often it came before. It may give a `Fault`.
        self.fault = lambda method, path, earlier: None

    def files(self, repo, revision):
        if repo not in self.branches:
            raise Refusal(404, "RepoNotFound")
        return self.commits[self._commit_of(repo, revision)]

    def commit(self, repo, branch, files):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.branches.setdefault(repo, {})[branch] = commit
        return commit

    def environment(self, home):
        """For a process that knows no other Hub, cache, token or local build."""
        prefixes = ("HF_", "HUGGINGFACE_", "KERNELS_", "LOCAL_KERNELS")
        kept = {k: v for k, v in os.environ.items() if not k.startswith(prefixes) and "proxy" not in k.lower()}
        return kept | {"HF_ENDPOINT": self.endpoint, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}

    def _commit_of(self, repo, revision):
        commit = self.branches[repo].get(unquote(revision), revision)
        if commit not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return commit

    def get(self, path, query):
        """A body, and the commit that it comes from."""
        if match := re.fullmatch(r"/kernels/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            if (name := unquote(match[3])) in (files := self.files(match[1], match[2])):
                return files[name], self._commit_of(match[1], match[2])
        elif match := re.fullmatch(r"/api/kernels/([^/]+/[^/]+)/refs", path):
            self.files(match[1], "main")
            heads = self.branches[match[1]].items()
            branches = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit} for name, commit in heads]
            return {"branches": branches, "tags": [], "converts": []}, ""
        elif match := re.fullmatch(r"/api/kernels/([^/]+/[^/]+)/tree/([^/]+)/?(.*)", path):
            return _tree(self.files(match[1], match[2]), unquote(match[3]), "recursive=true" in query.lower()), ""
        elif match := re.fullmatch(r"/api/kernels/([^/]+/[^/]+)", path):
            self.files(match[1], "main")
            return {"id": match[1], "private": match[1] in self.private}, ""
        raise Refusal(404, "EntryNotFound")

    def delete(self, path, _):
        repo, branch = re.fullmatch(r"/api/kernels/([^/]+/[^/]+)/branch/([^/]+)", path).groups()
        self._commit_of(repo, branch)
        del self.branches[repo][unquote(branch)]
        return {}

    def post(self, path, body):
        if path == "/api/validate-yaml":
            return {"errors": [], "warnings": []}
        if path == "/api/repos/create":
            request = json.loads(body)
            assert request["type"] == "kernel"
            repo = f"{request['organization']}/{request['name']}"
            if not self.may_create:
                raise Refusal(403, "Forbidden")
            if repo not in self.branches:
                self.commit(repo, "main", {".gitattributes": b""})
                if request.get("private") or request.get("visibility") == "private":
                    self.private.add(repo)
            return {"url": f"{self.endpoint}/kernels/{repo}"}
        repo, action, branch = re.fullmatch(r"/api/kernels/([^/]+/[^/]+)/(\w+)/([^/]+)", path).groups()
        branch = unquote(branch)
        if action == "branch":
            if branch in self.branches[repo]:
                raise Refusal(409, "BranchExists")
            self.branches[repo][branch] = self._commit_of(repo, json.loads(body).get("startingPoint", "main"))
            return {}
        files = dict(self.files(repo, branch))
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]}
        if path in self.interrupted:
            raise Refusal(400, "Interrupted")
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile" and files.pop(line["value"]["path"], None) is None:
                raise Refusal(404, "EntryNotFound")
        commit = self.commit(repo, branch, files)
        return {"commitUrl": f"{self.endpoint}/kernels/{repo}/commit/{commit}", "commitOid": commit}


def _tree(files, folder, recursive):
    prefix = f"{folder}/" if folder else ""
    entries = {}
    for path in (path for path in files if path.startswith(prefix)):
        child, slash, _ = path.removeprefix(prefix).partition("/")
        if recursive or not slash:
            entries[path] = {"type": "file", "path": path, "size": len(files[path]), "oid": _blob_id(files[path])}
        else:
            entries[child] = {"type": "directory", "path": prefix + child, "oid": "0" * 40}
    return list(entries.values())


@contextmanager
def stand_in_hub():
    hub, seen = Hub(), Counter()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            url = urlsplit(self.path)
            path, status, headers, answer = url.path, 200, {}, {}
            hub.requests.append((self.command, path))
            request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = hub.fault(self.command, path, seen[self.command, path])
            seen[self.command, path] += 1
            try:
                if not fault or fault.after_acting:
                    answer, headers["X-Repo-Commit"] = self.act(url, request)
            except Refusal as refusal:
                status, headers["X-Error-Code"] = refusal.args
                answer = {"error": headers["X-Error-Code"]}
            if fault:
                status, headers, answer = fault.status, fault.headers, {"error": "Try later"}
            if status is None:
                return
            body = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
            self.send_response(status)
            for name, value in {**headers, "ETag": f'"{_blob_id(body)}"', "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def act(self, url, request):
            if self.command not in ("POST", "DELETE"):
                return hub.get(url.path, url.query)
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                raise Refusal(401, "Unauthorized")
            return getattr(hub, self.command.lower())(url.path, request), ""

        do_GET = do_HEAD = do_POST = do_DELETE = respond

        def log_message(self, *_):
            """Requests are recorded instead."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub.endpoint = f"http://127.0.0.1:{server.server_port}"
        try:
            yield hub
        finally:
            server.shutdown()
