"""A model joined to a store: the searcher, scorer and tuning that every use of the pair shares."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from datastore.progress import say
from datastore.ranks import Ranks
from datastore.reader import Store
from index.lm.config import MixOptions
from index.lm.evidence import Retriever
from index.lm.mix import Mixer
from index.lm.scoring import Scorer
from index.lm.tuning import Tuned, from_distances, load_tuning, tune_on_own_text
from index.search import Searcher


class Augmented:
    def __init__(
        self,
        model: Any,
        searcher: Searcher,
        options: MixOptions,
        unseen: Collection[str] = (),
        ranks: Ranks | None = None,
    ) -> None:
        """The caller has checked the model's weights. `unseen`: digests of files that no tuning may know."""
        assert isinstance(searcher.table, Store)
        self.store, self.model, self.options = searcher.table, model, options
        self.searcher, self.retriever = searcher, Retriever(searcher)
        self.scorer = Scorer(model, self.store.settings)
        self.tuned = (
            ranks.from_main(lambda: self._find_tuning(unseen)) if ranks else self._find_tuning(unseen)
        )
        if self.tuned.gate:
            self.tuned.gate.to(self.scorer.extractor.device)
        self.mixer: Mixer = self.tuned.mixer(options.temperature, options.weight)

    def mix(self, keys: Tensor, logits: Tensor, history: Tensor) -> Tensor:
        """(n, vocabulary) float32 log-probabilities, from (n, d) keys, logits and (n, HISTORY) history."""
        log_probs = torch.log_softmax(logits.to(self.scorer.extractor.device), 1, dtype=torch.float32)
        return self.mixer(self.retriever.evidence(keys, log_probs, history)).of_vocabulary(log_probs)

    def _find_tuning(self, unseen: Collection[str]) -> Tuned:
        saved = load_tuning(self.searcher)
        if saved and set(saved.tuning.digests) & set(unseen):
            say("The saved tuning was fitted on this very text, so it is not used.")
        elif saved:
            return saved
        if self.options.temperature is not None and self.options.weight is not None:
            return from_distances(self.searcher)  # both numbers are given, so there is nothing to fit
        tuned = tune_on_own_text(self.scorer, self.retriever)
        if tuned.tuning.tokens and not saved:
            say("Tuned for this run only. To keep a tuning, run `knn-lm tune` with the same search options.")
        return tuned
