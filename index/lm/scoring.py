"""Run the model over text, and give each token's prediction with the key to search for."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datastore.batches import Batch
from datastore.corpus.config import CorpusOptions
from datastore.corpus.encode import Encoder
from datastore.corpus.sources import Source
from datastore.hook import KeyHook
from datastore.keys import KeyExtractor, decoder_inputs
from datastore.manifest import Settings
from datastore.model import LoadedModel, load_model
from datastore.plan import load_plans
from datastore.reader import Store
from datastore.tokenise import require_rows
from datastore.windows import TOKEN, Span
from index.config import SearchOptions
from index.lm.config import StoredModelOptions
from index.lm.evidence import HISTORY, NO_TOKEN, histories
from index.search import Searcher

# The most logits that a batch may hold.
BATCH_LOGITS = 1 << 29
PAIR_FIELDS = ("source_field", "target_field", "source_prefix")


class Predictions(NamedTuple):
    rows: np.ndarray
    """(n,) which rows of the span these are."""
    keys: Tensor
    """(n, d)."""
    log_probs: Tensor
    """(n, vocabulary) float32."""
    history: Tensor
    """(n, HISTORY): the tokens read last."""
    values: Tensor
    """(n,) int64: the tokens that came next."""

    @property
    def base(self) -> Tensor:
        """(n,) the model's log-probability of each value."""
        return self.log_probs.gather(1, self.values[:, None])[:, 0]


class Scorer:
    """Sees text through the windows, batches and hook that built the store."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.extractor = KeyExtractor(model, settings.layer, settings.windowing)
        vocabulary = model.get_input_embeddings().weight.shape[0]
        self.extractor.batch_tokens = min(self.extractor.batch_tokens, BATCH_LOGITS // vocabulary)

    @torch.inference_mode()
    def score(self, span: Span, use: Callable[[Predictions], None]) -> None:
        """Call `use` with each batch's predictions, in no particular order."""
        values = span.values.astype(np.int64)
        self.extractor.for_each_batch(span, lambda batch: use(self._predict(batch, values[batch.rows])))

    def _predict(self, batch: Batch, values: np.ndarray) -> Predictions:
        picks = self.extractor.send(batch.picks)

        def only_picks(_: object, args: tuple[Tensor, ...]) -> Tensor:
            return args[0].flatten(0, -2)[picks.to(args[0].device)][None]

        # The head costs as much as the blocks, so it sees only the positions that are scored.
        with (
            KeyHook(self.model, self.settings.layer) as hook,
            self.model.get_output_embeddings().register_forward_pre_hook(only_picks),
        ):
            logits = self.extractor.forward(batch.inputs).logits.flatten(0, 1).float().to(picks.device)
            keys = hook.take(1)[0].to(picks.device)[picks]
        log_probs = torch.log_softmax(logits, 1, out=logits)
        return Predictions(
            batch.rows, keys, log_probs, self._history(batch, picks), self.extractor.send(values)
        )

    def _history(self, batch: Batch, picks: Tensor) -> Tensor:
        ids = self.extractor.send(batch.inputs.get("labels", batch.inputs["input_ids"]))
        history = histories(decoder_inputs(self.model, ids) if "labels" in batch.inputs else ids).flatten(
            0, 1
        )[picks]
        if "position_ids" in batch.inputs:  # packed: the tokens further back are another document's
            positions = self.extractor.send(batch.inputs["position_ids"]).flatten()[picks]
            history[torch.arange(HISTORY, device=picks.device) > positions[:, None]] = NO_TOKEN
        return history


def load_stored_model(settings: Settings, options: StoredModelOptions, device: torch.device) -> LoadedModel:
    """The model whose keys a store holds, and no other."""
    loaded = load_model(options.model or settings.model, options, device)
    settings.check_model(loaded.name, loaded.fingerprint)
    return loaded


def open_stored(
    store: Store, loading: StoredModelOptions, search: SearchOptions, device: torch.device
) -> tuple[LoadedModel, Searcher]:
    """The model comes first, since how a GPU searches depends on the memory that is left."""
    return load_stored_model(store.settings, loading, device), Searcher(store, search, device)


def stored_reading(store: Store) -> CorpusOptions:
    """How the store's first corpus of pairs was read."""
    recorded = (plan.origin.options for plan in load_plans(store.folder))
    given = ({name: options[name] for name in PAIR_FIELDS if name in options} for options in recorded)
    return CorpusOptions(**next(filter(None, given), {}))


def with_stored_fields[Reading: CorpusOptions](options: Reading, store: Store) -> Reading:
    """Pairs get the store's prefix, and an encoder-decoder's its fields, unless others are given."""
    stored = stored_reading(store)
    if store.settings.windowing.encoder_decoder and not (options.source_field or options.parallel):
        options = replace(options, source_field=stored.source_field, target_field=stored.target_field)
    if options.source_field or options.parallel:
        return replace(options, source_prefix=options.source_prefix or stored.source_prefix)
    return options


def read_span(
    sources: Sequence[Source], loaded: LoadedModel, settings: Settings, options: CorpusOptions
) -> Span:
    """A corpus, tokenised as a build would."""
    encoder = Encoder(loaded.tokenizer, settings.windowing, options, loaded.vocabulary_size)
    blocks = [block.tokens for block in encoder.encode(sources, options.max_tokens)]
    span = Span.of(np.concatenate([np.empty(0, TOKEN), *blocks]))
    require_rows(len(span.positions), list(sources))
    return span
