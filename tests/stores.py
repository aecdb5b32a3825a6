"""Object stores on loopback: moto's S3, as much of GCS's JSON API as we use, and real servers."""

import base64
import contextlib
import datetime
import itertools
import json
import logging
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass
from multiprocessing.managers import BaseManager
from urllib.parse import unquote

import pyarrow.fs as pafs
import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

from rayvec_workers.storage import object_stores


@dataclass
class Served:
    method: str
    path: str  # with the query
    headers: dict
    sent: int = 0  # bytes in the answer


class Store:
    """One bucket. `fault(request)` may wait, or give a status to answer with in its place."""

    def __init__(self, application):
        self.application, self.requests, self.fault = application, [], lambda request: None
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.url = f"http://127.0.0.1:{self.server.port}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    def fail(self, method, name, seconds):
        """Answers everything with 503 for so long, from the first such request that has `name`."""

        def fault(request):
            if not self.outage_ends and request.method == method and re.search(name, request.path):
                self.outage_ends = time.monotonic() + seconds
            return 503 if time.monotonic() < self.outage_ends else None

        self.fault, self.outage_ends = fault, 0

    def has_failed(self):
        return bool(self.outage_ends)

    def _serve(self, environment, start_response):
        headers = dict(Request(environment).headers)
        served = Served(environment["REQUEST_METHOD"], unquote(environment["RAW_URI"]), headers)
        self.requests.append(served)
        if status := self.fault(served):
            Request(environment).get_data()
            return Response(status=status)(environment, start_response)

        def started(status, headers, *rest):
            served.sent = int({k.lower(): v for k, v in headers}.get("content-length", 0))
            return start_response(status, headers, *rest)

        return self.application(environment, started)


def _aws_variables(url):
    keys = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
    return keys | {"AWS_ENDPOINT_URL": url, "AWS_DEFAULT_REGION": "us-east-1"}


def _aws_bucket(url):
    import boto3

    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
    return boto3.resource("s3", "us-east-1", endpoint_url=url, **keys).Bucket("bucket")


class S3(Store):
    root = "s3://bucket"

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        moto, lock = DomainDispatcherApplication(create_backend_app), threading.Lock()

        def application(environment, start_response):
            """moto checks a put's condition and then writes, in two steps."""
            is_conditional = {"HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"} & environment.keys()
            with lock if is_conditional else contextlib.nullcontext():
                return moto(environment, start_response)

        super().__init__(application)
        self.variables = _aws_variables(self.url)

    def __enter__(self):
        super().__enter__()
        self.bucket = _aws_bucket(self.url)
        self.bucket.create()
        self.bucket.objects.delete()  # moto's objects outlive its server
        return self

    def put(self, key, data):
        self.bucket.put_object(Key=key, Body=data)

    def get(self, key):
        return self.bucket.Object(key).get()["Body"].read()

    def sizes(self):
        return {item.key: item.size for item in self.bucket.objects.all()}


class _GcsServer(Store):
    """As in GCS, there are no folders: a listing with a delimiter gives bare prefixes for them."""

    def __init__(self):
        super().__init__(Request.application(self._answer))
        self.objects, self.uploads, self.generations = {}, {}, itertools.count(1)
        self.lock = threading.Lock()

    def start(self):
        return self.__enter__().url

    def put(self, key, data):
        now = datetime.datetime.now(datetime.UTC).isoformat().replace("+00:00", "Z")
        about = {"name": key, "bucket": "bucket", "size": str(len(data)), "updated": now}
        self.objects[key] = (about | {"generation": str(next(self.generations))}, bytes(data))
        return self.objects[key][0]

    def get(self, key):
        return self.objects[key][1]

    def sizes(self):
        return {key: len(data) for key, (_, data) in sorted(self.objects.copy().items())}

    def _answer(self, request):
        path = request.environ["RAW_URI"].partition("?")[0].removeprefix("/download")
        if request.args.get("uploadType") == "multipart":
            return self._put_if(request)
        if path.startswith("/upload/"):
            return self._upload(request)
        names = [unquote(part) for part in path.split("/")[6:]]
        if path.endswith("/b/bucket"):
            return _json({"name": "bucket"})
        if not names:
            return _json(self._listing(request.args))
        if (found := self.objects.get(names[0])) is None:
            return _json({"error": {"code": 404, "message": "No such object"}}, 404)
        if request.method == "DELETE":
            del self.objects[names[0]]
            return Response(status=204)
        if request.method == "POST":  # .../rewriteTo/b/bucket/o/NAME
            return _json({"done": True, "resource": self.put(names[-1], found[1])})
        if request.args.get("alt") != "media":
            return _json(found[0])
        generation = {"X-Goog-Generation": found[0]["generation"]}
        return Response(found[1], headers=generation).make_conditional(request, True, len(found[1]))

    def _listing(self, query, page=3):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        entries = {}
        for name, (about, _) in sorted(self.objects.copy().items()):
            if name.startswith(prefix):
                head, cut, tail = name[len(prefix) :].partition(delimiter or "\0")
                if cut:
                    entries[prefix + head + cut, "prefixes"] = prefix + head + cut
                if not cut or (not tail and query.get("includeTrailingDelimiter") == "true"):
                    entries[name, "items"] = about
        keys = sorted(
            key for key in entries if list(key) > json.loads(query.get("pageToken") or "[]")
        )
        answer = {"nextPageToken": json.dumps(keys[page - 1])} if keys[page:] else {}
        for key in keys[:page]:
            answer.setdefault(key[1], []).append(entries[key])
        return answer

    def _put_if(self, request):
        boundary = f"--{request.mimetype_params['boundary']}".encode()
        parts = request.get_data().split(boundary)[1:3]
        about, data = (part.partition(b"\r\n\r\n")[2][:-2] for part in parts)
        name = json.loads(about)["name"]
        with self.lock:
            generation = self.objects[name][0]["generation"] if name in self.objects else "0"
            if request.args.get("ifGenerationMatch", generation) != generation:
                return _json({"error": {"code": 412, "message": "Precondition failed"}}, 412)
            return _json(self.put(name, data))

    def _upload(self, request):
        if request.method == "POST":
            name = request.args.get("name") or json.loads(request.get_data())["name"]
            self.uploads[number := uuid.uuid4().hex] = (name, bytearray())
            return Response(headers={"Location": f"{self.url}/upload/?id={number}"})
        name, data = self.uploads[request.args["id"]]
        start, size = re.match(r"bytes (\d*).*/(.*)", request.headers["Content-Range"]).groups()
        if start:
            data[int(start) :] = request.get_data()
        if size != "*" and int(size) == len(data):
            return _json(self.put(name, data))
        return Response(status=308, headers={"Range": f"bytes=0-{len(data) - 1}"} if data else {})


