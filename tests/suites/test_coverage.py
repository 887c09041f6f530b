"""What the generator promises, shown on the calls that a kernel really receives.

Each test sorts the calls into classes by rules of its own, which the generator does not share.
"""

import functools
import itertools
import math

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import catalog
from jaxval.cases.covering import Covering, Effort
from jaxval.cases.space import Space, only_with
from jaxval.cli import listing
from jaxval.core.errors import UsageError
from jaxval.suites.scope import Scope
from jaxval.suites.sketches import CALLED, COMPILED, Sketcher
from jaxval.targets.interface import Interface

OPERATORS = [name for name, op in catalog.operators().items() if catalog.is_builtin(op)]


def received(op, **options):
    """The inputs and the attributes of each call, for a kernel that takes every attribute."""
    reference, calls = catalog.lookup(op).reference, []

    @functools.wraps(reference)
    def kernel(*inputs, **attrs):
        calls.append((inputs, attrs))
        raise NotImplementedError

    jaxval.check(op, kernel, dtypes="float32", arrays="numpy", **options)
    return calls


def size_class(size):
    if size < 8:
        return "1" if size == 1 else "small"
    if size > 256:
        return "past a tile" if size <= 513 else "long"
    return "ragged" if size & (size - 1) else "a power of two"


SIZES = ("1", "small", "a power of two", "ragged", "past a tile")


