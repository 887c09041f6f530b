"""What is judged is the very kernel that the user gave, under the user's own switches."""

import collections
import contextlib
import dataclasses
import functools
import os
import re
import shlex
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import Input
from jaxval.targets import configuration
from jaxval.targets.naming import kernel_address, load_kernel
from tests import runs, support, troubled_kernels
from tests.support import needs_torch

RIGHT = "import numpy as np\ndef f(x): return np.abs(x)\n"
WRONG = "import numpy as np\ndef f(x): return np.zeros_like(x)\n"
RUN = ("run", "--op", "abs", "--dtype", "float32", "--suite", "acl", "--workers", 1)


def check(kernel, **options):
    return jaxval.check("abs", kernel, dtypes="float32", suite="acl", **options)


def message_of(report):
    with contextlib.suppress(AssertionError):
        report.assert_ok()
    return str(report)


def replayed(report):
    return runs.in_process(*shlex.split(re.search("replay: jaxval (.*)", message_of(report))[1]))


def tiled(x, tile=None):
    y = np.abs(x)
    y.reshape(-1)[tile or y.size :] = 0
    return y


def product(a, b):
    return a @ b


class FileTest(support.TestCase):
    def test_files_of_one_name_are_told_apart(self):
        right, wrong = self.module("k.py", RIGHT), self.module("k.py", WRONG)
        self.assertEqual(
            [check(f"{path}:f").ok for path in (right, wrong, right)], [True, False, True]
        )
        with mock.patch.dict(
            os.environ, PYTHONPATH=f"{right.parent}:{wrong.parent}:{support.ROOT}"
        ):
            self.assertEqual(runs.in_process(*RUN, "--kernel", f"{wrong}:f")[0], 1)

    @parameterized.parameters("operator.py", "numpy.py", "my-kernel.v2.py", "json/k.py")
    def test_a_file_named_as_another_module(self, name):
        folder = self.folder()
        path = self.module(name, "def abs(x): return x * 0", folder)
        if path.parent != folder:
            (path.parent / "__init__.py").touch()
        self.assertFalse(check(f"{path}:abs", arrays="numpy").ok)
        self.assertEqual(__import__("operator").abs(-1), 1)

    def test_a_file_that_was_edited_is_loaded_again(self):
        path = self.module("k.py", "from helper import f")
        helper = self.module("helper.py", RIGHT, path.parent)
        self.assertTrue(check(f"{path}:f").ok)
        helper.write_text(RIGHT.replace("abs", "sin"))
        self.assertFalse(check(f"{path}:f").ok)

    def test_resume_tells_kernels_apart_whose_names_are_not_recorded(self):
        path = self.module("k.py", RIGHT + "def g(x): return np.negative(x)")
        run = (*RUN, "--out", self.folder() / "out", "--resume", "--kernel")
        kernels = f"{path}:f", f"{path}:g"
        self.assertEqual([runs.in_process(*run, k, KERNEL=k)[0] for k in kernels], [0, 2])

    def test_each_file_gets_the_modules_beside_it(self):
        paths = [self.module("k.py", "from helper import f") for _ in range(2)]
        for path, source in zip(paths, (RIGHT, WRONG)):
            self.module("helper.py", source, path.parent)
        self.assertEqual([check(f"{path}:f").ok for path in paths], [True, False])

    def test_a_module_name_that_is_taken_is_refused(self):
        path = self.module("operator.py", "def abs(x): return x * 0")
        with (
            contextlib.chdir(path.parent),
            self.assertRaisesRegex(jaxval.UsageError, "operator.py"),
        ):
            load_kernel("operator:abs")

    def test_a_file_in_a_package_keeps_its_relative_imports(self):
        folder = self.folder()
        self.module("pkg/__init__.py", "", folder)
        self.module("pkg/impl.py", RIGHT, folder)
        self.assertTrue(check(f"{self.module('pkg/k.py', 'from .impl import f', folder)}:f").ok)

    @parameterized.named_parameters(
        ("imported", "from helper import f"),
        ("imported_in_the_call", "import numpy\ndef f(x):\n from helper import f\n return f(x)"),
        ("by_a_call", "import importlib\ndef f(x): return importlib.import_module('helper').f(x)"),
    )
    def test_resume_notices_an_edit_to_another_module(self, source):
        kernel = self.module("mine.py", source)
        helper = self.module("helper.py", RIGHT, kernel.parent)
        run = (*RUN, "--arrays", "numpy", "--kernel", f"{kernel}:f", "--resume")
        run += ("--out", self.folder() / "out")
        self.assertEqual([runs.in_process(*run)[0] for _ in range(2)], [0, 0])
        helper.write_text(WRONG)
        status, output = runs.in_process(*run)
        self.assertEqual(status, 2)
        self.assertIn("kernel_source", output)


