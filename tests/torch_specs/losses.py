"""Losses and distances."""

import torch
import torch.nn.functional as F
from torch import nn

from .entry import NO_HALF, between, fn, given, integers, mod, positive, probabilities, signs

X = (6, 7)
LABELS = integers(0, 7, 6)
SOME_IGNORED = given([3, -100, 0, 6, -100, 2])
WEIGHTS = [0.5, 1.0, 2.0, 0.25, 1.5, 3.0, 0.75]


def reduced_each_way(loss, **options):
    return lambda *xs: tuple(loss(*xs, reduction=r, **options) for r in ("none", "mean", "sum"))


SPECS = {
    "cross_entropy": fn(reduced_each_way(F.cross_entropy), X, LABELS),
    "cross_entropy_ignored": fn(F.cross_entropy, X, SOME_IGNORED),
    "cross_entropy_smoothed": mod(
        lambda: nn.CrossEntropyLoss(torch.tensor(WEIGHTS), label_smoothing=0.1), X, SOME_IGNORED
    ),
    "cross_entropy_soft": fn(F.cross_entropy, X, probabilities(*X)),
    "cross_entropy_pixels": mod(
        lambda: nn.CrossEntropyLoss(ignore_index=1), (2, 4, 3, 5), integers(0, 4, 2, 3, 5)
    ),
    "nll_weighted": fn(F.nll_loss, X, LABELS, positive(7), grad=False),
    "mse": fn(reduced_each_way(F.mse_loss), X, X),
    "l1": fn(F.l1_loss, X, X),
    "smooth_l1": fn(reduced_each_way(F.smooth_l1_loss, beta=0.5), X, X),
    "huber": mod(lambda: nn.HuberLoss(delta=0.7), X, X),
    "binary_cross_entropy": fn(F.binary_cross_entropy, between(0.05, 0.95, *X), between(0, 1, *X)),
    "binary_logits": mod(
        lambda: nn.BCEWithLogitsLoss(torch.ones(6, 1), pos_weight=torch.tensor(WEIGHTS)),
        X,
        between(0, 1, *X),
    ),
    "kl": fn(
        lambda x, p: F.kl_div(x.log_softmax(-1), p, reduction="batchmean"), X, probabilities(*X)
    ),
    "kl_log_target": fn(reduced_each_way(F.kl_div, log_target=True), X, X),
    "poisson": fn(lambda x, y: F.poisson_nll_loss(x, y, full=True), X, positive(*X)),
    "hinge": fn(F.hinge_embedding_loss, X, signs(*X), grad=False),
    "soft_margin": fn(F.soft_margin_loss, X, signs(*X), grad=False),
    "margin_ranking": mod(lambda: nn.MarginRankingLoss(0.3), (9,), (9,), signs(9)),
    "multi_margin": fn(F.multi_margin_loss, X, LABELS, dtypes=NO_HALF),
    "triplet": mod(lambda: nn.TripletMarginLoss(swap=True), X, X, X),
    "cosine": fn(F.cosine_similarity, X, (1, 7)),
    "cosine_embedding": fn(F.cosine_embedding_loss, X, X, given([1, -1, -1, 1, -1, 1])),
}
