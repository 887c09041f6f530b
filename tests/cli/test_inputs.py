"""The inputs of `jaxval run --spec`: the words of `--input`, and what `get_inputs` draws."""

import math

import numpy as np
from absl.testing import absltest, parameterized

from jaxval import Input
from jaxval.cli.inputs import parse_inputs
from jaxval.core.errors import UsageError
from tests import support


class InputsTest(support.TestCase):
    @parameterized.parameters(
        ("bfloat16[rows, 128]", Input(("rows", 128), "bfloat16")),
        ("torch.float32[]", Input(())),
        ("int64[5]:below=rows", Input((5,), "int64", below="rows")),
        ("float32[n]:positive:mutable", Input(("n",), positive=True, mutable=True)),
        ("float16[2]:within=-1,", Input((2,), "float16", within=(-1, None))),
        ("-1", -1),
        ("(2, 3)", (2, 3)),
        ("'a=b'", "a=b"),
        ("true", True),
        ("-inf", -math.inf),
    )
    def test_a_word_is_an_argument_or_a_keyword(self, word, value):
        positional, keywords, _ = parse_inputs([f"name={word}", word, "reduction=mean"])
        self.assertEqual(positional, (value,))
        self.assertEqual(keywords, {"name": value, "reduction": "mean"})

    @parameterized.parameters(
        ("flaot32[3]", "'flaot32' is not a dtype"),
        ("float32", "no description"),
        ("float32[-3]", "a size or a name"),
        ("float32[3]:postive", "Did you mean 'positive'"),
        ("float32[3]:within=1", "LOW,HIGH"),
        ("float32[3]:below=3", "for integer inputs"),
        ("missing.npy", "No such file"),
    )
    def test_a_bad_word_is_named(self, word, message):
        with self.assertRaises(UsageError) as raised:
            parse_inputs([word])
        self.assertStartsWith(str(raised.exception), f"--input {word}: ")
        self.assertIn(message, str(raised.exception))

    def test_a_file_is_read_but_never_unpickled(self):
        path = self.folder() / "x.npy"
        np.save(path, np.arange(6).reshape(2, 3).T)
        np.testing.assert_array_equal(parse_inputs([str(path)]).positional[0], np.load(path))
        np.save(path, np.array([print]))
        with self.assertRaisesRegex(UsageError, "not plain numbers"):
            parse_inputs([str(path)])

    @support.needs_torch
    def test_only_plain_draws_are_refilled(self):
        import torch

        from jaxval.api.grading.draws import PlainDraws

        with PlainDraws() as draws:
            plain = [torch.rand(2), 2 * torch.randn(2).half() / 3, torch.randn(2).mul_(2).to("cpu")]
            written = torch.rand(2, 2)
            written[0].zero_()
            shaped = [written, torch.rand(2, 2).triu(), torch.rand(2).softmax(0), torch.rand(2) + 1]
            shaped += [1 / torch.rand(2), torch.rand(2).to(torch.int64), torch.ones(2), 0.5]
        self.assertEqual([x in draws for x in plain], [True] * len(plain))
        self.assertEqual([x in draws for x in shaped], [False] * len(shaped))


if __name__ == "__main__":
    absltest.main()