class PartialTest(support.TestCase):
    @parameterized.named_parameters(("bare", lambda f: f), ("jitted", jax.jit))
    def test_bound_keywords_stay_bound(self, wrap):
        seen = set()

        def rms(x, *, epsilon=1e-5, **others):
            seen.add(epsilon)
            raise NotImplementedError

        report = jaxval.check(
            "rms_norm", wrap(functools.partial(rms, epsilon=0.1)), dtypes="float32"
        )
        self.assertEqual(seen, {0.1})
        self.assertIn("binds epsilon: pin it too", str(report))

    def test_a_replay_has_the_keywords(self):
        status, output = replayed(check(functools.partial(tiled, tile=8)))
        self.assertEqual(status, 1)
        self.assertIn("1 of 9 elements are wrong", output)

    def test_no_replay_is_printed_for_a_kernel_that_has_no_name(self):
        impostor = functools.wraps(tiled)(lambda x: tiled(x, 8))
        for kernel in (impostor, functools.partial(tiled, tile=np.int8(8)), lambda x: tiled(x, 8)):
            message = message_of(check(kernel))
            self.assertNotIn("replay:", message)
            self.assertIn("saved case: ", message)

    def test_an_address_leads_back(self):
        path = self.module(
            "mine.py",
            """
            import functools, jax
            def plain(x, *, label=""): return x
            jitted, bound = jax.jit(plain), functools.partial(plain, label=object())
            class Holder:
                @classmethod
                def apply(cls, x): return x
            class Heir(Holder): pass
            """,
        )
        for name in ("plain", "jitted", "bound", "Heir.apply", "plain(label='a:b)')"):
            self.assertEqual(kernel_address(load_kernel(f"{path}:{name}")), f"{path}:{name}")


class DefaultsTest(support.TestCase):
    """The defaults differ between releases, so this is worth running under each."""

    def assert_starts_at_defaults(self, module):
        script = f"import {module}, jaxval.targets.configuration as c; print(c.current())"
        unset = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
        with mock.patch.dict(os.environ, unset, clear=True):
            fresh = support.python("-c", script, PYTHONPATH=os.pathsep.join(sys.path))
        self.assertEqual(fresh.stdout, "{}\n", fresh.stderr)

    def test_jax_starts_with_no_changed_switch(self):
        self.assert_starts_at_defaults("jax.experimental.pallas")

    @needs_torch
    def test_torch_starts_with_no_changed_switch(self):
        self.assert_starts_at_defaults("torch")

    @parameterized.parameters(((0, 10, 0), False), ((0, 11, 2), False), ((0, 12, 0), True))
    def test_a_default_is_that_of_the_release(self, release, default):
        name = "jax_softmax_custom_jvp"
        self.addCleanup(configuration.adopt, configuration.current())
        with mock.patch.object(jax, "__version_info__", release):
            configuration.adopt({name: not default})
            self.assertEqual(configuration.current(), {name: not default})
            configuration.adopt({})
            self.assertIs(jax.config.values[name], default)


class SwitchesTest(support.TestCase):
    def test_workers_have_the_callers_x64(self):
        def narrowing(x):
            return (x.astype(jnp.float32) * 2).astype(x.dtype)

        with jax.enable_x64():
            right, wrong = (
                jaxval.check_function(k, lambda x: x * 2, Input((9,), "float64"), isolate=True)
                for k in (lambda x: jnp.multiply(x, 2), narrowing)
            )
        self.assertEqual((right.ok, {f.reason for f in wrong.failures}), (True, {"wrong values"}))
        self.assertIs(right.header["flags"]["jax_enable_x64"], True)

    @parameterized.parameters({"isolate": True, "workers": 1}, {"opt_in": "jit"})
    def test_a_precision_holds_for_the_run_the_shrinking_and_the_replay(self, **options):
        inputs = Input(("m", 8)), Input((8, 4))
        with jax.default_matmul_precision("F16_F16_F16"):
            report = jaxval.check_function(
                product,
                functools.partial(jnp.dot, precision="highest"),
                *inputs,
                device="cpu",
                **options,
            )
        self.assertEqual(
            {r.status for r in report.results if r.case.fill.name == "normal"}, {"fail"}
        )
        self.assertNotEmpty(report.shrunk(report.groups[0].leader).outputs)
        self.assertEqual(replayed(report)[0], 1)
        self.assertIsNone(jax.config.jax_default_matmul_precision)

    @needs_torch
    def test_workers_have_the_callers_tf32(self):
        import torch

        def kernel(x):
            import torch

            flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
            return torch.abs(x) * (flags == (True, False))

        before = configuration.current()
        self.addCleanup(configuration.adopt, before)
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = True, False
        report = check(kernel, isolate=True, workers=1)
        self.assertTrue(report.ok)
        self.assertIs(report.header["flags"]["torch.backends.cudnn.allow_tf32"], False)

    def test_workers_have_the_globals_that_the_caller_has_set(self):
        path = self.module(
            "tuned.py",
            """
            import numpy as np
            FACTOR, is_ready, absolute = 1, False, None
            def f(x):
                global is_ready, absolute
                if not is_ready:
                    is_ready, absolute = True, np.abs
                return absolute(x) * FACTOR
            """,
        )
        kernel = load_kernel(f"{path}:f")
        self.assertTrue(check(kernel).ok)
        kernel.__globals__["FACTOR"] = 2
        isolated = check(kernel, isolate=True, workers=1)
        self.assertEqual({failure.reason for failure in isolated.failures}, {"wrong values"})

    def test_a_saved_case_sets_no_other_option(self):
        with self.assertRaisesRegex(jaxval.UsageError, "unknown switch"):
            configuration.adopt({"jax_dump_ir_to": "anywhere"})

    @needs_torch
    def test_torch_compile_never_goes_eager(self):
        import torch

        def backend(graph, inputs):
            return lambda *xs: [-y for y in graph(*xs)]

        kernel = torch.compile(lambda x: torch.abs(x) + 1, backend=backend, dynamic=False)
        for size in range(1, 12):  # as a benchmark in the same notebook might have done
            kernel(torch.ones(size, size))
        report = jaxval.check_function(
            kernel, lambda x: abs(x) + 1, Input(("a", "b")), arrays="torch"
        )
        self.assertGreater(len({r.case.program for r in report.results}), 9)
        self.assertEqual({result.status for result in report.results}, {"fail"})


