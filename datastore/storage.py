"""One folder type for local disks and fsspec URLs, in which files appear whole or not at all."""

import errno
import io
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from datastore.config import Location
from datastore.errors import UserError

PARTIAL = ".partial"
LOCK = ".lock"
_PERMANENT = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)


def resolve(location: Location) -> tuple[Any, str]:
    """The filesystem and path of a location. Listings are never cached: other processes write too."""
    try:
        return fsspec.core.url_to_fs(os.fspath(location), use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {location}: {error}. Check the URL, or install its driver.") from error


class Folder:
    def __init__(self, location: Location) -> None:
        self.location = os.fspath(location)
        self.fs, self.root = resolve(location)
        self.is_local = isinstance(self.fs, LocalFileSystem)

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> Folder:
        return Folder(f"{self.location.rstrip('/')}/{name}")

    def path(self, name: str = "") -> str:
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    def exists(self, name: str = "") -> bool:
        return bool(self._call(self.fs.exists, self.path(name)))

    def sizes(self, name: str = "") -> dict[str, int]:
        """The size of each entry of a subfolder, by sorted name, less unpublished files."""
        try:
            entries = self._call(self.fs.ls, self.path(name), detail=True)
        except FileNotFoundError:
            return {}
        sizes = {PurePosixPath(entry["name"]).name: entry["size"] for entry in entries}
        return {name: sizes[name] for name in sorted(sizes) if not name.endswith((PARTIAL, LOCK))}

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        return self._call(self.fs.cat_file, self.path(name), start=start, end=stop)

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        if self.is_local:
            with Path(self.path(name)).open("rb") as file:
                file.seek(start)
                count = file.readinto(buffer)
        else:
            count = io.BytesIO(self.read(name, start, start + len(buffer))).readinto(buffer)
        if count < len(buffer):
            raise UserError(f"{self}/{name} is cut short. Run `knn-lm verify` to see how to redo it.")

    def write(self, name: str, data: bytes, replace: bool = True) -> bool:
        with self.staged(name) as file:
            file.write_bytes(data)
            return self.publish(file, name, replace)

    def remove(self, name: str = "") -> None:
        with suppress(FileNotFoundError):
            self._call(self.fs.rm, self.path(name), recursive=True)

    @contextmanager
    def staged(self, name: str) -> Iterator[Path]:
        """A local path to write `name` to. It is deleted on leaving, unless `publish` took it."""
        folder = Path(self.path(name)).parent if self.is_local else Path(tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        file = folder / f".knn-{os.getpid()}-{uuid.uuid4().hex}{PARTIAL}"
        try:
            yield file
        finally:
            file.unlink(missing_ok=True)

    def publish(self, file: Path, name: str, replace: bool = True) -> bool:
        """Make a staged file appear as `name`. Returns False if that exists and may not be replaced."""
        try:
            if self.is_local:
                _rename_durably(file, Path(self.path(name)), replace)
            else:
                self._call(self._upload, file, self.path(name), replace)
        except FileExistsError:
            return False
        return True

    @contextmanager
    def local_copy(self, name: str) -> Iterator[Path]:
        """The file itself, or a download of it that lasts as long as the block."""
        if self.is_local:
            yield Path(self.path(name))
            return
        with self.staged(name) as file:
            self._call(self.fs.get_file, self.path(name), str(file))
            yield file

    @contextmanager
    def locked(self, patience: float = 0) -> Iterator[None]:
        """Keep other writers out of a local folder. The kernel frees the lock of a killed process.

        Remote folders have no such lock, so writers must also be safe without it.
        """
        if not self.is_local:
            yield
            return
        import filelock

        lock = filelock.FileLock(self.path(LOCK), timeout=patience)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another process is writing {self}. Wait for it to end, or stop it.") from None
        try:
            yield
        finally:
            lock.release()

    def sweep(self, name: str = "") -> None:
        """Delete the half-written files that killed writers left in a subfolder, or staged for it."""
        import psutil

        folder = Path(self.path(name) if self.is_local else tempfile.gettempdir())
        for file in folder.glob(f".knn-*{PARTIAL}"):
            if self.is_local or not psutil.pid_exists(int(file.name.split("-")[1])):
                with suppress(FileNotFoundError, PermissionError):
                    file.unlink()

    def _upload(self, file: Path, path: str, replace: bool) -> None:
        if not replace and self.fs.exists(path):
            raise FileExistsError(path)
        if self.fs.async_impl:
            # An object store's upload is atomic. The retry of one that loses a race ends above.
            self.fs.put_file(str(file), path, mode="overwrite" if replace else "create")
            return
        parent = self.fs._parent(path)
        partial = f"{parent}/{file.name}"
        self.fs.makedirs(parent, exist_ok=True)
        self.fs.put_file(str(file), partial)
        if not replace and self.fs.exists(path):
            self.fs.rm(partial)
            raise FileExistsError(path)
        self.fs.mv(partial, path)
        if replace and self.fs.exists(partial):  # WebHDFS silently declines to rename over a file
            self.fs.rm(path)
            self.fs.mv(partial, path)

    def _call[T](self, operation: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run an operation, retrying a remote one through a short outage."""
        if self.is_local:
            return operation(*args, **kwargs)
        patience = float(os.environ.get("KNN_DATASTORE_RETRY_SECONDS", "120"))
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_exponential(multiplier=0.2, max=10),
            stop=tenacity.stop_after_delay(patience),
            reraise=True,
        )
        try:
            return retrying(operation, *args, **kwargs)
        except FileNotFoundError, FileExistsError:
            raise
        except Exception as error:  # each fsspec driver raises its own classes
            raise UserError(
                f"Cannot reach {self}: {error}. Check the connection and credentials, then rerun the command."
            ) from error


def split_file(location: Location) -> tuple[Folder, str]:
    """The folder and name of a file to write."""
    parent, separator, name = os.fspath(location).rpartition("/")
    folder = Folder(parent or separator or ".")
    if not name or folder.fs.isdir(folder.path(name)):
        raise UserError(f"{location} is a folder. Give the name of a file to write.")
    return folder, name


def require_new_file(location: Location, flag: str) -> None:
    folder, name = split_file(location)
    if folder.exists(name):
        raise UserError(f"{flag} {location} exists, and is left untouched. Delete it, or give a new name.")


def _may_pass(error: BaseException) -> bool:
    return (
        isinstance(error, Exception)
        and not isinstance(error, _PERMANENT)
        and "Credentials" not in type(error).__name__
    )


def _rename_durably(file: Path, target: Path, replace: bool) -> None:
    _sync(file)
    if not replace and target.exists():
        raise FileExistsError(errno.EEXIST, "File exists", str(target))
    file.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
