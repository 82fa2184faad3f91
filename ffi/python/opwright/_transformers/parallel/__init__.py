"""A model that is split over ranks, by transformers' plans for tensor and expert parallelism.

`shares` reads a plan, and says which part of each weight a rank holds. `splitting` cuts the weights, and
turns the layers whose results must be joined into those of `layers`. They reach each other through `ranks`,
and `parts` are their replacements. Every other layer is then an ordinary one that is smaller.
"""
