"""Object stores on loopback: moto's S3, and as much of GCS's JSON API as Arrow uses."""

import datetime
import itertools
import json
import logging
import multiprocessing
import re
import threading
import time
import uuid
from dataclasses import dataclass
from multiprocessing.managers import BaseManager
from urllib.parse import unquote

from werkzeug import Request, Response
from werkzeug.serving import make_server


@dataclass
class Served:
    method: str
    path: str  # with the query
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
        served = Served(environment["REQUEST_METHOD"], unquote(environment["RAW_URI"]))
        self.requests.append(served)
        if status := self.fault(served):
            Request(environment).get_data()
            return Response(status=status)(environment, start_response)

        def started(status, headers, *rest):
            served.sent = int({k.lower(): v for k, v in headers}.get("content-length", 0))
            return start_response(status, headers, *rest)

        return self.application(environment, started)


class S3(Store):
    root = "s3://bucket"

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        super().__init__(DomainDispatcherApplication(create_backend_app))
        self.variables = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "a",
            "AWS_SECRET_ACCESS_KEY": "b",
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def __enter__(self):
        import boto3

        super().__enter__()
        keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
        self.bucket = boto3.resource("s3", "us-east-1", endpoint_url=self.url, **keys).Bucket(
            "bucket"
        )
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
        path = request.environ["RAW_URI"].partition("?")[0]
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
        return Response(found[1]).make_conditional(request, True, len(found[1]))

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
