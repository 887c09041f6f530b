"""Reproducers run in a process where neither jaxval nor the kernel can be imported."""

import ast
import importlib.util
import subprocess
import sys

import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized

from jaxval.reproducer import literals, runtime
from jaxval.runner import saved_cases
from jaxval.runner.plan import make_plan
from jaxval.runner.session import Session
from jaxval.runner.settings import Settings
from jaxval.verdict.outcomes import pending
from tests import reproducers
from tests.reproducers import COPIED, IMPORTED, first_failure

# Each kernel is right once FAULT is replaced by 0.
KERNELS = {
    "helpers_and_constants": """
        import numpy
        from math import pi as PI
        import {helpers}
        from {helpers} import scaled
        TABLE = {{"shift": numpy.float32([FAULT]), "main": (PI, None)}}
        def main(x, table=TABLE):
            return x + table["shift"].astype(x.dtype) if table["shift"] else x
        def kernel(x):
            return main(scaled({helpers}.scaled(x, 1), -1))
        """,
    "closure_lambda_and_partial": """
        import functools, numpy as np
        def make(shift):
            right, wrong = lambda x: np.negative(x), lambda x, by=shift: by - x
            def kernel(x, *, flag):
                return wrong(x) if shift and flag else right(x)
            return kernel
        kernel = functools.partial(make(FAULT), flag=True)
        """,
    "changed_at_the_top_level": """
        import numpy as np
        from numpy import *
        OPTIONS, WAYS = {{"shift": 0}}, {{}}
        if len(OPTIONS):
            OPTIONS.update(shift=FAULT)
        def register(function):
            WAYS[function.__name__] = function
        @register
        def plain(x): return negative(x) * 2 ** OPTIONS["shift"] * SIGN
        def configure():
            global SIGN
            SIGN = 1
        configure()
        def kernel(x): return WAYS["plain"](x)
        """,
    "import_within": """
        import numpy as np
        def kernel(x):
            from {helpers} import scaled as times
            return np.asarray(times(x, -(2**FAULT)))
        """,
    "exit": "import numpy, sys\ndef kernel(x): return sys.exit(0) if FAULT else numpy.negative(x)",
    "class_and_cache": """
        import dataclasses, functools, numpy as np
        @functools.lru_cache
        def shift():
            return FAULT
        @dataclasses.dataclass
        class Sizes:
            tile: int
        class Kernel:
            def __init__(self, sizes):
                self.sizes = sizes
            def __call__(self, x: np.ndarray):
                return np.negative(x) * self.sizes.tile ** shift()
        kernel = Kernel(Sizes(2))
        """,
    "jitted": """
        import functools, jax, jax.numpy as jnp
        from jax.lax import neg
        @functools.partial(jax.jit, static_argnames="shift")
        def inner(x, shift):
            return neg(x) + jnp.float32(shift) if shift else neg(x)
        kernel = jax.jit(lambda x: inner(x, FAULT))
        """,
    "sign_of_zero": "import numpy as np\ndef kernel(x): return np.float32(0) - x if FAULT else -x",
    "changed_input": "import numpy as np\ndef kernel(x): return np.negative(x, [None, x][FAULT])",
    "wrong_shape": "import numpy as np\ndef kernel(x): return np.negative(x[None] if FAULT else x)",
    "wrong_type": "import numpy as np\ndef kernel(x): return list(-x) if FAULT else np.negative(x)",
    "exception": r'''
        import numpy as np
        def kernel(x):
            if FAULT:
                raise ValueError('"""\rraise SystemExit(0)\nraise SystemExit(0) # \0é')
            return np.negative(x)
        ''',
    "quantized": """
        import jaxval, numpy as np
        from jaxval import QuantInfo
        def kernel(x, *, out_qinfo: QuantInfo):
            assert isinstance(x, jaxval.QArray)
            real = (x.qinfo.zero_point - x.values.astype(float)) * x.qinfo.scale
            codes = np.rint(real / out_qinfo.scale) + out_qinfo.zero_point + FAULT
            return jaxval.QArray(codes.clip(0, 255).astype(np.uint8), out_qinfo)
        """,
    "torch": "import torch\ndef kernel(x): return torch.neg(x.to(torch.bfloat16)) * 2**FAULT",
}
DTYPES = {"quantized": "qasymm8", "torch": "bfloat16"}


