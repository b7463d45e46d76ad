import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datastore.errors import UserError
from index.config import parse_bytes
from index.recipe import Compressed, choose, parse

ROWS = st.integers(0, 100).map(lambda tenths: int(10 ** (tenths / 10)))
WIDTHS = st.sampled_from([1, 2, 3, 17, 48, 300, 576, 768, 4096])


@given(ROWS, WIDTHS, st.integers(1, 13))
def test_a_choice_fits_the_budget_or_the_stated_minimum_does(rows, dimension, digits):
    budget = 10**digits
    try:
        recipe = choose(rows, dimension, budget)
    except UserError as error:
        budget = parse_bytes(re.search(r"--memory (\S+)", str(error)).group(1))
        recipe = choose(rows, dimension, budget)
        with pytest.raises(UserError):
            choose(rows, dimension, int(budget * 0.89))

    assert recipe.size(rows, dimension) <= budget
    assert parse(recipe.factory, dimension) == recipe


def test_small_stores_get_a_flat_index_if_it_fits():
    assert choose(50, 768, 10**9).factory == "Flat"
    assert isinstance(choose(9000, 768, 5 * 10**6), Compressed)


def test_less_memory_gives_shorter_codes():
    slices = [choose(750_000_000, 1024, gigabytes * 10**9).slices for gigabytes in (100, 40, 15)]
    assert slices[0] > slices[1] > slices[2]


def test_a_budget_below_the_index_size_gets_an_estimate_and_a_remedy():
    with pytest.raises(UserError, match=r"minimum of 54\.0GB.*budget is 16\.0GB.*--memory 55G"):
        choose(750_000_000, 1024, 16 * 10**9, "IVF4096,PQ64np")


@pytest.mark.parametrize("factory", ["", "nonsense", "IVF16,PQ7", "PCAR64,IVF0,PQ32x4fsr"])
def test_a_factory_that_faiss_rejects(factory):
    with pytest.raises(UserError, match="leave --factory out"):
        choose(100_000, 64, 10**9, factory)