class CoverageTest(parameterized.TestCase):
    def assert_covers(self, rows, strength, **wanted):
        for names in itertools.combinations(wanted, strength):
            found = {tuple(row[name] for name in names) for row in rows}
            due = set(itertools.product(*(wanted[name] for name in names)))
            self.assertEmpty(due - found, names)

    def test_each_common_layer_names_classes_of_its_space(self):
        spaces = [catalog.lookup(name).space for name in OPERATORS]
        named = [
            (space, pair) for space in spaces for each in space.layers for pair in each.items()
        ]
        self.assertNotEmpty(named)
        for space, (factor, label) in named:
            if factor in space.factors:
                self.assertIn(label, [each.label for each in space.factors[factor]])

    def test_conv2d(self):
        rows = []
        for (x, w, *bias), attrs in received("conv2d"):
            is_last = attrs["layout"] == "NHWC"
            taps = w.shape[:2] if is_last else w.shape[2:]
            groups, channels = attrs["groups"], x.shape[3 if is_last else 1]
            grouping = "depthwise" if groups == channels else "several"
            rows.append(
                attrs
                | {"taps": taps, "bias": bool(bias), "is_padded": any(map(any, attrs["padding"]))}
                | {"groups": 1 if groups == 1 else grouping}
                | {"channels": size_class(channels)}
                | {"is_long": w.size // w.shape[3 if is_last else 0] > 256}
            )
        paths = {
            "taps": [(size, size) for size in (1, 3, 5, 7)],
            "stride": [(1, 1), (2, 2)],
            "groups": [1, "depthwise", "several"],
            "layout": ["NHWC", "NCHW"],
        }
        self.assert_covers(rows, 3, **paths)
        self.assert_covers(rows, 2, **paths, channels=SIZES[1:4])
        self.assert_covers(rows, 2, **paths | {"taps": paths["taps"][:3]}, channels=SIZES[1:])
        others = {
            "bias": [False, True],
            "dilation": [(1, 1), (2, 2)],
            "activation": [None, "relu", "relu6"],
        }
        self.assert_covers(rows, 2, **paths, **others)
        del paths["groups"]  # a depthwise sum is as long as its filter, and no longer
        self.assert_covers(rows, 2, **paths, **others, is_long=[False, True])

    def test_pool2d(self):
        self.assert_covers(
            [attrs for _, attrs in received("pool2d")],
            3,
            window=[(size, size) for size in (1, 2, 3, 5, 7)],
            stride=[(1, 1), (2, 2)],
            kind=["avg", "max", "l2"],
            ceil_mode=[False, True],
            exclude_padding=[False, True],
            layout=["NHWC", "NCHW"],
        )

    def test_attention(self):
        rows = []
        for (q, k, _, *mask), attrs in received("attention", layout="BHSD"):
            sizes = {"queries": size_class(q.shape[2]), "keys": size_class(k.shape[2])}
            shared = {"shares": q.shape[1] > k.shape[1], "depth": q.shape[3]}
            rows.append(attrs | sizes | shared | {"mask": mask[0].dtype.name if mask else None})
        flags = {"causal": [False, True], "shares": [False, True]}
        masks = [None, "bool", "float32"]
        self.assert_covers(rows, 2, **flags, mask=masks, depth=[64, 80, 96, 128, 256])
        self.assert_covers(rows, 2, **flags, mask=masks, queries=SIZES[:4], keys=SIZES[:4])
        self.assert_covers(rows, 3, **flags, queries=["1", "small"], keys=SIZES[:4])

    def test_a_square_matrix_meets_a_row_and_a_column(self):
        pairs = {(x.shape, y.shape) for (x, y), _ in received("add") if x.ndim == 2}
        squares = [(x[0], y) for x, y in pairs if x[0] == x[1] > 1]
        self.assertTrue(any(y == (size, 1) for size, y in squares))
        self.assertTrue(any(y in ((size,), (1, size)) for size, y in squares))

    def test_named_dimensions(self):
        rows = []

        def kernel(a, b):
            rows.append(dict(zip("mkn", (*a.shape, b.shape[1]))))
            raise NotImplementedError

        a, b = jaxval.Input(("m", "k")), jaxval.Input(("k", "n"))
        jaxval.check_function(kernel, jnp.matmul, a, b, arrays="numpy")
        classes = [{name: size_class(size) for name, size in row.items()} for row in rows]
        self.assert_covers(classes, 2, m=SIZES, k=SIZES, n=SIZES)
        for name in "mkn":
            self.assertGreater(max(row[name] for row in rows), 2**17)
        self.assertTrue(any(row["m"] == row["k"] > 1 for row in rows))

    def test_six_names_stay_within_the_budget(self):
        x = jaxval.Input(tuple("abcdef"))
        report = jaxval.check_function(np.negative, jnp.negative, x, arrays="numpy")
        self.assertTrue(report.ok)
        # The fills of a program are budgeted at 130,000 elements.
        elements = sum(result.case.program.elements for result in report.results)
        self.assertLess(elements, CALLED.programs * 130_000)

    def test_sizes_follow_what_a_spec_requires(self):
        seen = set()

        def halves(x):
            seen.add(x.shape[0])
            return x.reshape(-1, 4)[:, 0]

        report = jaxval.check_function(halves, halves, jaxval.Input(("n",)), arrays="numpy")
        self.assertNotIn("refuses", str(report))
        self.assertGreater(max(seen), 2**17)

    @parameterized.parameters(OPERATORS)
    def test_every_class_of_an_operator_occurs(self, name):
        operator = catalog.lookup(name)
        interface = Interface(frozenset(operator.attribute_names), own=True)
        sketcher = Sketcher(operator, interface, Scope("quick", operator.dtypes), True)
        rows = sketcher.cover(CALLED._replace(strength=1)).rows
        found = {pair for row in rows for pair in row.classes.items()}
        due = {(name, c) for name, classes in operator.space.factors.items() for c in classes}
        self.assertEmpty([(name, c.label) for name, c in due - found if c.label != "0"])

    def test_the_listing_shows_the_space_and_its_limits(self):
        text = " ".join("".join(listing.lines(["attention"], markdown=False)).split())
        self.assertIn("32; 64; 80; 96; 128; 256", text)
        self.assertIn(f"gets {COMPILED.programs} programs, of up to", text)


class CoveringTest(parameterized.TestCase):
    def rows(self, space, work=lambda point: 1, **limits):
        def cost(point):
            try:
                for name in space.factors:
                    point[name]
            except UsageError:
                return None
            return work(point)

        effort = Effort(2, 1000, 0, math.inf, math.inf, math.inf)._replace(**limits)
        return [dict(row.point) for row in Covering(space, {}, cost, effort, "seed").rows]

    def test_every_pair_takes_few_rows(self):
        rows = self.rows(Space(tuple, dict.fromkeys("abcdefgh", (1, 2, 3, 4))))
        for a, b in itertools.combinations("abcdefgh", 2):
            self.assertLen({(row[a], row[b]) for row in rows}, 16)
        self.assertLess(len(rows), 40)

    def test_a_class_that_needs_another_gets_it(self):
        factors = {"mode": ("edge", "constant"), "value": (0, *only_with("mode", "constant", 7))}
        pairs = {(row["mode"], row["value"]) for row in self.rows(Space(tuple, factors))}
        self.assertEqual(pairs, {("edge", 0), ("constant", 0), ("constant", 7)})

    def test_no_row_is_larger_than_the_limit(self):
        space = Space(tuple, dict.fromkeys("abc", (1, 10, 100)))
        rows = self.rows(space, lambda point: math.prod(point.values()), room=10, largest=1000)
        self.assertEqual(max(math.prod(row.values()) for row in rows), 1000)
        self.assertLen({(row["a"], row["b"]) for row in rows}, 8)


if __name__ == "__main__":
    absltest.main()
