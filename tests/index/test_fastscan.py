import faiss
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from index import fastscan
from index.codec import Codec

LISTS, SLICES, WIDTH = 5, 6, 12


def converted_by_faiss(ivf, lists, codes):
    """FAISS's own way: fill a plain IVFPQ, then convert it."""
    plain = faiss.IndexIVFPQ(ivf.quantizer, WIDTH, LISTS, SLICES, 4)
    plain.pq, plain.is_trained = ivf.pq, True
    plain.add_sa_codes(np.hstack([lists[:, None].astype(np.uint8), codes]), np.arange(len(lists)))
    converted = faiss.IndexIVFPQFastScan(plain, 32)
    converted.implem = ivf.implem
    return converted


@given(
    st.lists(st.lists(st.integers(1, 200), min_size=1, max_size=3), min_size=1, max_size=3),
    st.integers(0, 99),
)
def test_lists_filled_in_any_parts_and_appends_equal_those_of_faiss(appends, seed):
    random = np.random.default_rng(seed)
    codec = Codec(torch.zeros(WIDTH), torch.eye(WIDTH), torch.eye(LISTS, WIDTH), torch.ones(SLICES, 16, 2))
    index, everything = fastscan.empty_index(codec, "l2"), []

    for sizes in appends:
        parts = [
            (
                random.integers(LISTS, size=rows),
                random.integers(256, size=(rows, SLICES // 2), dtype=np.uint8),
            )
            for rows in sizes
        ]
        fastscan.add_codes(
            index, sum(np.bincount(lists, minlength=LISTS) for lists, _ in parts), parts, torch.device("cpu")
        )
        index = faiss.deserialize_index(faiss.serialize_index(index))
        everything += parts

    ivf = faiss.downcast_index(index.index)
    expected = converted_by_faiss(ivf, *map(np.concatenate, zip(*everything, strict=True)))
    assert index.ntotal == sum(map(sum, appends))
    assert faiss.serialize_index(ivf).tobytes() == faiss.serialize_index(expected).tobytes()
