"""A store's tuning: how it is made, kept and found."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import safetensors.torch
import torch
import xxhash

from datastore import records
from datastore.errors import UserError
from datastore.progress import say
from datastore.reader import Store
from datastore.storage import Folder
from datastore.text import StoredText
from index.lm.calibrate import Excerpt, collect, copied, invented_excerpts, own_excerpts
from index.lm.evidence import Retriever
from index.lm.fit import Surface, fit_gate, perplexity, sweep
from index.lm.gate import Gate
from index.lm.mix import Mixer, Plain, natural_temperature
from index.record import load_record
from index.search import Neighbours, Searcher

if TYPE_CHECKING:  # it brings in transformers, which reading a tuning does not need
    from index.lm.scoring import Scorer

DEFAULT_WEIGHT = 0.25
FEWEST_ROWS = 4096
"""A smaller store has too little text to tune on."""
FEWEST_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class Tuning:
    source: Literal["corpus", "own text", "distances"]
    temperature: float
    weight: float
    """The best T and λ of the plain formula."""
    gate: bool = False
    """Whether the gate beat that formula on tokens that neither was fitted on, and is used."""
    tokens: int = 0
    base_perplexity: float | None = None
    plain_perplexity: float | None = None
    gate_perplexity: float | None = None
    """On those held-out tokens."""
    search_seconds: float = 0
    """Running the model and searching."""
    fit_seconds: float = 0
    digests: tuple[str, ...] = ()
    """Of the tuning corpus's files, which are never evaluated with it."""

    def __str__(self) -> str:
        plain = f"T {self.temperature:.4g}, λ {self.weight:.3g}"
        if self.source == "distances":
            return f"Mixing: {plain}, from the store's distances. `knn-lm tune STORE CORPUS` can do better."
        return (
            f"Mixing: {'a gate' if self.gate else plain}, tuned on {self.tokens:,} tokens of "
            f"{'the corpus' if self.source == 'corpus' else 'the store'}. Held-out perplexity: "
            f"base {self.base_perplexity:.2f}, plain ({plain}) {self.plain_perplexity:.2f}, "
            f"gate {self.gate_perplexity:.2f}."
        )


class Tuned(NamedTuple):
    tuning: Tuning
    gate: Gate | None = None
    surface: Surface | None = None

    def mixer(
        self, temperature: float | None = None, weight: float | None = None, plain: bool = False
    ) -> Mixer:
        """The gate, or the plain formula if that is asked for or any of its numbers is given."""
        if self.gate and temperature is None and weight is None and not plain:
            return self.gate
        return Plain(temperature or self.tuning.temperature, self.tuning.weight if weight is None else weight)


def tune_on(
    excerpts: list[Excerpt], scorer: Scorer, retriever: Retriever, digests: Sequence[str] = ()
) -> Tuned:
    """Fit the plain formula and the gate on most excerpts, and keep whichever is better on the rest."""
    began = time.perf_counter()
    examples = collect(excerpts + invented_excerpts(scorer), scorer, retriever)
    searched = time.perf_counter()
    invented = examples.excerpts >= len(excerpts)
    real = ~invented if digests else ~invented & ~copied(examples)
    if real.sum() < FEWEST_TOKENS:
        return from_distances(retriever.searcher)
    # Whole excerpts are held out where there are enough, as a token's neighbours in the text are like it.
    numbers = examples.excerpts[real].unique()
    spare = (
        torch.isin(examples.excerpts, numbers[2::5])
        if len(numbers) > 4
        else real.cumsum(0) > 0.8 * real.sum()
    )
    fitting, held_out = examples.select(real & ~spare), examples.select(real & spare)
    surface = sweep(fitting)
    plain = surface.best()
    gate = fit_gate(fitting, examples.select(invented), plain)
    plain_perplexity, gate_perplexity = perplexity(held_out, plain), perplexity(held_out, gate)
    better = gate_perplexity < plain_perplexity
    tuning = Tuning(
        source="corpus" if digests else "own text",
        temperature=plain.temperature,
        weight=plain.weight,
        gate=better,
        tokens=int(real.sum()),
        base_perplexity=perplexity(held_out),
        plain_perplexity=plain_perplexity,
        gate_perplexity=gate_perplexity,
        search_seconds=searched - began,
        fit_seconds=time.perf_counter() - searched,
        digests=tuple(digests),
    )
    return Tuned(tuning, gate.cpu() if better else None, surface)


