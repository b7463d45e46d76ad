"""Write and read stores without a model."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from datastore import records
from datastore.manifest import MANIFEST, SETTINGS, Fingerprint, Manifest, Settings, shard_name
from datastore.shard import ShardWriter
from datastore.storage import Folder
from datastore.windows import Windowing


def write_store(location, keys, values, shard_rows=1000):
    """Make a store of the given rows, or add them to the one that is there."""
    folder = Folder(location)
    keys, values = np.ascontiguousarray(keys, np.float16), np.ascontiguousarray(values, np.int32)
    settings = Settings(
        model="none",
        fingerprint=Fingerprint("", {}),
        layer="final",
        dimension=keys.shape[1],
        dtype="float32",
        windowing=Windowing(1024, 512),
    )
    records.save(folder, SETTINGS, settings)
    old = records.load(folder, MANIFEST, Manifest) or Manifest(0, [])
    with ShardWriter(folder, keys.shape[1]) as writer:
        for number, start in enumerate(range(0, len(keys), shard_rows), len(old.shards)):
            rows = keys[start : start + shard_rows], values[start : start + shard_rows]
            writer.begin(shard_name(0, number))
            writer.write(lambda rows=rows: rows)
            writer.end()
    records.save(folder, MANIFEST, Manifest(old.rows + len(keys), old.shards + writer.shards))
    return str(location)


def read_streams(*files):
    """(keys, values) of Arrow streams, by pyarrow alone."""
    table = pa.concat_tables(pa.ipc.open_stream(Path(file).read_bytes()).read_all() for file in files)
    keys = table["keys"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    return keys, table["vals"].to_numpy()


def read_store(folder):
    return read_streams(*sorted(Path(folder).glob("shards/*.arrow")))
