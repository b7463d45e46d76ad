"""Search a FAISS IVF-PQ index in torch.

The queries that probe a list are grouped, so that a page of its codes is decoded once for the group and
scored by a matrix product. Thousands of these products go in one batch, whichever lists they are from.
"""

from typing import Any

import faiss
import torch
from torch import Tensor

from datastore.errors import UserError
from datastore.hardware import linear
from index.codec import product_dtype
from index.engines.choice import room_for_keys
from index.engines.pages import Pages, Products
from index.engines.products import GROUP_SIZES, torch_products, trusted_products
from index.engines.queries import Neighbours, checked, in_rounds, nothing_found
from index.engines.scoring import Scoring
from index.engines.streaming import numbered

METRICS = (faiss.METRIC_L2, faiss.METRIC_INNER_PRODUCT)
RUN = 16
ALWAYS_AFFORDABLE = 1 << 28


def _unwrap(index: Any) -> tuple[list[Any], Any]:
    """An index's transforms, and the index inside them."""
    index = faiss.downcast_index(index)
    if not isinstance(index, faiss.IndexPreTransform):
        return [], index
    steps = [faiss.downcast_VectorTransform(index.chain.at(step)) for step in range(index.chain.size())]
    return steps, faiss.downcast_index(index.index)


def _affine(step: Any, device: torch.device) -> tuple[Tensor, Tensor | None]:
    matrix, bias = (torch.from_numpy(faiss.vector_to_array(part)).to(device) for part in (step.A, step.b))
    return matrix[: step.d_out * step.d_in].view(step.d_out, -1), bias if step.have_bias else None


