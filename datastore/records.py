"""Frozen dataclasses as JSON files, checked on reading."""

import functools
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from datastore.errors import UserError
from datastore.storage import Folder

_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def save(folder: Folder, name: str, record: object, replace: bool = True) -> bool:
    return folder.write(name, _adapter(type(record)).dump_json(record) + b"\n", replace)


def load[T](folder: Folder, name: str, kind: type[T]) -> T | None:
    """The record in a file, or None if there is no such file."""
    try:
        record: T = _adapter(kind).validate_json(folder.read(name))
    except FileNotFoundError, NotADirectoryError:
        return None
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"{folder}/{name} is damaged, or was not written by this version of knn-datastore "
            f"({' '.join([*map(str, problem['loc']), problem['msg']])}). Restore it from a copy, or upgrade."
        ) from error
    return record
