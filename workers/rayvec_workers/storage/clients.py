"""The object stores' own clients, for what Arrow cannot do: a conditional put, and on S3 an upload
of any size that leaves nothing behind if it fails.

Each takes its endpoint from Arrow's file system, and looks for credentials in the same places.
Their libraries are slow to load, so each is imported when it is first used.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import io
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar, cast

Result = TypeVar("Result")

PART_BYTES = 10 * 2**20
# S3 takes 10,000 parts of up to 5 GiB, and a file's size is not known in advance. So later parts
# grow, and together hold 5 TiB. Some other stores want equal parts, so the growth starts late.
EQUAL_PARTS, PARTS_OF_A_SIZE, _DOUBLINGS = 5000, 500, 9
_SECONDS = 20  # for a connection or an answer
_CONFLICTS = (404, 409, 412)  # a conditional put's answers if the object is not as it was read


class RefusalError(OSError):
    """The store has answered with an error."""

    status: int

    @classmethod
    def of(cls, status: int, text: object) -> RefusalError:
        error = cls(f"HTTP status {status}: {str(text).splitlines()[0]}")
        error.status = status
        return error


def _no_connection(error: Exception) -> OSError:
    return OSError(f"NETWORK_CONNECTION: {error}")  # as Arrow words it


class StoreClient(abc.ABC):
    """Its paths are Arrow's, as in BUCKET/KEY, and its errors are `OSError`s."""

    packages: str  # as pip takes them

    @abc.abstractmethod
    def __init__(self, arrow: Mapping[str, Any]) -> None:
        """Takes the settings of Arrow's file system."""

    @abc.abstractmethod
    def _os_errors(self) -> contextlib.AbstractContextManager[None]: ...

    @abc.abstractmethod
    def get(self, bucket: str, key: str) -> tuple[bytes, Any]:
        """Returns an object's content and its version."""

    @abc.abstractmethod
    def put_if(self, bucket: str, key: str, data: bytes, version: Any) -> None:
        """Writes an object only if it has that version; or with None, only if it is absent."""

    def swap(self, path: str, old: bytes | None, new: bytes) -> bool:
        """Does `Location.swap`."""
        bucket, _, key = path.partition("/")
        try:
            with self._os_errors():
                found, version = (None, None) if old is None else self.get(bucket, key)
                if found == old:
                    self.put_if(bucket, key, new, version)
                return found == old
        except RefusalError as error:
            is_no_bucket = error.status == 404 and old is None
            if error.status not in _CONFLICTS or is_no_bucket:
                raise
            return False


class GcsClient(StoreClient):
    packages = "google-cloud-storage"

    def __init__(self, arrow: Mapping[str, Any]) -> None:
        from google.auth.credentials import AnonymousCredentials
        from google.cloud.storage import Client

        emulator = os.environ.get("CLOUD_STORAGE_EMULATOR_ENDPOINT")
        credentials = AnonymousCredentials() if arrow["anonymous"] or emulator else None
        with self._os_errors():
            self._client = Client(None, credentials, client_options={"api_endpoint": emulator})

    @contextlib.contextmanager
    def _os_errors(self) -> Iterator[None]:
        import requests
        from google.api_core.exceptions import GoogleAPICallError
        from google.auth.exceptions import GoogleAuthError, TransportError

        try:
            yield
        except GoogleAPICallError as error:
            raise RefusalError.of(int(error.code or 500), error.message) from error
        except (requests.RequestException, TransportError) as error:
            raise _no_connection(error) from error
        except GoogleAuthError as error:
            raise OSError(str(error)) from error

    def get(self, bucket: str, key: str) -> tuple[bytes, Any]:
        blob = self._client.bucket(bucket).blob(key)
        return blob.download_as_bytes(timeout=_SECONDS, retry=None), blob.generation

    def put_if(self, bucket: str, key: str, data: bytes, version: Any) -> None:
        blob = self._client.bucket(bucket).blob(key)
        blob.upload_from_string(
            data, if_generation_match=version or 0, timeout=_SECONDS, retry=None
        )


class AzureClient(StoreClient):
    packages = "azure-storage-blob azure-identity"

    def __init__(self, arrow: Mapping[str, Any]) -> None:
        from azure.identity import DefaultAzureCredential
        from azure.storage.blob import BlobServiceClient

        account, host = arrow["account_name"], arrow["blob_storage_authority"]
        place = account + host if host.startswith(".") else f"{host}/{account}"
        key = arrow["account_key"] and {
            "account_name": account,
            "account_key": arrow["account_key"],
        }
        self._client = BlobServiceClient(
            f"{arrow['blob_storage_scheme']}://{place}",
            key or DefaultAzureCredential(),
            retry_total=0,
            read_timeout=_SECONDS,
        )

    @contextlib.contextmanager
    def _os_errors(self) -> Iterator[None]:
        from azure.core.exceptions import AzureError, HttpResponseError

        try:
            yield
        except HttpResponseError as error:
            raise RefusalError.of(error.status_code or 401, error.message) from error
        except AzureError as error:
            raise _no_connection(error) from error

    def get(self, bucket: str, key: str) -> tuple[bytes, Any]:
        download = self._client.get_blob_client(bucket, key).download_blob()
        return download.readall(), download.properties.etag

    def put_if(self, bucket: str, key: str, data: bytes, version: Any) -> None:
        from azure.core import MatchConditions

        same = {
            "overwrite": True,
            "etag": version,
            "match_condition": MatchConditions.IfNotModified,
        }
        self._client.get_blob_client(bucket, key).upload_blob(data, **same if version else {})


