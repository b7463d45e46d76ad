"""Sort the vocabulary into bands by how common each token is in the store."""

import torch
from torch import Tensor

# The shares of the store's rows at which the bands meet. The first band is of tokens that it never has.
EDGES = torch.tensor([0, 4e-6, 1.5e-5, 6e-5, 2.5e-4, 1e-3, 5e-3])
BANDS = len(EDGES) + 1
# Rows of log-probabilities that fit a CPU's cache.
CHUNK = {"cpu": 16, "cuda": 4096}


class Rarity:
    def __init__(self, counts: Tensor) -> None:
        """counts: (vocabulary,) how many rows have each token as their value."""
        self.counts = counts
        self.bands = torch.bucketize(counts / counts.sum().clamp(min=1), EDGES.to(counts.device))
        self._members = torch.nn.functional.one_hot(self.bands, BANDS).T.float().contiguous()

    def without(self, values: Tensor) -> Rarity:
        """As if the store lacked the rows with these values."""
        return Rarity(self.counts - values.bincount(minlength=len(self.counts)).to(self.counts.device))

    def masses(self, log_probs: Tensor) -> Tensor:
        """(n, BANDS): how much of each of (n, vocabulary) distributions lies in each band."""
        chunks = log_probs.split(CHUNK[log_probs.device.type])
        return torch.cat([torch.nn.functional.linear(chunk.exp(), self._members) for chunk in chunks])

    def familiarity(self, history: Tensor) -> Tensor:
        """(n, 3): how much the latest (n, HISTORY) tokens are like the store's. Negative ids are skipped."""
        known = history >= 0
        bands = self.bands[history.clamp(min=0)] * known
        # One made-up token of a middle band keeps a short history from looking extreme.
        whole = (bands.sum(1) + BANDS / 2) / (known.sum(1) + 1)
        latest = (bands[:, :8].sum(1) + BANDS / 2) / (known[:, :8].sum(1) + 1)
        unseen = ((bands < 2) & known).sum(1) / (known.sum(1) + 4)
        return torch.stack([whole, latest, unseen], 1)
