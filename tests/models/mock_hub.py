"""The Hugging Face hub's routes for one repository, on a loopback port."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote

REPOSITORY = "owner/model"


def commit_of(revision: str) -> str:
    return hashlib.sha1(revision.encode()).hexdigest()


class MockHub(ThreadingHTTPServer):
    """`revisions` has each one's files by name. The next `failures` requests get a 503."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions: dict[str, dict[str, bytes]] = {}
        self.failures = 0
        self.requests, self.downloads, self.tokens = [], [], set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self._answer(self.server)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, hub: MockHub):
        hub.requests.append(self.path)
        hub.tokens.add(self.headers["Authorization"])
        if hub.failures:
            hub.failures -= 1
            return 503, {}, b""
        route = rf"/(?:api/models/{REPOSITORY}/revision|{REPOSITORY}/resolve)/([^/]+)(?:/(.+))?"
        found = re.fullmatch(route, self.path)
        for revision, files in hub.revisions.items():
            commit = commit_of(revision)
            if not found or unquote(found[1]) not in (revision, commit):
                continue
            if not (name := found[2]):
                listing = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
                return 200, {}, json.dumps(listing).encode()
            if name in files:
                hub.downloads += [name] * (self.command == "GET")
                etag = hashlib.sha256(files[name]).hexdigest()
                return 200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name]
        return 404, {}, b""

    def log_message(self, *_):
        pass
