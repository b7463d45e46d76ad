"""Run under torchrun: each rank searches with its own queries, and saves what it is told."""

import sys
from pathlib import Path

import numpy as np
import torch

from datastore.errors import UserError
from datastore.ranks import Ranks
from datastore.reader import Store
from index.engines.exact import Limits
from index.engines.split import SplitSearch

folder, ranks, results = Path(sys.argv[1]), Ranks(), {}
queries = torch.from_numpy(np.load(folder / f"queries-{ranks.index}.npy"))
dtype = torch.float16 if ranks.device.type == "cuda" else torch.float32
limits = Limits(dtype, resident_bytes=10_000, shortlist_bytes=60_000, tile_scores=2000)
for store, metric, k in [("large", "l2", 20), ("large", "ip", 900), ("tiny", "l2", 5)]:
    engine = SplitSearch(Store(folder / store / "store"), metric, ranks, limits)
    found = engine.search(queries, k)
    results |= {f"{store}-{metric}-{name}": part.cpu() for name, part in zip("di", found, strict=True)}
try:
    engine.search(queries, 1 + ranks.index)
except UserError as error:
    results["error"] = str(error)
results["none"] = engine.search(queries[:0], 1)[1].cpu()
if ranks.is_main:  # the others have finished by then
    results["last"] = engine.search(queries, 5)[1].cpu()
engine.finish()
np.savez(folder / f"found-{ranks.index}.npz", **results)
# Gloo's threads can abort a process that exits with its group still open.
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