class S3Client(StoreClient):
    packages = "'boto3>=1.36'"

    def __init__(self, arrow: Mapping[str, Any]) -> None:
        self._arrow = arrow
        self._connect()

    def _connect(self) -> None:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config

        if "request_checksum_calculation" not in Config.OPTION_DEFAULTS:
            raise ImportError(f"boto3 {boto3.__version__} is too old")
        with self._os_errors():
            arrow = self._arrow
            keys = arrow["access_key"] or None, arrow["secret_key"] or None
            session = boto3.Session(*keys, region_name=arrow["region"] or None)
            self._is_signed = session.get_credentials() is not None
            config = Config(
                signature_version="s3v4" if self._is_signed else UNSIGNED,
                connect_timeout=_SECONDS,
                read_timeout=_SECONDS,
                retries={"mode": "standard"},
                request_checksum_calculation="when_required",  # other stores refuse the newer kind
                response_checksum_validation="when_required",
            )
            endpoint = arrow["endpoint_override"] or None
            if endpoint and "://" not in endpoint:
                endpoint = f"{arrow['scheme']}://{endpoint}"
            self._s3 = session.client("s3", endpoint_url=endpoint, config=config)

    @contextlib.contextmanager
    def _os_errors(self) -> Iterator[None]:
        from botocore import exceptions

        try:
            yield
        except exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            is_idle = error.response.get("Error", {}).get("Code") == "RequestTimeout"  # a 400
            raise RefusalError.of(408 if is_idle else status, error) from error
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.CredentialRetrievalError,
        ) as error:
            raise _no_connection(error) from error
        except exceptions.BotoCoreError as error:
            raise OSError(str(error)) from error

    def call(self, operation: str, **parameters: Any) -> Any:
        was_signed = self._is_signed
        try:
            with self._os_errors():
                return getattr(self._s3, operation)(**parameters)
        except RefusalError as error:
            if error.status == 403 and not was_signed:
                self._connect()  # a busy machine may not have given its credentials in time
                if self._is_signed:
                    return self.call(operation, **parameters)
            raise

    def get(self, bucket: str, key: str) -> tuple[bytes, Any]:
        answer = self.call("get_object", Bucket=bucket, Key=key)
        return answer["Body"].read(), answer["ETag"]

    def put_if(self, bucket: str, key: str, data: bytes, version: Any) -> None:
        put = functools.partial(self.call, "put_object", Bucket=bucket, Key=key, Body=data)
        try:
            put(IfMatch=version) if version else put(IfNoneMatch="*")
        except RefusalError as error:
            if error.status == 501:  # some other stores have no conditional put
                put()
            elif error.status == 412 and version:  # and some take the tag only without its quotes
                put(IfMatch=version.strip('"'))
            else:
                raise

    def upload(self, path: str, fill: Callable[[BinaryIO], Result], parts: int) -> Result:
        """Has `fill` write an object, which appears only when it is whole."""
        with ThreadPoolExecutor(parts) as pool:
            upload = _S3Upload(self, path, pool, parts * PART_BYTES)
            try:
                result = fill(cast(BinaryIO, upload))
                upload.finish()
            except BaseException:
                pool.shutdown(cancel_futures=True)  # a part that came later would stay
                upload.abort()
                raise
        return result

    def abort_uploads(self, folder: str) -> None:
        """Drops what killed writers have left below a folder, which no listing shows, but which is
        billed. Not every user may see it, so an error is ignored."""
        bucket, _, key = f"{folder}/".partition("/")
        with contextlib.suppress(OSError):
            for it in self.call("list_multipart_uploads", Bucket=bucket, Prefix=key).get(
                "Uploads", []
            ):
                self.call(
                    "abort_multipart_upload", Bucket=bucket, Key=it["Key"], UploadId=it["UploadId"]
                )


def part_bytes(parts_before: int) -> int:
    """Returns the size of an upload's next part."""
    doublings = (parts_before - EQUAL_PARTS) // PARTS_OF_A_SIZE + 1
    return PART_BYTES << min(max(doublings, 0), _DOUBLINGS)


class _S3Upload(io.RawIOBase):
    """A stream with less than `window` bytes under way. A small file is one request."""

    def __init__(self, client: S3Client, path: str, pool: ThreadPoolExecutor, window: int) -> None:
        bucket, _, key = path.partition("/")
        self._call, self._target = client.call, {"Bucket": bucket, "Key": key}
        self._pool, self._window, self._buffer, self._written = pool, window, bytearray(), 0
        self._parts: list[Future[Any]] = []
        self._under_way = deque[Future[Any]]()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B") if memoryview(data).nbytes else memoryview(b"")
        while rest:
            room = part_bytes(len(self._parts)) - len(self._buffer)
            self._buffer += rest[:room]
            if len(rest) >= room:
                self._send()
            rest = rest[room:]
        self._written += len(whole)
        return len(whole)

    def _send(self) -> None:
        if not self._parts:
            self._target["UploadId"] = self._call("create_multipart_upload", **self._target)[
                "UploadId"
            ]
        part = {"PartNumber": len(self._parts) + 1, "Body": self._buffer, **self._target}
        self._parts.append(self._pool.submit(self._call, "upload_part", **part))
        self._under_way.append(self._parts[-1])
        size, self._buffer = len(self._buffer), bytearray()
        while len(self._under_way) * size >= self._window:
            self._under_way.popleft().result()

    def finish(self) -> None:
        if not self._parts:
            self._call("put_object", Body=self._buffer, **self._target)
            return
        if self._buffer:
            self._send()
        parts = [
            {"PartNumber": number, "ETag": part.result()["ETag"]}
            for number, part in enumerate(self._parts, 1)
        ]
        self._call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **self._target)

    def abort(self) -> None:
        with contextlib.suppress(OSError):  # in an outage; `abort_uploads` finds it later
            if self._parts:
                self._call("abort_multipart_upload", **self._target)
