"""What is particular to S3, GCS and Azure, as Arrow presents them."""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Callable
from typing import Any, cast

import pyarrow as pa
import pyarrow.fs as pafs

from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.clients import PART_BYTES, AzureClient, GcsClient, S3Client, StoreClient

_OPTIONS = {
    "gs": "?retry_limit_seconds=6",  # as S3's client does; Google's would be silent for 15 minutes
}
_CLIENTS: dict[str, type[StoreClient]] = {
    "s3": S3Client,
    "gs": GcsClient,
    "abfs": AzureClient,
    "abfss": AzureClient,
}

# Arrow gives these errors no code, so they are known by the clients' words.
_NO_CONNECTION = re.compile(r"NETWORK_CONNECTION|CURL error|Fail to get a new connection")
_OVERLOADED = re.compile(
    r"AWS Error (SLOW_DOWN|THROTTLING|INTERNAL_FAILURE|SERVICE_UNAVAILABLE|REQUEST_TIMEOUT)"
    r"|HTTP status (408|429|5\d\d)"
    r"|Status\((UNAVAILABLE|INTERNAL|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED)"
    r"|ServerBusy|InternalError|OperationTimedOut"
)


class Bucket:
    """One process's connection to a bucket."""

    def __init__(self, scheme: str, name: str) -> None:
        self.scheme, self.name = scheme, name
        self.named_by_user = False  # in this process; a worker gets only addresses that worked
        self.has_answered = False

    @functools.cached_property
    def opened(self) -> tuple[pafs.FileSystem, str]:
        """The file system, and the bucket's path in it."""
        # from_uri honours AWS_ENDPOINT_URL. It gets the bucket alone, so that names stay literal.
        address = f"{self.scheme}://{self.name}"
        try:
            filesystem, root = pafs.FileSystem.from_uri(address + _OPTIONS.get(self.scheme, ""))
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, OSError) and self.is_outage(error):
                raise
            raise RayvecError(
                f"Cannot open {address}: {error}. Check the address and your credentials."
            ) from error
        return filesystem, root.rstrip("/")

    @functools.cached_property
    def client(self) -> StoreClient | None:
        """The store's own client. Arrow shows a file system's settings only when it is pickled."""
        if not (make := _CLIENTS.get(self.scheme)):
            return None
        try:
            return make(self.opened[0].__reduce__()[1][0])
        except ImportError as error:
            raise RayvecError(
                f"Cannot write to {self.scheme}://{self.name}: {error}. "
                f"Run `pip install {make.packages}` on every node."
            ) from error

    @property
    def s3(self) -> S3Client | None:
        return cast(S3Client, self.client) if self.scheme == "s3" else None

    @property
    def lists_folders(self) -> bool:
        """Arrow's one-level listing of GCS leaves out every folder that has no marker object."""
        return self.scheme != "gs"

    @property
    def has_light_handles(self) -> bool:
        """Whether an open file holds no connection. On GCS, Arrow starts a download for each."""
        return self.scheme != "gs"

    def is_outage(self, error: OSError) -> bool:
        """Whether waiting may mend it. An address that never answered is more likely mistyped."""
        if _NO_CONNECTION.search(str(error)):
            return self.has_answered or not self.named_by_user
        return bool(_OVERLOADED.search(str(error)))


@functools.cache
def bucket(scheme: str, name: str) -> Bucket:
    return bucket("gs", name) if scheme == "gcs" else Bucket(scheme, name)


class Upload(io.RawIOBase):
    """An output stream with at most so many parts under way. Arrow's own has no limit."""

    def __init__(self, stream: pa.NativeFile, parts: int) -> None:
        self.stream, self.window, self.written = stream, parts * PART_BYTES, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.written

    def write(self, data: Any) -> int:
        rest = whole = pa.py_buffer(data)
        while rest.size:
            count = self.stream.write(rest[: self.window - self.written % self.window])
            rest, self.written = rest[count:], self.written + count
            if not self.written % self.window:
                self.stream.flush()  # waits for the parts under way
                pa.default_memory_pool().release_unused()
        return int(whole.size)


class Download(io.RawIOBase):
    """A file of which each read is a call of `read_at(count, offset)`, and so can be repeated."""

    def __init__(self, size: int, read_at: Callable[[int, int], bytes]) -> None:
        self.size, self.read_at, self.position = size, read_at, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def read(self, count: int = -1) -> bytes:
        left = self.size - self.position
        count = left if count < 0 else min(count, left)
        data = self.read_at(count, self.position) if count > 0 else b""
        self.position += len(data)
        return data
