"""A loopback Hub for the real huggingface-hub client: accounts, commits, Git LFS uploads and ranged downloads.

It does not speak Xet, so the `hub` fixture turns that off in the client.
"""

import base64
import hashlib
import json
import re
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import transformers.utils.hub
from huggingface_hub import close_session, constants, hf_api
from huggingface_hub.utils import _auth, _http

USER, ORGANISATION = "alice", "acme"
TOKEN, READ_TOKEN = "hf_loopback_write_token", "hf_loopback_read_token"
ROLES = {TOKEN: "write", READ_TOKEN: "read"}
DROP, HANG = "drop", "hang"
LARGE = (".safetensors", ".bin", ".parquet", ".png", ".h5", ".onnx", ".gguf")
REPO = r"(?P<repo>[^/]+/[^/]+)"


class Refusal(Exception):
    def __init__(self, status, code="", message="Refused", **headers):
        headers |= {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        self.reply = status, {"error": message}, headers


def forbid(message):
    def refuse():
        raise Refusal(403, message=message)

    return refuse


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def git_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def files_in(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}


@dataclass
class Repo:
    private: bool = False
    gated: bool | str = False
    accepted: bool = False  # whether USER may pass the gate
    writers: tuple = (USER,)
    commits: dict = field(default_factory=dict)  # id: {name: content}, oldest first
    refs: dict = field(default_factory=dict)  # name: commit, for branches other than main

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        files = files_in(files) if isinstance(files, Path) else files
        sha = git_id(repr((list(self.commits), {name: sha256(content) for name, content in files.items()})).encode())
        self.commits[sha] = files
        return sha


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # a data set's key starts with "datasets/"
        self.blobs = {}  # large files, by SHA-256
        self.requests = []  # "METHOD /path"
        self.received = []  # request bodies
        self.served = []  # (file name, bytes sent)
        self.faults = []
        self.waits = []  # what the client would have slept between retries
        self.lock, self.closing = threading.Lock(), threading.Event()

    def add(self, name, files, **settings):
        self.repos[name] = Repo(**settings)
        self.repos[name].commit(files)
        return self.repos[name]

    def fail(self, pattern, how, times=sys.maxsize):
        """Meets requests that match "METHOD /path" with a status, DROP or HANG; a function is called first instead."""
        self.faults.append(SimpleNamespace(pattern=pattern, how=how, times=times))

    def fault(self, request):
        with self.lock:
            for fault in self.faults:
                if fault.times and re.search(fault.pattern, request):
                    fault.times -= 1
                    return fault.how

    def saw(self, pattern):
        return [request for request in self.requests if re.search(pattern, request)]

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a client may hang up
            super().handle_error(request, address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    ROUTES = (
        ("GET /api/whoami-v2", "whoami"),
        ("POST /api/repos/create", "create"),
        ("POST /api/validate-yaml", "validate"),
        (rf"GET /api/(?P<kind>models|datasets)/{REPO}(/revision/(?P<revision>[^/]+))?", "info"),
        (rf"GET /api/(?P<kind>models|datasets)/{REPO}/tree/(?P<revision>[^/]+)(/(?P<folder>.+))?", "tree"),
        (rf"GET /api/models/{REPO}/auth-check/write", "may_write"),
        (rf"POST /api/models/{REPO}/preupload/main", "preupload"),
        (rf"POST /{REPO}\.git/info/lfs/objects/batch", "batch"),
        (rf"PUT /api/models/{REPO}/settings", "settings"),
        (r"PUT /storage/(?P<oid>\w+)", "store"),
        (rf"POST /api/models/{REPO}/commit/main", "commit"),
        (r"(GET|HEAD) /storage/(?P<oid>\w+)/(?P<name>.+)", "blob"),
        (rf"(GET|HEAD) /((?P<kind>datasets)/)?{REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)", "resolve"),
    )

    def log_message(self, *_):
        pass

    def answer(self):
        hub, address = self.server, urlsplit(self.path)
        request = f"{self.command} {address.path}"
        hub.requests.append(request)
        self.query = parse_qs(address.query)
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        fault, length = hub.fault(request), int(self.headers.get("Content-Length", 0))
        if fault in (DROP, HANG):
            self.rfile.read(length // 2)
            hub.closing.wait(30 * (fault == HANG))
            self.close_connection = True
            return
        self.body = self.rfile.read(length)
        hub.received.append(self.body)
        try:
            if callable(fault):
                fault()
            elif fault:
                raise Refusal(fault)
            status, content, headers = self.route(request)
        except Refusal as refusal:
            status, content, headers = refusal.reply
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route(self, request):
        if self.token and self.token not in ROLES:
            raise Refusal(401, message="Invalid credentials in Authorization header")
        for pattern, method in self.ROUTES:
            if match := re.fullmatch(pattern, request):
                reply = getattr(self, method)(**{k: unquote(v) for k, v in match.groupdict().items() if v})
                return reply if isinstance(reply, tuple) else (200, reply, {})
        raise Refusal(404, message="No such route")

    def find(self, repo, kind="models", revision="main"):
        found = self.server.repos.get(f"datasets/{repo}" if kind == "datasets" else repo)
        if not found or (found.private and not self.token):
            raise Refusal(404, "RepoNotFound") if self.token else Refusal(401, message="Invalid username or password.")
        sha = found.head if revision == "main" else found.refs.get(revision, revision)
        if sha not in found.commits:
            raise Refusal(404, "RevisionNotFound")
        return found, sha, found.commits[sha]

    def writable(self, repo):
        found = self.find(repo)[0]
        if ROLES.get(self.token) != "write" or USER not in found.writers:
            raise Refusal(403)
        return found

    def may_write(self, repo):
        self.writable(repo)
        return b"OK"

    def settings(self, repo):
        found = self.writable(repo)
        found.gated, found.accepted = json.loads(self.body)["gated"], True
        return {}

    def whoami(self):
        if not self.token:
            raise Refusal(401)
        organisations = [{"name": ORGANISATION, "roleInOrg": "write"}, {"name": "guests", "roleInOrg": "read"}]
        return {"name": USER, "orgs": organisations, "auth": {"accessToken": {"role": ROLES[self.token]}}}

    def create(self):
        asked = json.loads(self.body)
        owner = asked["organization"] or USER
        name = f"{owner}/{asked['name']}"
        if ROLES.get(self.token) != "write" or owner not in (USER, ORGANISATION):
            raise Refusal(403)
        if name in self.server.repos:
            raise Refusal(409, message="You already created this model repo")
        private = asked.get("private", asked.get("visibility") == "private")
        self.server.add(name, {".gitattributes": b"*.safetensors filter=lfs\n"}, private=private)
        return {"url": f"{self.server.url}/{name}"}

    def validate(self):
        if re.search(r"^base_model: ['\"]?[./~]", json.loads(self.body)["content"], re.M):
            return 400, {"errors": [{"message": '"base_model" is not a valid model id'}], "warnings": []}, {}
        return {"errors": [], "warnings": []}

    def info(self, repo, **where):
        found, sha, files = self.find(repo, **where)
        sized = "blobs" in self.query
        siblings = [{"rfilename": name} | ({"size": len(data)} if sized else {}) for name, data in files.items()]
        return {"id": repo, "sha": sha, "private": found.private, "gated": found.gated, "siblings": siblings}

    def tree(self, repo, folder="", **where):
        entries, prefix = {}, folder and folder + "/"
        recursive = self.query.get("recursive", [""])[0].lower() == "true"
        for name, content in self.find(repo, **where)[2].items():
            if not name.startswith(prefix):
                continue
            first, nested, _ = name.removeprefix(prefix).partition("/")
            if nested:
                entries[prefix + first] = {"type": "directory", "oid": git_id(first.encode())}
            if recursive or not nested:
                entries[name] = {"type": "file", "oid": git_id(content), "size": len(content)}
                if name.endswith(LARGE):
                    entries[name]["lfs"] = {"oid": sha256(content), "size": len(content), "pointerSize": 130}
        if folder and not entries:
            raise Refusal(404, "EntryNotFound")
        return [{"path": path, **entry} for path, entry in entries.items()]

    def preupload(self, repo):
        held, files = self.writable(repo).files, []
        for name in (file["path"] for file in json.loads(self.body)["files"]):
            mode, digest = ("lfs", sha256) if name.endswith(LARGE) else ("regular", git_id)
            oid = digest(held[name]) if name in held else None
            files.append({"path": name, "uploadMode": mode, "shouldIgnore": False, "oid": oid})
        return {"files": files}

    def batch(self, repo):
        self.writable(repo)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.blobs:
                item["actions"] = {"upload": {"href": f"{self.server.url}/storage/{item['oid']}?signature=SIGNED"}}
        return {"transfer": "basic", "objects": objects}

    def store(self, oid):
        if sha256(self.body) != oid:
            raise Refusal(400, message="The content does not match its hash")
        self.server.blobs[oid] = self.body
        return b""

    def commit(self, repo):
        found = self.writable(repo)
        files = dict(found.files)
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit", found.head) != found.head:
                raise Refusal(412, message="A commit has happened since. Please refresh and try again.")
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            if key == "lfsFile":
                if value["oid"] not in self.server.blobs:
                    raise Refusal(400, message="The commit names a file that was never uploaded")
                files[value["path"]] = self.server.blobs[value["oid"]]
            if key == "deletedFile" and files.pop(value["path"], None) is None:
                raise Refusal(404, "EntryNotFound")
        sha = found.commit(files)
        return {"commitOid": sha, "commitUrl": f"{self.server.url}/{repo}/commit/{sha}"}

    def resolve(self, repo, name, **where):
        found, sha, files = self.find(repo, **where)
        if found.gated and not (found.accepted and self.token):
            raise Refusal(403 if self.token else 401, "GatedRepo")
        headers = {"X-Repo-Commit": sha}
        if name not in files:
            raise Refusal(404, "EntryNotFound", **headers)
        content = files[name]
        if not name.endswith(LARGE):
            return self.ranged(name, content, headers | {"ETag": f'"{git_id(content)}"'})
        oid = sha256(content)
        self.server.blobs[oid] = content
        headers |= {"X-Linked-Etag": f'"{oid}"', "X-Linked-Size": len(content)}
        storage = self.server.url.replace("127.0.0.1", "localhost")  # another host name, as the Hub's storage has
        return 302, b"", headers | {"Location": f"{storage}/storage/{oid}/{name}"}

    def blob(self, oid, name):
        return self.ranged(name, self.server.blobs[oid], {"ETag": f'"{oid}"'})

    def ranged(self, name, content, headers):
        status, total = 200, len(content)
        if match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(match[1]), min(total, int(match[2] or total) + 1)
            status, content = 206, content[start:stop]
            headers = headers | {"Content-Range": f"bytes {start}-{stop - 1}/{total}"}
        if self.command == "GET":
            self.server.served.append((name, len(content)))
        return status, content, headers


def check_with(**verdicts):
    """A released check with these verdicts and no others. None stands for a value that was not finite."""
    check = json.loads((Path(__file__).parent / "released" / "manifest-1.json").read_text())["check"]
    for change in check["differences"]:
        change["verdict"] = verdicts.get(change["metric"], "within noise")
    check["differences"] = [change for change in check["differences"] if change["verdict"]]
    for result in check["results"]:
        if not verdicts.get(result["metric"], True):
            result["value"] = None
    return check


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """An empty Hub, and a client that knows only it: logged in as USER, with an empty cache of its own."""
    server, home = Hub(), tmp_path_factory.mktemp("hf")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    settings = {  # the client reads its environment once, on import
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_STORED_TOKENS_PATH": str(home / "stored_tokens"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
    monkeypatch.setattr(_auth, "_PROFILE", None, raising=False)
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": server.waits.append}))
    for name in ("HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    close_session()
    yield server
    server.closing.set()
    close_session()
    server.shutdown()
    server.server_close()
