"""Two ways to score pages of codes against groups of queries, and the check that they agree."""

from collections.abc import Callable

import torch
from torch import Tensor

from index.engines.pages import Pages, Products
from index.engines.scoring import multiply
from index.engines.trust import passes

# Writes each product's distances into (slots, page size) scores.
Multiplier = Callable[[Pages, Products, Tensor], None]

GROUP_SIZES = {"cpu": (1, 2, 4, 8, 16, 32, 64, 128, 256), "cuda": (16, 64, 128)}
BATCH_NUMBERS = {"cpu": 1 << 21, "cuda": 1 << 26}


def torch_products(pages: Pages, work: Products, scores: Tensor) -> None:
    members = work.groups.shape[1]
    per_product = (members + pages.size) * pages.width + members * pages.size
    step = max(1, BATCH_NUMBERS[scores.device.type] // per_product)
    for owners, parts, numbers in zip(*(column.split(step) for column in work[-3:]), strict=True):
        pairs = work.groups[owners]
        products = multiply(work.weights[pairs], pages.decode(numbers)).add_(pages.biases[numbers][:, None])
        scores[work.first_slots[pairs] + parts[:, None]] = products.add_(work.constants[pairs][:, :, None])


def _agree(pages: Pages, members: int) -> bool:
    """On one group of random queries, against the first and the last page."""
    from index.engines.page_kernel import fused_products

    random, device = torch.Generator().manual_seed(0), pages.codes.device
    weights, constants = (
        torch.randn(members, size, generator=random).to(device) for size in (pages.width, 1)
    )
    pairs, both = torch.randperm(members, generator=random).to(device), torch.arange(2, device=device)
    pairing = weights.to(pages.words.dtype), constants.flatten(), 2 * pairs, pairs[None]
    work = Products(*pairing, 0 * both, both, both * (len(pages.codes) - 1))
    fused, plain = torch.full((2, 2 * members, pages.size), torch.nan, device=device)
    fused_products(pages, work, fused)
    torch_products(pages, work, plain)
    return torch.allclose(fused, plain, rtol=1e-4, atol=1e-4 * pages.width * float(pages.words.abs().max()))


def trusted_products(pages: Pages) -> Multiplier:
    """The kernel if it gives the same answers as torch for these pages, at each size that a GPU groups by."""
    if not passes(lambda: all(_agree(pages, size) for size in GROUP_SIZES["cuda"]), pages.codes.device):
        return torch_products
    from index.engines.page_kernel import fused_products

    return fused_products
