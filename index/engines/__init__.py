"""Nearest-neighbour search in torch, on whichever device is at hand."""
