"""Make and read kNN-LM datastores."""

from typing import TYPE_CHECKING

from datastore.config import BuildOptions, InspectOptions, KeyOptions, VerifyOptions
from datastore.errors import UserError
from datastore.lazy import lazy_names
from datastore.peers.config import ExportOptions, ImportOptions

if TYPE_CHECKING:
    from datastore.build import build_datastore
    from datastore.inspection import inspect_store, verify_store
    from datastore.peers.exporting import export_store
    from datastore.peers.importing import import_store
    from datastore.reader import Store
    from datastore.saver import Saver
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "build": ["build_datastore"],
            "inspection": ["inspect_store", "verify_store"],
            "peers.exporting": ["export_store"],
            "peers.importing": ["import_store"],
            "reader": ["Store"],
            "saver": ["Saver"],
        },
    )

__all__ = [
    "BuildOptions",
    "ExportOptions",
    "ImportOptions",
    "InspectOptions",
    "KeyOptions",
    "Saver",
    "Store",
    "UserError",
    "VerifyOptions",
    "build_datastore",
    "export_store",
    "import_store",
    "inspect_store",
    "verify_store",
]
