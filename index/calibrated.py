"""build-index as users call it: the index, then the tuning that goes with it."""

import functools
from dataclasses import dataclass

from datastore.errors import UserError
from datastore.progress import say
from datastore.ranks import Ranks
from datastore.reader import Store
from index.build import IndexResult, make_index
from index.config import SearchOptions
from index.lm.config import BuildIndexOptions
from index.lm.evidence import Retriever
from index.lm.tuning import (
    Tuned,
    Tuning,
    from_distances,
    load_tuning,
    save_tuning,
    tunable_text,
    tune_on_own_text,
)
from index.search import Searcher


@dataclass(frozen=True, kw_only=True)
class TunedIndex(IndexResult):
    tuning: Tuning | None

    def __str__(self) -> str:
        return super().__str__() + (f"\n{self.tuning}" if self.tuning else "")


def build_index(options: BuildIndexOptions) -> TunedIndex | None:
    """Index a store and tune its mixing. Under a launcher, only the main rank has a result."""
    built = make_index(options)
    if built is None:
        return None
    return TunedIndex(**vars(built), tuning=_tuned(options).tuning if options.tune else None)


def _tuned(options: BuildIndexOptions) -> Tuned:
    device = Ranks(alone=True).device
    searcher = functools.cache(lambda: Searcher(options.store, SearchOptions(index=options.name), device))
    if saved := load_tuning(searcher()):
        return saved
    store = searcher().table
    if not (isinstance(store, Store) and tunable_text(searcher())):
        tuned = from_distances(searcher())
    else:
        from index.lm.scoring import Scorer, load_stored_model  # seconds that --no-tune need not wait

        if device.type == "cuda":  # how it searches depends on the memory that the model leaves
            searcher.cache_clear()
        try:
            loaded = load_stored_model(store.settings, options, device)
        except UserError as error:
            if options.model:
                raise
            # Left unsaved, so that the first command that has the model tunes properly.
            say(f"The index is built, but not tuned. {error}")
            return from_distances(searcher())
        tuned = tune_on_own_text(Scorer(loaded.model, store.settings), Retriever(searcher()))
    save_tuning(searcher(), tuned)
    return tuned