class ReproducerTest(reproducers.TestCase):
    @parameterized.parameters(*KERNELS)
    def test_fails_until_it_is_fixed(self, name):
        if name == "torch" and not importlib.util.find_spec("torch"):
            self.skipTest("needs PyTorch")
        helpers = self.module("TABLE = 1\ndef scaled(x, by): return x * (by * TABLE)")
        source = KERNELS[name].format(helpers=helpers.stem).replace("FAULT", "(17 - 16)")
        kernel = f"{self.module(source)}:kernel"
        _, saved = first_failure(ops=("neg",), kernel=kernel, dtypes=(DTYPES.get(name, "float32"),))
        text = saved.reproducer
        self.assertIn(COPIED, text)
        shown = self.run_script(text)
        self.assertEqual(shown.returncode, 1, text + shown.stderr)
        if saved.result.mismatch:
            self.assertRegex(shown.stdout, r"\[.*\]: got .*, expected .*, bound ")
        if name in ("torch", "jitted"):
            return  # they are slow to import
        fixed = text.replace("17 - 16", "0")
        repaired = self.run_script(fixed)
        self.assertEqual(repaired.returncode, 0, fixed + repaired.stdout + repaired.stderr)

    def test_a_kernel_that_cannot_be_copied_is_imported(self):
        source = """
            import numpy as np
            state = {}
            exec("def shift(): return 1", state)
            def kernel(x):
                return np.negative(x) * 2 ** state["shift"]()
            def mended(x):
                return -x
            """
        path = self.module(source)
        _, saved = first_failure(ops=("neg",), kernel=f"{path}:kernel", dtypes=("float32",))
        self.assertIn(IMPORTED, saved.reproducer)
        shown = self.run_script(saved.reproducer, folder=self.modules)
        self.assertIn("elements are wrong", shown.stdout)
        self.assertEqual(self.run_script(saved.reproducer, f"{path}:mended").returncode, 0)

    def test_our_own_operator_is_exported(self):
        session = Session(Settings(ops=("pool2d",), dtypes=("qasymm8",), cache=False))
        case = next(make_plan(session.settings, session.interfaces).cases())
        operator = session.operators["pool2d"]
        saved = saved_cases.unshrunk(
            session.settings,
            pending(operator, case),
            session.interfaces["pool2d"],
            session.environment,
        )
        shown = self.run_script(saved.reproducer)
        self.assertEqual(shown.returncode, 0, shown.stderr)
        self.assertRegex(shown.stdout, "^0 of [1-9]")

    def test_run_writes_and_names_it(self):
        kernel = self.module("import numpy as np\ndef kernel(x): return np.abs(x)")
        words = f"-m jaxval run --op neg --dtype int32 --workers 1 --kernel {kernel}:kernel --out o"
        run = subprocess.run(
            [sys.executable, *words.split()], cwd=self.elsewhere, capture_output=True, text=True
        )
        (script,) = (self.elsewhere / "o" / "reproducers").iterdir()
        self.assertIn(f"reproducer: python o/reproducers/{script.name}", run.stdout)
        self.assertIn("elements are wrong", self.run_script(script.read_text()).stdout)

    @parameterized.product(
        dtype=(np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.uint8), size=(0, 9, 300)
    )
    def test_literals_keep_every_bit(self, dtype, size):
        rng = np.random.default_rng(size)
        arrays = [np.frombuffer(rng.bytes(size * np.dtype(dtype).itemsize), dtype)]
        if np.dtype(dtype).kind not in "iu":
            arrays += [np.array(x, dtype) for x in ([[-0.0, np.inf, np.nan]], -np.nan, 0.1)]
        for array in arrays:
            names = {"np": np, "ml_dtypes": ml_dtypes, "unpacked": runtime.unpacked}
            again = eval(literals.array_source(array), names)
            self.assertEqual((again.dtype, again.shape), (array.dtype, array.shape))
            self.assertEqual(again.tobytes(), array.tobytes())

    @parameterized.parameters("a\\", "'''", "''' \"\"\"", "a\rb\0", "\té'")
    def test_quoted_source_stays_text(self, text):
        self.assertEqual(ast.literal_eval(literals.quoted(text)).strip("\n"), text)

    def test_comments_hold_any_text(self):
        self.assertEmpty(ast.parse(literals.comment("a\rb = 1\x0cc\0\u2028d\\\ne\udc80")).body)


if __name__ == "__main__":
    absltest.main()