Range, Swapped = collections.namedtuple("Range", "lo hi"), collections.namedtuple("S", "hi lo")
Boxed = dataclasses.make_dataclass("Boxed", ["hi", "lo"])


class OutputsTest(parameterized.TestCase):
    @parameterized.parameters(
        (Range, Swapped),
        (dict, collections.OrderedDict),
        (dict, Range),
        (Range, dict),
        (dict, Boxed),
    )
    def test_named_outputs_go_by_name(self, of_spec, of_kernel):
        def check(lo, hi):
            return jaxval.check_function(
                lambda x: of_kernel(lo=lo(x), hi=hi(x)),
                lambda x: of_spec(lo=x.min(), hi=x.max()),
                np.float32([1, 2, 3]),
                arrays="jax",
            )

        check(jnp.min, jnp.max).assert_ok()
        self.assertRegex(str(check(jnp.max, jnp.min)), "wrong values in 1 case, in output (lo|hi)")

    @parameterized.named_parameters(
        ("tuple", lambda x: (x.min(), x.max()), Range, True),
        (
            "other_names",
            lambda x: collections.namedtuple("P", "a b")(x.min(), x.max()),
            Range,
            True,
        ),
        ("tuple_for_dict", lambda x: (x.max(), x.min()), dict, False),
        ("other_keys", lambda x: {"a": x.max(), "b": x.min()}, dict, False),
        ("moved", lambda x: collections.namedtuple("P", "hi b")(x.min(), x.max()), Range, False),
    )
    def test_order_decides_only_where_it_is_clear(self, kernel, of_spec, is_ok):
        report = jaxval.check_function(
            kernel, lambda x: of_spec(lo=x.min(), hi=x.max()), np.float32([1, 2, 3])
        )
        self.assertEqual([f.reason for f in report.failures], [] if is_ok else ["wrong type"])


class StickyErrorTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch("jaxval.runner.health.Health._culprit", ""))

    def test_an_ordinary_failure_to_launch_stops_nothing(self):
        def kernel(x):
            if x.size == 210:
                raise ValueError("kernel launch failed: invalid configuration argument")
            return np.abs(x)

        report = jaxval.check("abs", kernel, dtypes="float32", shapes=[(210,), (3, 5)])
        self.assertRegex(repr(report), r"FAILED: \d+ pass, \d+ error")

    def test_the_case_that_did_it_is_named_and_later_checks_stop(self):
        is_dead = False

        def kernel(x):
            nonlocal is_dead
            is_dead |= x.size > 4000
            if is_dead:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            return np.abs(x)

        shapes = [(3, 5), (4099,), (7,)]
        report = jaxval.check("abs", kernel, dtypes="float32", shapes=shapes)
        self.assertEqual([failure.id for failure in report.failures], ["abs/float32/4099/normal"])
        self.assertIn("isolate=True", str(report))
        self.assertNotIn("shrunk", str(report))
        with self.assertRaisesRegex(jaxval.UsageError, "abs/float32/4099/normal has left"):
            jaxval.check("abs", kernel, dtypes="float32")
        self.assertTrue(jaxval.check("abs", troubled_kernels.right, dtypes="float32").ok)


if __name__ == "__main__":
    absltest.main()