class _Apart(BaseManager):
    pass


_Apart.register("Server", _GcsServer)


class GCS:
    """The server has a process of its own, as Arrow holds the GIL while it starts a download."""

    root = "gs://anonymous@bucket"  # with no name, Google's client looks for credentials

    def __enter__(self):
        self.manager = _Apart(ctx=multiprocessing.get_context("spawn")).__enter__()
        self.server = self.manager.Server()
        self.variables = {"CLOUD_STORAGE_EMULATOR_ENDPOINT": self.server.start()}
        return self

    def __exit__(self, *_):
        self.manager.shutdown()

    def __getattr__(self, name):
        return getattr(self.server, name)


def _json(content, status=200):
    return Response(json.dumps(content), status, mimetype="application/json")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


class _Program:
    """A real server. A test that needs one skips where it is not installed."""

    def __enter__(self):
        if not shutil.which(self.program):
            pytest.skip(f"needs `{self.program}` on the PATH (see docs/development.md)")
        self.folder = tempfile.TemporaryDirectory()
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        words = [self.program, *self.arguments()]
        self.process = subprocess.Popen(
            words, cwd=self.folder.name, env=os.environ | self.variables, **silent
        )
        deadline = time.monotonic() + 60
        while True:
            try:
                self.make_bucket()
                return self
            except Exception:
                if time.monotonic() > deadline or self.process.poll() is not None:
                    self.__exit__()
                    raise
                time.sleep(0.2)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.folder.cleanup()


class Seaweed(_Program):
    program, root = "weed", "s3://bucket"

    def arguments(self):
        parts = ("s3", "master", "volume", "filer")
        ports = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        ports = dict(zip(ports, _free_ports(8), strict=True))
        self.url = f"http://127.0.0.1:{ports['s3.port']}"
        self.variables = _aws_variables(self.url)
        return [
            *("server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=100"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]

    def make_bucket(self):
        socket.create_connection(("127.0.0.1", self.url.rpartition(":")[2])).close()
        if not (bucket := _aws_bucket(self.url)).creation_date:
            bucket.create()
        bucket.put_object(Key="probe", Body=bytes(9999))  # a volume has to be there too


class Azurite(_Program):
    """Microsoft's emulator, with the container in the path."""

    program, key = "azurite-blob", base64.b64encode(b"a key").decode()

    def arguments(self):
        (port,) = _free_ports(1)
        self.host, self.variables = f"127.0.0.1:{port}", {"AZURITE_ACCOUNTS": f"acme:{self.key}"}
        self.root = f"abfs://acme@{self.host}/box"
        quiet = "--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence"
        return ["--blobHost=127.0.0.1", f"--blobPort={port}", *quiet]

    @property
    def filesystem(self):
        places = {f"{kind}_storage_authority": self.host for kind in ("blob", "dfs")}
        schemes = {f"{kind}_storage_scheme": "http" for kind in ("blob", "dfs")}
        return pafs.AzureFileSystem("acme", account_key=self.key, **places, **schemes)

    def make_bucket(self):
        socket.create_connection(tuple(self.host.split(":"))).close()
        self.filesystem.create_dir("box")

    def sign_in(self):
        """An address can give neither a key nor plain HTTP."""
        bucket = object_stores.bucket("abfs", f"acme@{self.host}")
        bucket.opened = (self.filesystem, bucket.opened[1])
