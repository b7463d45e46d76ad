"""Make and read kNN-LM datastores."""

from typing import TYPE_CHECKING

from datastore.config import BuildOptions, InspectOptions, VerifyOptions
from datastore.errors import UserError
from datastore.lazy import lazy_names

if TYPE_CHECKING:
    from datastore.build import build_datastore
    from datastore.inspection import inspect_store, verify_store
    from datastore.reader import Store
    from datastore.saver import Saver
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "build": ["build_datastore"],
            "inspection": ["inspect_store", "verify_store"],
            "reader": ["Store"],
            "saver": ["Saver"],
        },
    )

__all__ = [
    "BuildOptions",
    "InspectOptions",
    "Saver",
    "Store",
    "UserError",
    "VerifyOptions",
    "build_datastore",
    "inspect_store",
    "verify_store",
]
