"""A reproducer runs the very kernel that failed, in the way that the run did."""

import contextlib
import functools
import linecache
import shutil
import sys
import uuid
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest

import jaxval
from jaxval.core.result import ERROR
from jaxval.reproducer import choice
from jaxval.targets import configuration
from jaxval.targets.naming import load_kernel
from tests import reproducers
from tests.reproducers import COPIED, IMPORTED, RECORDED, first_failure, neg_failure, neg_script

SCALED = """
    import numpy as np
    BY = 1
    def scaled(x, by=1, how=""): return np.negative(x) * (BY * by + len(how))
    def mended(x): return np.negative(x)
    """
by = 2


def untested(session, saved, **changes):
    return choice.untested_script(session.target(saved.result.op), replace(saved, **changes))


class KernelTest(reproducers.TestCase):
    def test_a_partial_keeps_its_keywords(self):
        module = self.loaded(SCALED)
        session, saved = neg_failure(functools.partial(module.scaled, by=2))
        for text, way in ((saved.reproducer, COPIED), (untested(session, saved), IMPORTED)):
            self.assert_shows_wrong_values(text, way, folder=self.modules)
            self.assert_shows_wrong_values(text, way, f"{module.__file__}:scaled")
            for right in ("scaled(by=1)", "mended"):
                self.assertEqual(self.run_script(text, f"{module.__file__}:{right}").returncode, 0)
        text = neg_script(functools.partial(module.scaled, how="fast"))
        self.assert_shows_wrong_values(text, IMPORTED, folder=self.modules)

    def test_a_partial_that_crashes_gets_a_script_that_crashes(self):
        source = """
            import os, numpy as np
            def kernel(x, fast=False): return os._exit(7) if fast and x.size == 210 else np.abs(x)
            """
        kernel = functools.partial(self.loaded(source).kernel, fast=True)
        with contextlib.chdir(self.modules):
            options = {"shapes": [(210,)], "isolate": True, "workers": 1}
            jaxval.check("abs", kernel, dtypes="int32", **options).save("out")
        (script,) = self.modules.glob("out/reproducers/*")
        self.assertEqual(self.run_script(script.read_text(), folder=self.modules).returncode, 7)

    def test_functions_that_read_no_enclosing_variable_are_copied(self):
        def plain(x):
            return np.abs(x)

        for kernel in (plain, [lambda x: np.negative(x), lambda x: np.negative(x) * by][1]):
            self.assert_shows_wrong_values(neg_script(kernel), COPIED)

    def test_an_enclosing_variable_is_not_taken_for_a_global(self):
        by = 3
        for kernel in (lambda x: np.negative(x) * by, lambda x, n=by: np.negative(x) * n):
            self.assertIn(RECORDED, neg_script(kernel))

    def test_a_kernel_jitted_on_the_spot_is_copied(self):
        kernel = jax.jit(self.loaded(SCALED).scaled, static_argnames="how")
        text = neg_script(functools.partial(kernel, by=2))
        self.assertIn("partial(jax.jit(scaled, static_argnames=['how']), by=2)", text)
        self.assertIn("jax.jit(imported('jax.numpy:abs'))", neg_script(jax.jit(jax.numpy.abs)))

    def test_the_modules_of_a_package_are_copied(self):
        package = f"package_{uuid.uuid4().hex}"
        self.module("from .sizes import TILE", f"{package}/__init__.py")
        sizes = """
            import inspect
            TILE = 2
            def abs(x): return -x
            SOURCE = inspect.getsource(abs)  # as Triton does
            """
        self.module(sizes, f"{package}/sizes.py")
        source = f"""
            import numpy, {package}.sizes
            from . import TILE, sizes as np
            def run(x):
                assert np.SOURCE.startswith("def abs")
                return numpy.asarray(np.abs(x) * TILE * {package}.sizes.TILE)
            """
        text = neg_script(f"{self.module(source, f'{package}/main.py')}:run")
        self.assert_shows_wrong_values(text, COPIED)
        self.assertEqual(self.run_script(text.replace("TILE = 2", "TILE = 1")).returncode, 0)

    def test_the_cells_of_a_notebook_are_copied(self):
        cells = [
            "import numpy as np\nBY = 'stale'\n",
            "BY = 2\ndef helper(x): return np.negative(x) * BY\n",
            "def kernel(x): return helper(x)\nprint('unrelated')\n",
        ]
        namespace = {"__name__": "__main__"}
        self.enter_context(mock.patch.dict(linecache.cache))
        for i, cell in enumerate(cells):
            linecache.cache[f"<cell {i}>"] = (len(cell), None, cell.splitlines(True), f"<cell {i}>")
            exec(compile(cell, f"<cell {i}>", "exec"), namespace)
        text = neg_script(namespace["kernel"])
        self.assert_shows_wrong_values(text, COPIED)
        self.assertNotRegex(text, "stale|unrelated")

    def test_state_set_at_run_time_never_makes_a_script_pass(self):
        module = self.loaded(SCALED)
        module.BY = 2
        session, saved = neg_failure(module.scaled)
        self.assert_shows_wrong_values(saved.reproducer, RECORDED, folder=self.modules)
        shown = self.run_script(untested(session, saved, address=None))
        self.assertEqual(shown.returncode, 3)
        self.assertIn("never tried", shown.stdout)

    def test_a_file_is_found_by_its_name_and_is_that_very_file(self):
        path = self.module("import numpy as np\ndef neg(x): return np.abs(x)", "operator.py")
        text = untested(*neg_failure(f"{path}:neg"))
        lost = self.run_script(text)
        self.assertEqual(lost.returncode, 2)
        self.assertIn("FILE.py:FUNCTION", lost.stderr)
        self.assert_shows_wrong_values(text, IMPORTED, f"{path}:neg")
        shutil.copy(path, self.elsewhere)
        self.assert_shows_wrong_values(text, IMPORTED, folder=self.folder())

    def test_the_switches_are_those_of_the_run(self):
        source = """
            import jax.numpy as jnp
            def kernel(x): return jnp.negative(x).astype(float)
            """
        kernel = load_kernel(f"{self.module(source)}:kernel")
        with configuration.adopted({"jax_enable_x64": True}):
            session, saved = neg_failure(kernel)
        before = list(sys.path), sys.argv, configuration.current()
        text = choice.tested_script(session.target("neg"), saved)
        self.assertEqual((sys.path, sys.argv, configuration.current()), before)
        self.assertIn(COPIED, text)
        with configuration.adopted({"jax_debug_nans": True}):
            untried = untested(session, saved)
        for each in (text, untried):
            self.assertIn("\njax.config.update('jax_enable_x64', True)\n", each)
            self.assertNotIn("jax_debug_nans", each)

    def test_indices_may_be_int64(self):
        source = """
            import numpy as np
            def kernel(x): return np.abs(x)
            def wide(x):
                assert x.dtype == np.int64
                return np.negative(x.astype(np.int32)).astype(np.int64)
            """
        path = self.module(source)
        session, saved = first_failure(ops=("neg",), kernel=f"{path}:kernel", dtypes=("int32",))
        target = session.target("neg")
        target = replace(target, interface=replace(target.interface, int64_inputs=frozenset({0})))
        (spec,) = target.operator.output_specs(saved.call)
        for may_be_int64 in (True, False):
            specs = (spec._replace(may_be_int64=may_be_int64),)
            operator = replace(target.operator, outputs=lambda call, specs=specs: specs)
            text = choice.untested_script(replace(target, operator=operator), saved)
            shown = self.run_script(text, f"{path}:wide")
            self.assertStartsWith(shown.stdout, "0 of" if may_be_int64 else "got int64")

    def test_not_implemented_is_an_exception_like_any(self):
        module = self.loaded(f"{SCALED}\n    def refusing(x): raise NotImplementedError(np.pi)")
        session, saved = neg_failure(functools.partial(module.scaled, by=2))
        result = replace(saved.result, status=ERROR, reason="NotImplementedError", mismatch=None)
        target = replace(session.target("neg"), kernel=module.refusing)
        text = choice.tested_script(target, replace(saved, result=result, outputs=()))
        self.assertIn(COPIED, text)
        self.assertIn("NotImplementedError: 3.14", self.run_script(text).stderr)


if __name__ == "__main__":
    absltest.main()
