"""A reproducer holds no value of the process that wrote it, and no path of its machine."""

import ast
import base64
import functools
import os
import zlib
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

from jaxval.core.case import DYNAMIC
from jaxval.reproducer import choice
from jaxval.runner import saved_cases
from jaxval.runner.plan import make_plan
from jaxval.runner.session import Session
from jaxval.runner.settings import Settings
from tests import reproducers, support
from tests.reproducers import COPIED, EXPORTED, IMPORTED, RECORDED, neg_failure, neg_script

TOKEN = "fake-tok-12345"
# The environment's values can be looked for. Nothing tells that this one is a secret.
UNKNOWN = TOKEN[::-1]
PRELUDE = f"""
import dataclasses, functools, os
import numpy as np
def secret(): return os.environ["MY_TOKEN"][::-1]
def wrong(x, key=None): return np.abs(x) if key else -x
UNUSED = {UNKNOWN!r}
"""
# The way that each gets, and its source.
KERNELS = {
    "global": (COPIED, "KEY = {'a': secret()}\ndef kernel(x): return wrong(x, KEY['a'])"),
    "environment": (COPIED, "ENV = dict(os.environ)\ndef kernel(x): return wrong(x, ENV)"),
    "default": (COPIED, "def kernel(x, key=secret()): return wrong(x, key)"),
    "closure": (COPIED, "kernel = (lambda key: lambda x: wrong(x, key))(secret())"),
    "partial": (COPIED, "kernel = functools.partial(wrong, key=secret())"),
    "attribute": (
        COPIED,
        "@dataclasses.dataclass\nclass Kernel:\n key: str\n"
        " def run(self, x): return wrong(x, self.key)\nkernel = Kernel(secret()).run",
    ),
    "replaced": (COPIED, f"KEY = {UNKNOWN!r}\nKEY = 1\ndef kernel(x): return wrong(x, KEY)"),
    "branch": (
        COPIED,
        f"if os.sep:\n KEY = 1\n OTHER = {UNKNOWN!r}\ndef kernel(x): return wrong(x, KEY)",
    ),
    "block": (
        COPIED,
        f"with np.errstate():\n N = [{UNKNOWN!r} for KEY in 'a']\n KEY = 0\n KEY += 1\n"
        "def kernel(x): return wrong(x, KEY)",
    ),
    "comment": (COPIED, "def kernel(x):\n # see /home/someone/notes\n return wrong(x, 1)"),
    "message": (COPIED, "def kernel(x): raise ValueError(np.pi, secret(), __name__)"),
    "literal": (IMPORTED, f"def kernel(x): return wrong(x, {TOKEN!r})"),
    "spelled": (IMPORTED, "def kernel(x): return wrong(x, b'fake\\x2dtok' b'-12345')"),
    "path": (IMPORTED, "def kernel(x): return wrong(x, '/home/someone/my weights')"),
}


def unpacked(text):
    """The bytes of each packed array in a script."""
    calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
    packed = (call.args[0].value for call in calls if ast.unparse(call.func) == "unpacked")
    return [zlib.decompress(base64.b64decode(each)) for each in packed]


