"""The result of an evaluation, and how it is shown."""

from dataclasses import dataclass
from typing import Any

from index.lm.overlap import RUN

SUSPICIOUS_OVERLAP = 0.1
_ROWS = {
    "perplexity": "Perplexity",
    "word_perplexity": "Word perplexity",
    "bits_per_byte": "Bits per byte",
    "bleu": "BLEU",
    "chrf": "chrF",
}


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    tokens: int
    base_perplexity: float
    knn_perplexity: float
    base_word_perplexity: float
    knn_word_perplexity: float
    base_bits_per_byte: float
    knn_bits_per_byte: float
    base_bleu: float | None = None
    knn_bleu: float | None = None
    base_chrf: float | None = None
    knn_chrf: float | None = None
    overlap: float
    """The share of the tokens that lie in a run which also stands in the store."""
    tokens_per_second: float
    settings: dict[str, Any]

    def warnings(self) -> list[str]:
        found = []
        if self.overlap > SUSPICIOUS_OVERLAP:
            found.append(
                f"{self.overlap:.0%} of this text stands in the store, which flatters the kNN figures."
            )
        if self.knn_perplexity > 1.001 * self.base_perplexity:
            found.append(
                "Retrieval hurts on this text. Run `knn-lm tune` on text like it, or lower --weight."
            )
        return found

    def __str__(self) -> str:
        lines = [f"{'':16}{'base':>12}{'kNN':>12}"]
        for name, label in _ROWS.items():
            base, knn = getattr(self, f"base_{name}"), getattr(self, f"knn_{name}")
            if base is not None:
                lines.append(f"{label:16} {base:>11,.3f} {knn:>11,.3f}")
        shown = {
            name: f"{value:.4g}" if isinstance(value, float) else value
            for name, value in self.settings.items()
        }
        return "\n".join(
            [
                *lines,
                f"{self.tokens:,} tokens at {self.tokens_per_second:,.0f} tokens/s; "
                f"{self.overlap:.1%} are in runs of {RUN} that the store also holds.",
                ", ".join(
                    f"{name.replace('_', ' ')} {value}" for name, value in shown.items() if value is not None
                ),
            ]
        )
