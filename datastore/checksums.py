"""The checksum of every file in a store: XXH3-128, which keeps up with any disk."""

import hashlib
from pathlib import Path
from typing import Any, cast

import xxhash


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, cast(Any, xxhash.xxh3_128)).hexdigest()