class PrivacyTest(reproducers.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.dict(os.environ, MY_TOKEN=TOKEN))

    def assert_clean(self, text):
        places = (self.modules, support.ROOT, os.path.dirname(jax.__file__), "/home/someone")
        for content in (text.encode(), *unpacked(text)):
            for private in (TOKEN, UNKNOWN, "x2dtok", *map(str, places)):
                self.assertNotIn(private.encode(), content)

    @parameterized.parameters(*KERNELS)
    def test_no_value_is_written(self, name):
        way, source = KERNELS[name]
        kernel = self.loaded(PRELUDE + source).kernel
        text = neg_script(kernel, arrays="numpy")
        self.assertIn(way, text)
        self.assert_clean(text)
        self.assertEqual(self.run_script(text, folder=self.modules).returncode, 1)

    def test_a_statement_is_copied_as_it_is_written(self):
        statement = 'KEY = os.environ["MY_TOKEN"]  # for the server'
        module = self.loaded(f"{PRELUDE}{statement}\ndef kernel(x): return wrong(x, KEY)")
        self.assertIn(f"\n{statement}\n", neg_script(module.kernel))

    def test_values_made_at_run_time_are_left_out(self):
        wrong, key = self.loaded(PRELUDE).wrong, TOKEN[::-1]
        for kernel in (
            lambda x: wrong(x, key),
            functools.partial(wrong, key=TOKEN),
            functools.partial(wrong, key=[np.float32(1), key]),
        ):
            text = neg_script(kernel, arrays="numpy")
            self.assert_clean(text)
            self.assert_shows_wrong_values(text, RECORDED)

    def test_a_script_is_not_run_again(self):
        """Its kernel gets to a worker as a pickle, without the rest of its module."""
        source = """
            import os, jaxval, numpy as np
            KEY = os.environ["MY_TOKEN"]
            def kernel(x): return np.abs(x) if KEY else x
            with open("runs", "a") as file:
                file.write("ran")
            if __name__ == "__main__":
                kernel(np.ones(1))
                jaxval.check("neg", kernel, dtypes="int32", isolate=True, workers=1).save("out")
            """
        done = support.python(self.module(source), cwd=self.modules)
        self.assertEqual(done.returncode, 0, done.stderr)
        (text,) = (path.read_text() for path in self.modules.glob("out/reproducers/*"))
        self.assert_clean(text)
        self.assert_shows_wrong_values(text, COPIED)
        self.assertNotRegex(text, r"jaxval\.check|np\.ones|runs")
        self.assertEqual((self.modules / "runs").read_text(), "ran")

    def test_the_heading_names_a_variable_and_not_its_value(self):
        with mock.patch.dict(os.environ, NVIDIA_TF32_OVERRIDE=TOKEN):
            text = neg_script(np.abs)
        self.assertIn("# jaxval", text)
        self.assertIn("NVIDIA_TF32_OVERRIDE=$", text)
        self.assert_clean(text)

    def test_stablehlo_names_no_file(self):
        options, two = dict(jax.config.values), 2
        text = neg_script(lambda x: jax.jit(jax.numpy.negative)(x) * two)
        self.assertIn(EXPORTED, text)
        self.assertIn(b"StableHLO", b"".join(unpacked(text)))
        self.assertNotIn(b".py", b"".join(unpacked(text)))
        self.assert_clean(text)
        self.assertEqual(jax.config.values, options)

    def test_stablehlo_of_a_dynamic_program_names_no_file(self):
        session = Session(Settings(ops=("matmul",), dtypes=("float32",), suite="full"))
        cases = make_plan(session.settings, session.interfaces).cases()
        (result,) = session.results([(next(c for c in cases if c.program.mode == DYNAMIC),)])
        saved = saved_cases.unshrunk(
            session.settings, result, session.interfaces["matmul"], session.environment
        )
        self.assertIn(EXPORTED, saved.reproducer)
        self.assert_clean(saved.reproducer)

    def test_stablehlo_holds_neither_weights_nor_private_names(self):
        weights = np.float32([2, 3, 5])
        for kernel in (
            lambda x: x * jax.numpy.asarray(weights).max(),
            jax.named_scope(TOKEN)(lambda x: jax.numpy.abs(x) * len(weights)),
        ):
            self.assertIn(RECORDED, neg_script(kernel))

    def test_an_untried_script_is_clean_too(self):
        path = self.module(PRELUDE + KERNELS["global"][1])
        session, saved = neg_failure(f"{path}:kernel")
        for address, way in ((saved.address, IMPORTED), (f"{path}:wrong(key={TOKEN!r})", COPIED)):
            text = choice.untested_script(session.target("neg"), replace(saved, address=address))
            self.assertIn(way, text)
            self.assert_clean(text)


if __name__ == "__main__":
    absltest.main()
