"""Element types as values."""

import math

import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized

from jaxval import UsageError, reference
from jaxval.core.dtypes import DTYPES, code_type, element_type
from jaxval.runner.settings import Settings
from tests import support

WITHOUT_ML_DTYPES = """
import sys
import numpy as np
import jaxval
from jaxval.core.dtypes import DTYPES, element_type
print([element_type(name).bits for name in (*DTYPES, "float64", "int64")][-1])
print(jaxval.check("abs", np.abs, dtypes="float32").ok, "ml_dtypes" in sys.modules)
"""


class ElementTypeTest(parameterized.TestCase):
    @parameterized.parameters(
        ("qasymm8", np.uint8, 8, (0, 255)),
        ("qasymm8_signed", np.int8, 8, (-128, 127)),
        ("int32", np.int32, 32, (-(2**31), 2**31 - 1)),
        ("int4", ml_dtypes.int4, 4, (-8, 7)),
        ("bool", np.bool_, 1, (0, 1)),
        ("bfloat16", ml_dtypes.bfloat16, 16, (-math.inf, math.inf)),
        ("float8_e4m3fn", ml_dtypes.float8_e4m3fn, 8, (-448, 448)),
        ("float4_e2m1fn", ml_dtypes.float4_e2m1fn, 4, (-6, 6)),
    )
    def test_describes_a_type(self, name, storage, bits, extremes):
        found = element_type(name)
        self.assertEqual((found.storage, found.bits, found.extremes), (storage, bits, extremes))

    @parameterized.parameters(*DTYPES)
    def test_storage_gives_the_same_type_unless_it_holds_codes(self, name):
        found = element_type(name)
        self.assertEqual(element_type(found.storage) == found, not found.is_quantized)

    def test_refuses_what_is_no_real_number(self):
        with self.assertRaisesRegex(UsageError, "complex64 is not a float, an integer or bool"):
            element_type(np.complex64)

    def test_plain_integers_are_no_codes(self):
        with self.assertRaisesRegex(UsageError, "unknown dtype 'int32'"):
            code_type("int32")

    @parameterized.parameters("int8", "qint8", "torch.int8", (np.int8,), (np.dtype("i1"),))
    def test_codes_go_by_their_storage(self, dtype):
        settings = Settings(ops=("quantize", "neg"), dtypes=(dtype, np.uint8))
        self.assertEqual(settings.dtypes, ("qasymm8_signed", "qasymm8"))
        self.assertEqual(code_type(dtype).name, "qasymm8_signed")
        pinned = Settings(ops=("quantize",), pins={"to": dtype})
        self.assertEqual(pinned.to_json()["pins"], {"to": "qasymm8_signed"})

    def test_capitals_are_pointed_to_the_same_type(self):
        with self.assertRaisesRegex(UsageError, "Did you mean 'int8'"):
            Settings(ops=("neg",), dtypes=("INT8",))

    def test_a_cast_takes_dtypes_but_makes_no_codes(self):
        self.assertEqual(reference.cast(np.float32([1]), to=np.float16).dtype, np.float16)
        self.assertEqual(reference.cast(np.float32([1]), to=np.int8).dtype, np.int8)
        with self.assertRaisesRegex(UsageError, "unknown to 'qasymm8_signed'"):
            reference.cast(np.float32([1]), to="qasymm8_signed")

    def test_a_float32_check_does_not_wait_for_ml_dtypes(self):
        done = support.python("-c", WITHOUT_ML_DTYPES)
        self.assertEqual(done.stdout.split(), ["64", "True", "False"], done.stderr)


if __name__ == "__main__":
    absltest.main()
