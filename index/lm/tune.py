"""knn-lm tune."""

import importlib.util
import io
from pathlib import PurePath

from datastore.corpus.sources import find_sources, locations
from datastore.errors import UserError
from datastore.ranks import Ranks
from datastore.reader import Store
from datastore.storage import require_new_file, split_file
from index.lm.calibrate import corpus_excerpts
from index.lm.config import TuneOptions
from index.lm.evidence import Retriever
from index.lm.fit import Surface
from index.lm.scoring import Scorer, open_stored, read_span, with_stored_fields
from index.lm.tuning import FEWEST_TOKENS, Tuning, save_tuning, tune_on, tune_on_own_text

PLOT_FORMATS = ("png", "svg", "pdf", "jpg")


def tune(options: TuneOptions) -> Tuning:
    """Search once, fit the mixing on the cached neighbours, and save it in the store."""
    store, device = Store(options.store), Ranks(alone=True).device
    options = with_stored_fields(options, store)
    with locations(options.corpus) as corpus:
        sources = find_sources(corpus, options) if corpus else []
        if options.plot:
            _check_plot(str(options.plot))
        loaded, searcher = open_stored(store, options, options, device)
        scorer, retriever = Scorer(loaded.model, store.settings), Retriever(searcher)
        if sources:
            span = read_span(sources, loaded, store.settings, options)
            if len(span.positions) < FEWEST_TOKENS:
                raise UserError(
                    f"The corpus has {len(span.positions):,} tokens to predict, too few to tune on. "
                    f"Give at least {FEWEST_TOKENS:,}, or no corpus, to tune on the store's own text."
                )
            tuned = tune_on(corpus_excerpts(span), scorer, retriever, [source.digest() for source in sources])
        else:
            tuned = tune_on_own_text(scorer, retriever)
    if options.plot and not tuned.surface:
        raise UserError(
            "The store has too little text to measure perplexity on. Give a corpus, or drop --plot."
        )
    save_tuning(searcher, tuned)
    if options.plot and tuned.surface:
        folder, name = split_file(options.plot)
        folder.write(name, _draw(tuned.surface, _format(name)))
    return tuned.tuning


def _format(name: str) -> str:
    return PurePath(name).suffix[1:].lower()


def _check_plot(name: str) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise UserError("--plot needs matplotlib. Install the plot extra: pip install '.[plot]'.")
    if _format(name) not in PLOT_FORMATS:
        raise UserError(f"--plot {name} is not an image name. End it with one of {', '.join(PLOT_FORMATS)}.")
    require_new_file(name, "--plot")


def _draw(surface: Surface, file_format: str) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.4), layout="constrained")
    axes, best, lowest = figure.subplots(), surface.best(), float(surface.perplexities.min())
    levels = [lowest * 1.03**step for step in range(11)]
    bands = axes.contourf(surface.temperatures, surface.weights, surface.perplexities.T, levels, extend="max")
    figure.colorbar(bands, label="Perplexity", format="%.4g")
    axes.plot(best.temperature, best.weight, "w*", markersize=12)
    title = f"Lowest: {lowest:.2f}, at T {best.temperature:.3g} and λ {best.weight:.2g}"
    axes.set(xscale="log", xlabel="Temperature T", ylabel="Weight λ", title=title)
    image = io.BytesIO()
    figure.savefig(image, format=file_format, dpi=150)
    return image.getvalue()
