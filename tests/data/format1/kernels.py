"""The kernels whose failures the files beside this one hold."""

import numpy as np


def absolute(x):
    return np.where(x < 0, -x, x)


def extremes(x):
    return {"lo": np.min(x), "hi": np.min(x)}


def mended_extremes(x):
    return {"lo": np.min(x), "hi": np.max(x)}
