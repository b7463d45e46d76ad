"""The inverted lists of a FAISS index on a device, still compressed, cut into pages of equal size."""

from typing import Any

import faiss
import numpy as np
import torch
from torch import Tensor

# FastScan stores the rows of each 32 as 0, 8, 1, 9, ... in low nibbles, and 16 more than those in high ones.
_FASTSCAN_PLACES = np.argsort(np.arange(16).reshape(2, 8).T.ravel())


def read_list(ivf: Any, number: int) -> tuple[np.ndarray, np.ndarray]:
    """The (n,) int64 ids and (n, bytes) uint8 codes, low nibble first, of a list that is not empty."""
    lists, rows = ivf.invlists, ivf.invlists.list_size(number)
    ids, size = faiss.rev_swig_ptr(lists.get_ids(number), rows), ivf.pq.code_size
    if not isinstance(ivf, faiss.IndexIVFPQFastScan):
        return ids, faiss.rev_swig_ptr(lists.get_codes(number), rows * size).reshape(rows, size)
    blocks = faiss.rev_swig_ptr(lists.get_codes(number), -(-rows // ivf.bbs) * ivf.bbs * size)
    even, odd = blocks.reshape(-1, size, ivf.bbs // 32, 2, 16).transpose(3, 0, 2, 4, 1)[
        ..., _FASTSCAN_PLACES, :
    ]
    halves = (even & 15) | (odd << 4), (even >> 4) | (odd & 240)
    return ids, np.concatenate(halves, axis=2).reshape(-1, size)[:rows]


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
    """

    def __init__(self, ivf: Any, device: torch.device, dtype: torch.dtype) -> None:
        rows = np.array([ivf.invlists.list_size(number) for number in range(ivf.nlist)])
        # About a quarter of a list, so that an eighth is padding.
        self.size = int(2 ** np.round(np.log2(np.clip(rows.mean() / 4, 32, 256))))
        counts = np.maximum(1, -(-rows // self.size))
        firsts = np.cumsum(counts) - counts
        self.counts, self.firsts = torch.from_numpy(counts).to(device), torch.from_numpy(firsts).to(device)

        shape = (int(counts.sum()), self.size)
        self.ids = torch.full(shape, -1, device=device)
        self.codes = torch.zeros((*shape, ivf.pq.code_size), dtype=torch.uint8, device=device)
        for number in np.flatnonzero(rows).tolist():
            for held, read in zip((self.ids, self.codes), read_list(ivf, number), strict=True):
                held.flatten(0, 1)[firsts[number] * self.size :][: len(read)] = torch.from_numpy(read)

        self._words = _byte_codebooks(ivf.pq).flatten(0, 1).to(device, dtype)
        self._offsets = 256 * torch.arange(ivf.pq.code_size, dtype=torch.int32, device=device)
        self.width = ivf.pq.code_size * self._words.shape[1]
        self.biases = torch.zeros(shape, device=device)
        if ivf.metric_type == faiss.METRIC_L2:
            lengths = self._words.float().square().sum(dim=1)
            for biases, codes in zip(self.biases.split(512), self.codes.split(512), strict=True):
                biases.copy_(lengths[codes + self._offsets].sum(dim=2))
        self.biases.masked_fill_(self.ids < 0, torch.inf)

    def decode(self, pages: Tensor) -> Tensor:
        """The (n, size, width) residuals of (n,) pages. An odd number of 4-bit slices adds one of zeros."""
        places = (self.codes[pages] + self._offsets).flatten()
        # A gather costs by the element, so move eight bytes as one where the words allow it.
        words = self._words if self._words[0].nbytes % 8 else self._words.view(torch.int64)
        decoded = words.squeeze(1).index_select(0, places)
        return decoded.view(self._words.dtype).view(len(pages), self.size, self.width)
