import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from datastore.batches import causal_batches, pair_batches
from datastore.plan import Part
from datastore.storage import Folder
from datastore.tokens import TokenFiles
from datastore.windows import Span, Windowing, record_tokens, text_tokens
from tests.reference import contexts

BOS = 1


@st.composite
def corpora(draw):
    """Documents in which no token but BOS stands twice, and a way to window them."""
    context = draw(st.integers(2, 12))
    windowing = Windowing(context, draw(st.integers(1, context)), draw(st.sampled_from([None, BOS])))
    lengths = draw(st.lists(st.integers(1, 40), max_size=6)) + [draw(st.integers(2, 40))]
    documents = [list(range(100 * number + 2, 100 * number + 2 + n)) for number, n in enumerate(lengths)]
    if windowing.bos:
        documents = [[BOS, *ids[1:]] for ids in documents]
    return windowing, documents, np.concatenate([text_tokens(np.array(ids), windowing) for ids in documents])


def reads(span, windowing, budget, pack):
    """What the model would have read at each row's key."""
    found = {}
    for batch in causal_batches(span, budget, windowing.bos, pack):
        ids = batch.inputs["input_ids"]
        assert ids.shape[1] <= windowing.context
        assert ids.size <= budget or len(ids) == 1
        positions = batch.inputs.get("position_ids", np.indices(ids.shape)[1]).ravel()
        for row, pick in zip(batch.rows, batch.picks, strict=True):
            assert row not in found
            found[row] = ids.ravel()[pick - positions[pick] : pick + 1].tolist()
    return [found[row] for row in range(len(span.positions))]


def expected_reads(documents, windowing):
    return [
        read
        for ids in documents
        for read in contexts(ids, windowing.context, windowing.stride, windowing.bos)
    ]


def test_windows_by_hand():
    def windows(context, stride, bos=None):
        windowing = Windowing(context, stride, bos)
        span = Span.of(text_tokens(np.array([BOS, 2, 3, 4, 5, 6, 7]), windowing))
        return ["".join(map(str, read)) for read in reads(span, windowing, 100, False)]

    assert windows(4, 2) == ["1", "12", "123", "34", "345", "56"]
    assert windows(3, 3) == ["1", "12", "123", "4", "45", "456"]
    assert windows(4, 2, BOS) == ["1", "12", "123", "14", "145", "16"]
    assert windows(3, 3, BOS) == ["1", "12", "13", "134", "15", "156"]


@given(corpora(), st.integers(1, 60), st.booleans())
def test_every_value_comes_once_with_its_context(corpus, budget, pack):
    windowing, documents, tokens = corpus
    span = Span.of(tokens)

    assert span.values.tolist() == [token for ids in documents for token in ids[1:]]
    assert reads(span, windowing, budget, pack) == expected_reads(documents, windowing)


@given(corpora(), st.integers(1, 50), st.integers(1, 20), st.data())
def test_shards_and_pieces_change_no_row(corpus, shard_rows, piece_rows, data):
    windowing, documents, tokens = corpus
    folder, parts = Folder("memory://tokens"), []
    for number, some in enumerate(np.split(tokens, [data.draw(st.integers(0, len(tokens)))])):
        folder.write(f"{number}.tokens", some.tobytes())
        parts.append(Part(str(number), len(some), int((some["label"] >= 0).sum()), 0, 0, False, {}, 0))
    files, found, start = TokenFiles(folder, parts, windowing), [], 0

    for stop, rows in files.cut(shard_rows):
        _, span = files.span(start, stop)
        assert 0 < rows == len(span.positions) <= shard_rows
        found += [read for piece in span.split(piece_rows) for read in reads(piece, windowing, 16, True)]
        start = stop

    assert found == expected_reads(documents, windowing)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=12), st.integers(1, 80))
def test_each_target_stays_with_its_source(lengths, budget):
    pairs = [
        (list(range(100 * n + 1, 100 * n + 1 + source)), list(range(100 * n + 50, 100 * n + 50 + target)))
        for n, (source, target) in enumerate(lengths)
    ]
    span = Span.of(
        np.concatenate([record_tokens(np.array(s + t), np.array(s + t), len(s)) for s, t in pairs])
    )
    found = {}

    for inputs, picks, rows in pair_batches(span, budget):
        for row, pick in zip(rows, picks, strict=True):
            line = pick // inputs["labels"].shape[1]
            found[row] = (
                inputs["input_ids"][line][inputs["attention_mask"][line]].tolist(),
                inputs["labels"].flat[pick],
            )

    assert [found[row] for row in sorted(found)] == [
        (source, token) for source, target in pairs for token in target
    ]
