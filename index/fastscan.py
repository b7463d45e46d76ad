"""Assemble a standard FAISS index from a codec and its codes, and take the codec out again."""

from collections.abc import Iterable
from typing import Any

import faiss
import numpy as np
import torch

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


def list_views(ivf: Any, number: int) -> tuple[np.ndarray, np.ndarray]:
    """Writable views of a list that is not empty: its (n,) int64 ids, and its blocks of codes as uint8."""
    lists, rows = ivf.invlists, ivf.invlists.list_size(number)
    ids = faiss.rev_swig_ptr(lists.get_ids(number), rows)
    return ids, faiss.rev_swig_ptr(lists.get_codes(number), -(-rows // BLOCK) * BLOCK * ivf.code_size)


def add_codes(index: Any, counts: np.ndarray, parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
    """Append encoded rows in place, holding one part at a time beside the index.

    counts: (lists,) int64, the rows that all the parts add to each list.
    parts: in row order, each of (n,) lists and (n, slices / 2) uint8 codes.
    """
    ivf = faiss.downcast_index(index.index)
    filled = np.array([ivf.invlists.list_size(number) for number in range(ivf.nlist)], np.int64)
    for number, rows in enumerate((filled + counts).tolist()):
        ivf.invlists.resize(number, rows)
    for lists, codes in parts:
        filled += _add_part(ivf, filled, lists, codes)
        index.ntotal = ivf.ntotal = ivf.ntotal + len(lists)


def _add_part(ivf: Any, filled: np.ndarray, lists: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Write rows after the `filled` ones of their lists, and return how many each list gained.

    FAISS's own ways to add to these lists corrupt memory or need a second copy of the index. So each row
    is put in its slot of a block, with zeros in the others, and the packed blocks are ORed into place.
    """
    counts = np.bincount(lists, minlength=ivf.nlist)
    order = np.argsort(lists, kind="stable")
    padded = -(-(filled % BLOCK + counts) // BLOCK) * BLOCK
    firsts, starts = np.cumsum(counts) - counts, np.cumsum(padded) - padded
    slots = np.zeros((padded.sum(), ivf.code_size), np.uint8)
    slots[np.repeat(starts + filled % BLOCK - firsts, counts) + np.arange(len(lists))] = codes[order]
    packed = _pack(ivf, slots).reshape(slots.shape)
    for number in np.flatnonzero(counts).tolist():
        ids, blocks = list_views(ivf, number)
        at, first, start, count = filled[number], firsts[number], starts[number], counts[number]
        ids[at : at + count] = ivf.ntotal + order[first : first + count]
        new = packed[start : start + padded[number]].ravel()
        blocks[at // BLOCK * BLOCK * ivf.code_size :][: len(new)] |= new
    return counts


def _pack(ivf: Any, codes: np.ndarray) -> np.ndarray:
    """Interleave whole blocks of (n, slices / 2) codes as FastScan reads them."""
    plain = faiss.IndexPQ(ivf.d, ivf.M, 4)
    plain.is_trained = True
    plain.add_sa_codes(codes)
    packed = faiss.IndexPQFastScan(plain, BLOCK)
    blocks: np.ndarray = faiss.rev_swig_ptr(packed.codes.get(), codes.size).copy()
    return blocks
