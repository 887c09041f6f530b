"""What several families of faults share."""

import numpy as np

from jaxval import reference
from tests.blind_corpus.second.kit import rounded


def channels_last(op, x):
    return np.moveaxis(x, op.layout.index("C"), -1)


def in_layout(op, x):
    return np.moveaxis(x, -1, op.layout.index("C"))


def is_padded(op):
    return any(map(any, op.padding))


def chopped(x, bits):
    """As float32, with the lowest `bits` cleared."""
    return (np.array(x, np.float32).view(np.uint32) >> bits << bits).view(np.float32).astype(float)


def narrow_sum(parts, dtype):
    total = 0.0
    for part in parts:
        total = rounded(total + part, dtype)
    return total


def close(tolerance, *sources, **attrs):
    """One call, judged by its distance from the reference and not by jaxval's bound."""

    def witness(kernel, at):
        inputs = [at.make(source) for source in sources]
        expected = getattr(reference, at.name)(*inputs, **attrs)
        return bool(np.allclose(kernel(*inputs, **attrs), expected, 0, tolerance))

    return witness


def in_turn(*witnesses):
    """Several calls, one after another."""
    return lambda kernel, at: min(witness(kernel, at) for witness in witnesses)


def updated(position, *sources, **attrs):
    """Two calls, between which one input is updated in place, as an optimizer would."""

    def witness(kernel, at):
        inputs = [at.make(source) for source in sources]
        kernel(*inputs, **attrs)
        inputs[position][...] = at.make(sources[position])
        return at.judge(kernel, *inputs, **attrs)

    return witness


def kept(*sources, **attrs):
    """Two calls, with the first result read after the second."""

    def witness(kernel, at):
        inputs = [at.make(source) for source in sources]
        first = kernel(*inputs, **attrs)
        kernel(*map(at.make, sources), **attrs)
        return at.agrees(first, *inputs, **attrs)

    return witness


def reread(*sources, **attrs):
    """One call, whose inputs the program goes on to use."""

    def witness(kernel, at):
        inputs = [at.make(source) for source in sources]
        before = [x.copy() for x in inputs]
        output = kernel(*inputs, **attrs)
        return at.agrees(output, *before, **attrs) and all(map(np.array_equal, inputs, before))

    return witness
