"""The inverted lists of a FAISS index on a device, still compressed, cut into pages of equal size."""

import math
from typing import Any, NamedTuple

import faiss
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from index import blocks


class Products(NamedTuple):
    """Groups of queries, each to be multiplied by every page of a list. A pair is a query and a list."""

    weights: Tensor
    """(pairs, width): distance = weights · residual + the row's bias + constant."""
    constants: Tensor
    """(pairs,) float32."""
    first_slots: Tensor
    """(pairs,) the row of the scores that the first page of the pair's list goes in."""
    groups: Tensor
    """(groups, size) pairs."""
    owners: Tensor
    """(products,) groups."""
    parts: Tensor
    """(products,) the page's place in its list."""
    numbers: Tensor
    """(products,) the page's number."""


def _byte_codebooks(pq: Any) -> Tensor:
    """(bytes, 256, width) float32: what each value of each byte of a code stands for."""
    books = torch.from_numpy(faiss.vector_to_array(pq.centroids)).view(pq.M, pq.ksub, pq.dsub)
    if pq.nbits == 8:
        return books
    books = torch.cat([books, books.new_zeros(pq.M % 2, pq.ksub, pq.dsub)])
    values = torch.arange(256)
    return torch.cat([books[0::2, values & 15], books[1::2, values >> 4]], dim=2)


class Pages:
    """List i is the `counts[i]` pages from `firsts[i]` on. Unused places have id -1 and bias +inf.

    codes: (pages, size, bytes) uint8. ids: (pages, size) int64.
    biases: (pages, size) float32, the squared length of a decoded residual for L2, and otherwise 0.
    words: (bytes * 256, a power of two), what each value of each byte stands for, then zeros.
    """

    def __init__(self, ivf: Any, device: torch.device, dtype: torch.dtype) -> None:
        rows = np.array([ivf.invlists.list_size(number) for number in range(ivf.nlist)])
        # About a quarter of a list, so that an eighth is padding, and whole blocks of FastScan's.
        block = getattr(ivf, "bbs", 1)
        self.size = math.lcm(block, int(2 ** np.round(np.log2(np.clip(rows.mean() / 4, 32, 256)))))
        counts = np.maximum(1, -(-rows // self.size))
        firsts = np.cumsum(counts) - counts
        self.counts, self.firsts = torch.from_numpy(counts).to(device), torch.from_numpy(firsts).to(device)

        shape = (int(counts.sum()), self.size)
        self.ids = torch.full(shape, -1, device=device)
        self.codes = torch.zeros((*shape, ivf.pq.code_size), dtype=torch.uint8, device=device)
        for number in np.flatnonzero(rows).tolist():
            for held, read in zip((self.ids, self.codes), blocks.list_views(ivf, number), strict=True):
                held.flatten(0, 1)[firsts[number] * self.size :][: len(read)] = torch.from_numpy(read)
        for codes in self.codes.flatten(0, 1).split(512 * self.size) if block > 1 else ():
            codes.copy_(blocks.unpack(codes, block))

        books = _byte_codebooks(ivf.pq).flatten(0, 1)
        self._word_width = books.shape[1]
        self.words = pad(books, (0, (1 << (books.shape[1] - 1).bit_length()) - books.shape[1])).to(
            device, dtype
        )
        self._offsets = 256 * torch.arange(ivf.pq.code_size, dtype=torch.int32, device=device)
        self.width = ivf.pq.code_size * self.words.shape[1]
        self.biases = torch.zeros(shape, device=device)
        if ivf.metric_type == faiss.METRIC_L2:
            lengths = self.words.float().square().sum(dim=1)
            for biases, codes in zip(self.biases.split(512), self.codes.split(512), strict=True):
                biases.copy_(lengths[codes + self._offsets].sum(dim=2))
        self.biases.masked_fill_(self.ids < 0, torch.inf)

    def widen(self, vectors: Tensor) -> Tensor:
        """(n, d) vectors as (n, width), with zeros where decoded residuals have them."""
        shape = (self.codes.shape[2], self._word_width)
        pieces = pad(vectors.to(self.words.dtype), (0, math.prod(shape) - vectors.shape[1])).unflatten(
            1, shape
        )
        return pad(pieces, (0, self.words.shape[1] - self._word_width)).flatten(1)

    def decode(self, pages: Tensor) -> Tensor:
        """The (n, size, width) residuals of (n,) pages."""
        places = (self.codes[pages] + self._offsets).flatten()
        # A gather costs by the element, so move eight bytes as one where the words allow it.
        words = self.words if self.words[0].nbytes % 8 else self.words.view(torch.int64)
        decoded = words.squeeze(1).index_select(0, places)
        return decoded.view(self.words.dtype).view(len(pages), self.size, self.width)
