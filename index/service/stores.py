"""The stores being served, and the one copy of each model that they share."""

from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import numpy as np
from torch import Tensor

from datastore.config import Location
from datastore.errors import UserError
from datastore.manifest import SETTINGS, Manifest, Settings
from datastore.model import LoadedModel, load_model
from datastore.progress import say
from datastore.ranks import Ranks
from datastore.reader import Store, Table
from datastore.storage import Folder
from datastore.text import StoredText
from index.lm.augmented import Augmented
from index.lm.evidence import Evidence
from index.lm.generate import encode_prompt, source_prefix
from index.lm.mix import Mixer, Mixture
from index.lm.scoring import load_stored_model
from index.record import load_record
from index.search import Searcher
from index.service import metrics
from index.service.config import ServeOptions
from index.service.errors import Refusal
from index.service.schemas import StoreRequest


@dataclass(frozen=True, eq=False)
class Served:
    """A store as it was when opened. A request keeps its own to the end, whatever goes live meanwhile."""

    name: str
    loaded: LoadedModel
    augmented: Augmented
    text: StoredText
    source_prefix: str

    @property
    def settings(self) -> Settings:
        return self.augmented.store.settings

    def encode(self, prompt: str) -> list[int]:
        return encode_prompt(self.loaded, prompt, self.source_prefix)

    def document(self, row: int) -> str | None:
        return self.text.document(row).name if self.text.has_text(row) else None


@dataclass(frozen=True)
class Retrieval:
    """A store and a way of mixing with it. Requests with equal ones share their searches."""

    served: Served
    k: int
    mixer: Mixer

    def mix(self, keys: Tensor, log_probs: Tensor, history: Tensor) -> tuple[Evidence, Mixture]:
        evidence = self.served.augmented.retriever.evidence(keys, log_probs, history, self.k)
        return evidence, self.mixer(evidence)


class Stores:
    def __init__(self, options: ServeOptions) -> None:
        self.options, self.root = options, Folder(options.store)
        self.device = Ranks(alone=True).device
        self.is_single = self.root.exists(SETTINGS)
        self.served: dict[str, Served] = {}
        self.models: dict[str, LoadedModel] = {}
        """By the name that the operator or a store gave. Uploads may name these, and no other."""

    def open_all(self) -> None:
        if self.is_single:
            self.go_live(PurePosixPath(self.root.root).name, self.open(self.root.location))
            return
        if not self.root.fs.isdir(self.root.root):
            raise UserError(f"{self.root} is not a folder. Give a store, or a folder to keep stores in.")
        for name in map(str, filter(None, [self.options.model, *self.options.allow_model])):
            self.models[name] = self._loaded(name) or load_model(name, self.options, self.device)
        for name in self.root.sizes():
            if self.root.exists(f"{name}/{SETTINGS}"):
                try:
                    self.go_live(name, self.open(self.location(name)))
                except UserError as error:
                    say(f"Leaving out {name}: {error}")
        if not self.models:
            raise UserError(
                f"{self.root} is not a store, and holds none that can be served. "
                "Give a store, or pass --model to build new ones from uploads."
            )

    def location(self, name: str) -> str:
        return self.root.location if self.is_single else (self.root / name).location

    def open(self, location: Location) -> Searcher:
        """The slow part of going live, for any thread."""
        store = Store(location)
        if not self.options.exact:
            _keep_indexed_rows(store, self.options.index)
        searcher = Searcher(store, self.options, self.device)
        # A GPU takes the keys now, before the next store counts on the same memory.
        searcher.search(store.take(np.array([0])))
        return searcher

    def go_live(self, name: str, searcher: Searcher) -> None:
        """For the model's thread."""
        store = searcher.table
        assert isinstance(store, Store)
        loaded = self.served[name].loaded if name in self.served else self._model_of(store.settings)
        augmented = Augmented(loaded.model, searcher, self.options)
        served = Served(name, loaded, augmented, StoredText(store), source_prefix(store))
        self.served = self.served | {name: served}  # other threads may be reading the old one
        metrics.ROWS.labels(name).set(store.rows)

    def find(self, name: str | None) -> Served:
        if name is None and len(self.served) == 1:
            [name] = self.served
        if name not in self.served:
            cause = "No model is named" if name is None else f"No store is called {name!r:.100}"
            remedy = f"Give one of: {', '.join(self.served)}" if self.served else "Upload documents first"
            raise Refusal(400 if name is None else 404, f"{cause}. {remedy}.", "model_not_found", "model")
        return self.served[name]

    def retrieval(self, request: StoreRequest) -> Retrieval:
        served, options = self.find(request.model), self.options
        k = request.k or options.k
        mixer = served.augmented.tuned.mixer(
            request.knn_temperature or options.temperature,
            options.weight if request.knn_weight is None else request.knn_weight,
            plain=k != options.k,
        )
        return Retrieval(served, k, mixer)

    def _loaded(self, name: str) -> LoadedModel | None:
        named = (model for given, model in self.models.items() if name in (given, model.name))
        return next(named, None)

    def _model_of(self, settings: Settings) -> LoadedModel:
        for loaded in (self._loaded(settings.model), self._loaded(str(self.options.model))):
            if loaded and loaded.fingerprint.matches(settings.fingerprint):
                return loaded
        options = self.options if self.is_single else replace(self.options, model=None)
        self.models[settings.model] = load_stored_model(settings, options, self.device)
        return self.models[settings.model]


def _keep_indexed_rows(store: Store, index: str) -> None:
    """Hide appended rows until the index has them, so that a store in mid-append is served as it was."""
    record = load_record(store.indexes / index)
    if record and record.rows < store.rows and record.fits(store):
        say(
            f"{store.folder}: its last {store.rows - record.rows:,} rows are left out until they are indexed."
        )
        shards = store.manifest.shards
        count = int(np.searchsorted(np.cumsum([shard.rows for shard in shards]), record.rows)) + 1
        Table.__init__(
            store, store.folder, Manifest(record.rows, shards[:count]), store.dimension, store.indexes
        )
