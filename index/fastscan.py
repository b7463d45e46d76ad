"""Assemble a standard FAISS index from a codec and its codes, and take the codec out again."""

from collections.abc import Iterable
from typing import Any

import faiss
import numpy as np
import torch

from index import blocks
from index.codec import Codec
from index.config import Metric
from index.kmeans import CODEWORDS
from index.recipe import BLOCK, FAISS_METRICS

# The FastScan implementation that visits a query's nearest list first, so that few later rows pass its bar.
ONE_QUERY_AT_A_TIME = 11


def empty_index(codec: Codec, metric: Metric) -> Any:
    """A trained index with no rows."""
    mean, rotation, centroids, codebooks = (tensor.cpu().numpy() for tensor in codec.tensors)
    width, dimension = rotation.shape
    offset = rotation @ mean
    transform = faiss.LinearTransform(dimension, width, metric == "l2")
    faiss.copy_array_to_vector(rotation.ravel(), transform.A)
    if metric == "l2":
        faiss.copy_array_to_vector(-offset, transform.b)
    else:  # a shifted query would have other inner products, so the keys keep their offset
        centroids = centroids + offset
        codebooks = codebooks if codec.residual else codebooks + offset.reshape(len(codebooks), 1, -1)
    transform.is_trained = True
    transform.set_is_orthonormal()

    ivf = faiss.index_factory(width, f"IVF{len(centroids)},PQ{len(codebooks)}x4fsr", FAISS_METRICS[metric])
    ivf.quantizer.add(centroids)
    faiss.copy_array_to_vector(codebooks.ravel(), ivf.pq.centroids)
    ivf.is_trained, ivf.by_residual, ivf.implem = True, codec.residual, ONE_QUERY_AT_A_TIME
    if metric == "l2" and codec.residual:
        ivf.precompute_table()
    return faiss.IndexPreTransform(transform, ivf)


def codec_of(index: Any) -> Codec:
    """The codec of an index that `empty_index` made. Its mean is right along the axes that are kept."""
    transform, ivf = faiss.downcast_VectorTransform(index.chain.at(0)), faiss.downcast_index(index.index)
    rotation = faiss.vector_to_array(transform.A).reshape(ivf.d, index.d)
    centroids = ivf.quantizer.reconstruct_n(0, ivf.nlist)
    codebooks = faiss.vector_to_array(ivf.pq.centroids).reshape(ivf.M, CODEWORDS, -1)
    if transform.have_bias:
        offset = -faiss.vector_to_array(transform.b)
    else:
        offset = centroids.mean(0)
        centroids -= offset
        codebooks -= 0 if ivf.by_residual else offset.reshape(ivf.M, 1, -1)
    tensor = torch.from_numpy
    return Codec(
        tensor(offset @ rotation), tensor(rotation), tensor(centroids), tensor(codebooks), ivf.by_residual
    )


def add_codes(
    index: Any, counts: np.ndarray, parts: Iterable[tuple[np.ndarray, np.ndarray]], device: torch.device
) -> None:
    """Append encoded rows in place, holding one part at a time beside the index.

    FAISS's own ways to add to these lists corrupt memory or need a second copy of the index. So each row
    is put in its slot of a block, with zeros in the others, and the packed blocks are ORed into place.

    counts: (lists,) int64, the rows that all the parts add to each list.
    parts: in row order, each of (n,) lists and (n, slices / 2) uint8 codes.
    """
    ivf, views = faiss.downcast_index(index.index), {}
    filled = np.array([ivf.invlists.list_size(number) for number in range(ivf.nlist)], np.int64)
    for number in np.flatnonzero(counts).tolist():
        ivf.invlists.resize(number, int(filled[number] + counts[number]))
        views[number] = blocks.list_views(ivf, number)
    for lists, codes in parts:
        added = np.bincount(lists, minlength=ivf.nlist)
        padded = -(-(filled % BLOCK + added) // BLOCK) * BLOCK
        firsts, starts = np.cumsum(added) - added, np.cumsum(padded) - padded
        order, packed = _arrange(lists, codes, starts + filled % BLOCK - firsts, int(padded.sum()), device)
        ids = ivf.ntotal + order
        places = np.stack([np.arange(ivf.nlist), filled, added, firsts, starts, padded], 1)
        for number, at, count, first, start, size in places[added > 0].tolist():
            held_ids, held_codes = views[number]
            held_ids[at : at + count] = ids[first : first + count]
            block = held_codes[at - at % BLOCK :][:size]
            block |= packed[start : start + size]
        filled += added
        index.ntotal = ivf.ntotal = ivf.ntotal + len(lists)


def _arrange(
    lists: np.ndarray, codes: np.ndarray, shifts: np.ndarray, size: int, device: torch.device
) -> tuple[np.ndarray, np.ndarray]:
    """The rows in order of their lists, and `size` packed slots, where each list's are moved by its shift."""
    owners, order = torch.from_numpy(lists).to(device).sort(stable=True)
    places = torch.from_numpy(shifts).to(device)[owners] + torch.arange(len(lists), device=device)
    slots = torch.zeros((size, codes.shape[1]), dtype=torch.uint8, device=device)
    slots.index_copy_(0, places, torch.from_numpy(codes).to(device).index_select(0, order))
    return order.cpu().numpy(), blocks.pack(slots, BLOCK).cpu().numpy()
