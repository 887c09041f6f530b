"""Times checks of right kernels with this checkout and with another, in turns, in CPU seconds.

The best of several runs counts, which leaves compiling out.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ROUNDS = 2


def checks():
    import jax
    import jax.numpy as jnp
    import numpy as np

    import jaxval
    from tests.deep_corpus import MODELS

    def deep(name, blocks, dtype, **options):
        built = next(m for m in MODELS if m.name == name).build(blocks, jnp.dtype(dtype))
        kernel = built.right["jitted"]
        return partial(jaxval.check_function, kernel, built.spec, *built.inputs, **options)

    def shallow(spec, *shapes):
        return partial(jaxval.check_function, jax.jit(spec), spec, *map(jaxval.Input, shapes))

    floats = {"dtypes": ["float32"], "arrays": "numpy"}
    return {
        "sharp: matmul as an operator": partial(
            jaxval.check, "matmul", lambda a, b: a @ b, **floats
        ),
        "sharp: exp as an operator": partial(jaxval.check, "exp", np.exp, **floats),
        "sharp: softmax of 64 by 4096": shallow(jax.nn.softmax, (64, 4096)),
        "sharp: product of 512 cubed": shallow(
            partial(jnp.dot, precision="highest"), *[(512, 512)] * 2
        ),
        "deep: 8 transformer blocks": deep("gpt2", 8, "bfloat16"),
        "deep: 4 with gradients": deep("llama", 4, "float32", gradients=True),
        "deep: 8 convolution blocks with gradients": deep("resnet", 8, "bfloat16", gradients=True),
        "deep: 4 that end in a loss": deep("mobilenet_loss", 4, "float32"),
    }


def seconds(check):
    started = time.process_time()
    check()
    return time.process_time() - started


def timed_with(checkout):
    """The corpus comes from this checkout, and jaxval from the one given."""
    program = (
        f"import sys, json, jaxval; sys.path.insert(0, {str(ROOT)!r})\n"
        "from benchmarks.judging_speed import checks, seconds\n"
        "print(json.dumps({n: min(seconds(c), seconds(c)) for n, c in checks().items()}))"
    )
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", program]
    return json.loads(subprocess.check_output(command, cwd=checkout, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout of the release to compare with")
    other = parser.parse_args().other
    rounds = [(timed_with(ROOT), timed_with(other)) for _ in range(ROUNDS)]
    for name in rounds[0][0]:
        ours, theirs = (min(each[name] for each in side) for side in zip(*rounds))
        print(f"{name}: {ours:.2f} s against {theirs:.2f} s, {ours / theirs:.2f}x")


if __name__ == "__main__":
    main()
