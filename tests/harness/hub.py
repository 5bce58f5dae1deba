"""A stand-in for the Hugging Face Hub on loopback, with just the endpoints that a kernel download uses."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = hashlib.sha1(b"the only commit").hexdigest()


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _tree(files, folder, recursive):
    prefix = f"{folder}/" if folder else ""
    entries = {}
    for path in (path for path in files if path.startswith(prefix)):
        child, slash, _ = path.removeprefix(prefix).partition("/")
        if recursive or not slash:
            entries[path] = {"type": "file", "path": path, "size": len(files[path]), "oid": _blob_id(files[path])}
        else:
            entries[child] = {"type": "directory", "path": prefix + child, "oid": COMMIT}
    return list(entries.values())


def _answer(repos, url):
    path = unquote(url.path)
    if (match := re.fullmatch(r"/api/kernels/([^/]+/[^/]+)/refs", path)) and match[1] in repos:
        branch = {"name": "v1", "ref": "refs/heads/v1", "targetCommit": COMMIT}
        return json.dumps({"branches": [branch], "tags": [], "converts": []}).encode()
    if (match := re.fullmatch(rf"/api/kernels/([^/]+/[^/]+)/tree/{COMMIT}/?(.*)", path)) and match[1] in repos:
        return json.dumps(_tree(repos[match[1]], match[2], "recursive=true" in url.query.lower())).encode()
    if match := re.fullmatch(rf"/kernels/([^/]+/[^/]+)/resolve/{COMMIT}/(.+)", path):
        return repos.get(match[1], {}).get(match[2])
    return None


@contextmanager
def stand_in_hub(repos):
    """Serve `{repo_id: {path: content}}` as branch v1. Yields the endpoint and the list of paths requested."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            requests.append(self.path)
            body = _answer(repos, urlsplit(self.path))
            self.send_response(404 if body is None else 200)
            if body is None:
                body = b""
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("ETag", f'"{_blob_id(body)}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def log_message(self, *_):
            """Requests are recorded instead."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