def _spread(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Number the parts of items: counts (2, 3) give the items (0, 0, 1, 1, 1) and parts (0, 1, 0, 1, 2)."""
    items = torch.repeat_interleave(counts)
    return items, torch.arange(len(items), device=counts.device) - (counts.cumsum(0) - counts)[items]


def _group(lists: Tensor) -> Tensor:
    """(groups, size) positions in (n,) lists, one list to a group. A short group repeats its last member."""
    ordered, order = lists.sort()
    counts = ordered.unique_consecutive(return_counts=True)[1]
    sizes = GROUP_SIZES[lists.device.type]
    size = next((size for size in sizes if size >= len(lists) // len(counts)), sizes[-1])
    owners, parts = _spread(-(-counts // size))
    ends = counts.cumsum(0)[owners, None]
    members = ends - counts[owners, None] + size * parts[:, None] + torch.arange(size, device=lists.device)
    return order[torch.minimum(members, ends - 1)]


def _least(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As topk, which reads its input many times. The k least all lie in the k runs with the least minima."""
    if scores.shape[1] < 2 * RUN * k:
        return scores.topk(k, largest=False)
    runs = scores.view(len(scores), -1, RUN)
    chosen = runs.amin(dim=2).topk(k, largest=False, sorted=False).indices
    best, places = runs.gather(1, chosen[:, :, None].expand(-1, -1, RUN)).flatten(1).topk(k, largest=False)
    return best, chosen.gather(1, places // RUN) * RUN + places % RUN


class TorchIVF:
    """A copy of an index on a device. Threads may share it."""

    @staticmethod
    def supports(faiss_index: Any) -> bool:
        """True for 4-bit or 8-bit residual PQ under a flat quantizer, after any linear transforms."""
        steps, ivf = _unwrap(faiss_index)
        return (
            type(ivf) in (faiss.IndexIVFPQ, faiss.IndexIVFPQFastScan)
            and ivf.is_trained
            and ivf.by_residual
            and ivf.pq.nbits in (4, 8)
            and ivf.metric_type in METRICS
            and isinstance(faiss.downcast_index(ivf.quantizer), faiss.IndexFlat)
            and ivf.quantizer.metric_type in METRICS
            and all(isinstance(step, faiss.LinearTransform) for step in steps)
        )

    @staticmethod
    def fits(faiss_index: Any, device: torch.device) -> bool:
        """Whether a GPU has room for a supported index: its codes, ids and biases, and their padding."""
        ivf = _unwrap(faiss_index)[1]
        return bool(1.25 * ivf.ntotal * (ivf.pq.code_size + 12) <= room_for_keys(device))

    def __init__(self, faiss_index: Any, device: torch.device, dtype: torch.dtype | None = None) -> None:
        if not self.supports(faiss_index):
            raise UserError("This kind of index cannot be searched in torch. Search it with FAISS.")
        (steps, ivf), device = _unwrap(faiss_index), numbered(device)
        self.device, self.dimension, self.is_l2 = device, faiss_index.d, ivf.metric_type == faiss.METRIC_L2
        self.dtype = dtype or (product_dtype(device) if device.type == "cuda" else torch.float32)
        self._transforms = [_affine(step, device) for step in steps]
        self._centroids = torch.from_numpy(ivf.quantizer.reconstruct_n(0, ivf.nlist)).to(device)
        by_distance = ivf.quantizer.metric_type == faiss.METRIC_L2
        self._coarse = Scoring(self._centroids.mean(dim=0), "l2" if by_distance else "ip", torch.float32)
        self._coarse_keys = self._coarse.block(0, self._centroids.clone())
        self._pages = Pages(ivf, device, self.dtype)
        fusable = device.type == "cuda" and self.dtype != torch.float32
        self._products = trusted_products(self._pages) if fusable else torch_products
        self.budget = 1 << (31 if device.type == "cuda" else 24)
        """The most scores held at once. The more queries go together, the less often a page is decoded."""

    def search(self, queries: Tensor, k: int, nprobe: int) -> Neighbours:
        """(n, k) float32 distances and int64 ids, nearest first. A missing neighbour has +inf and -1."""
        queries = checked(queries, self.dimension, k, self.device)
        if nprobe < 1:
            raise UserError(f"nprobe is {nprobe}. Probe at least one list.")
        nprobe = min(nprobe, len(self._centroids))
        starts = range(0, len(queries), self._queries_at_once(8 * max(k, nprobe, self.dimension)))
        return in_rounds(lambda some: self._answer(some, k, nprobe), queries, k, starts)

    def _answer(self, queries: Tensor, k: int, nprobe: int) -> Neighbours:
        for matrix, bias in self._transforms:
            queries = linear(queries, matrix, bias)
        lists = self._nearest_lists(queries, nprobe)
        # Queries with about as many pages go together, so that little of their table of scores is padding.
        widths, order = self._pages.counts[lists].sum(dim=1).sort(descending=True)
        distances, ids = nothing_found(queries, k)
        budget = self._affordable(len(queries) * int(widths[0]) * self._pages.size)
        while len(order):
            width = int(widths[0])
            count = max(1, budget // (width * self._pages.size + nprobe * self._pages.width))
            rows, order, widths = order[:count], order[count:], widths[count:]
            scores, pages = self._score(queries[rows], lists[rows], width)
            best, places = _least(scores, min(k, scores.shape[1]))
            found = self._pages.ids[pages.gather(1, places // self._pages.size), places % self._pages.size]
            distances[rows, : best.shape[1]] = best.clamp(min=0) if self.is_l2 else best
            ids[rows, : best.shape[1]] = found.masked_fill_(best == torch.inf, -1)
            del scores  # Before the next table is made.
        return distances, ids

    def _queries_at_once(self, numbers_each: int) -> int:
        return max(1, min(self.budget, ALWAYS_AFFORDABLE) // numbers_each)

    def _affordable(self, scores: int) -> int:
        """The budget, lowered to what a GPU has free at this moment. Asking is slow for a few queries."""
        if self.device.type != "cuda" or scores <= ALWAYS_AFFORDABLE:
            return self.budget
        return min(self.budget, max(ALWAYS_AFFORDABLE, room_for_keys(self.device) // 16))

    def _nearest_lists(self, queries: Tensor, nprobe: int) -> Tensor:
        parts = queries.split(self._queries_at_once(len(self._centroids)))
        scores = (self._coarse.probes(part).scores(self._coarse_keys) for part in parts)
        return torch.cat([part.topk(nprobe, largest=False, sorted=False).indices for part in scores])

    def _pairs(self, queries: Tensor, lists: Tensor) -> tuple[Tensor, Tensor]:
        """Weights and a constant per query and list: distance = weights · residual + bias + constant."""
        centroids, queries = self._centroids[lists], queries[:, None]
        if self.is_l2:
            weights = centroids.sub_(queries).mul_(2)
            constants = torch.linalg.vecdot(weights, weights) / 4
        else:
            weights = (-queries).expand_as(centroids)
            constants = torch.linalg.vecdot(weights, centroids)
        return self._pages.widen(weights.flatten(0, 1)), constants.flatten()

    def _score(self, queries: Tensor, lists: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """(n, width * page size) distances to the rows of (n, nprobe) lists, and their (n, width) pages."""
        pages, count = self._pages, len(queries)
        weights, constants = self._pairs(queries, lists)
        lengths = pages.counts[lists]
        row_starts = width * torch.arange(count, device=self.device)[:, None]
        first_slots = (row_starts + lengths.cumsum(dim=1) - lengths).flatten()
        pairs, places = _spread(lengths.flatten())
        sources = torch.full((count * width,), -1, device=self.device)
        sources[first_slots[pairs] + places] = pages.firsts[lists.flatten()][pairs] + places
        scores = torch.empty((count * width, pages.size), device=self.device)
        scores.index_fill_(0, (sources < 0).nonzero().flatten(), torch.inf)

        groups = _group(lists.flatten())
        group_lists = lists.flatten()[groups[:, 0]]
        owners, parts = _spread(pages.counts[group_lists])
        numbers = pages.firsts[group_lists[owners]] + parts
        self._products(
            pages, Products(weights, constants, first_slots, groups, owners, parts, numbers), scores
        )
        return scores.view(count, -1), sources.view(count, width)