def tunable_text(searcher: Searcher) -> StoredText | None:
    """The store's text, if it has enough to tune on."""
    text = StoredText(searcher.table) if isinstance(searcher.table, Store) else None
    return text if text and sum(map(len, text.ranges.values())) >= FEWEST_ROWS else None


def tune_on_own_text(scorer: Scorer, retriever: Retriever) -> Tuned:
    text = tunable_text(retriever.searcher)
    return tune_on(own_excerpts(text), scorer, retriever) if text else from_distances(retriever.searcher)


def from_distances(searcher: Searcher) -> Tuned:
    """With nothing to fit on, the temperature still follows the scale of the keys."""
    table = searcher.table
    rows = np.unique(np.linspace(0, table.rows - 1, 256).astype(np.int64))
    found = searcher.search(table.take(rows), 33)
    # Each row finds itself first, which no real query would.
    others = Neighbours(*(part[:, min(1, table.rows - 1) :] for part in found))
    return Tuned(Tuning(source="distances", temperature=natural_temperature(others), weight=DEFAULT_WEIGHT))


def _prefix(identity: str) -> str:
    return f"tuning-{xxhash.xxh3_64_hexdigest(identity.encode())}"


def _place(searcher: Searcher) -> tuple[Folder, str, str]:
    """The folder, what all current tunings' names start with, and the name for this way of searching."""
    current = _prefix(searcher.identity)
    search = searcher.describe()
    name = f"{current}-{search['mode']}-k{searcher.options.k}-p{search['nprobe'] or 0}"
    return searcher.table.indexes / searcher.options.index, current, name


def save_tuning(searcher: Searcher, tuned: Tuned) -> None:
    folder, current, name = _place(searcher)
    if tuned.gate:
        folder.write(f"{name}.safetensors", safetensors.torch.save(tuned.gate.state_dict()))
    records.save(folder, f"{name}.json", tuned.tuning)
    index = load_record(folder)
    wanted = (current, _prefix(index.checksum)) if index else current
    for old in folder.sizes():
        if old.startswith("tuning-") and not old.startswith(wanted):
            folder.remove(old)


def tuned_temperature(searcher: Searcher) -> float:
    """Of this way of searching, or else of any tuning of this index: T depends little on k."""
    folder, current, name = _place(searcher)
    saved = [file for file in folder.sizes() if file.startswith(current) and file.endswith(".json")]
    for file in (f"{name}.json", *saved):
        if tuning := records.load(folder, file, Tuning):
            return tuning.temperature
    say("The store is not tuned, so the temperature comes from its distances.")
    return from_distances(searcher).tuning.temperature


def load_tuning(searcher: Searcher) -> Tuned | None:
    """The tuning for this very index, k and way of searching."""
    folder, _, name = _place(searcher)
    tuning = records.load(folder, f"{name}.json", Tuning)
    if tuning is None or not tuning.gate:
        return Tuned(tuning) if tuning else None
    with torch.random.fork_rng([]):  # its random start must not move the caller's sampling
        gate = Gate()
    try:
        gate.load_state_dict(safetensors.torch.load(folder.read(f"{name}.safetensors")))
    except (FileNotFoundError, RuntimeError, safetensors.SafetensorError) as error:
        raise UserError(f"{folder}/{name}.safetensors is damaged. Run `knn-lm tune` to redo it.") from error
    return Tuned(tuning, gate.requires_grad_(False))
