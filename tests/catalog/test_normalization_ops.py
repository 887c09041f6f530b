"""Stable forms of softmax, the norms and attention pass, and unstable or faulty ones are caught."""

from functools import partial

import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import ops, reference
from tests.kernel_tables import BF16, assert_passes, codes, is_caught, real, table, widened

LOG2E = np.float32(np.log2(np.e))


def total(x, axes=-1):
    return x.sum(axes, keepdims=True)


def peak(x, **initial):
    return x.max(-1, keepdims=True, **initial)


def total_in_halves(x, axes=-1):
    return x.astype(np.float16).cumsum(-1)[..., -1:].astype(np.float32)


def shares(weights, add_up=total):
    return weights / add_up(weights)


def stable(x):
    return shares(np.exp(x - peak(x)))


def online(x, rescales=True):
    top, sum_ = np.full_like(x[..., :1], np.finfo(np.float32).min), 0
    for block in np.array_split(x, min(x.shape[-1], 16), -1):
        previous, top = top, np.maximum(top, peak(block))
        sum_ = sum_ * (np.exp(previous - top) if rescales else 1) + total(np.exp(block - top))
    return np.exp(x - top) * (1 / sum_)


def by_exp2(x):
    return shares(np.exp2(x * LOG2E - peak(x) * LOG2E))


def log_sum_exp(x):
    return peak(x) + np.log(total(np.exp(x - peak(x))))


def unmasked_tail(x):
    widths = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 8)]
    return stable(np.pad(x, widths))[..., : x.shape[-1]]


def along_axis(rows):
    return widened(lambda x, *, axis, scale: rows(x.swapaxes(axis, -1) * scale).swapaxes(axis, -1))


def two_pass(x, add_up=total, lost=0):
    mean = add_up(x) / x.shape[-1]
    return mean, add_up((x - mean) ** 2) / max(x.shape[-1] - lost, 1)


def welford(x):
    """One element at a time if there are few, and otherwise by merging blocks."""
    mean, squares, count = 0, 0, 0
    for block in np.array_split(x, min(x.shape[-1], 16), -1):
        (own_mean, own_variance), size = two_pass(block), block.shape[-1]
        delta, count = own_mean - mean, count + size
        mean = mean + delta * size / count
        squares = squares + own_variance * size + delta * (own_mean - mean) * size
    return mean, squares / count


def one_pass(x):
    mean = total(x) / x.shape[-1]
    return mean, np.maximum(total(x * x) / x.shape[-1] - mean * mean, 0)


def divided(x, mean, variance, epsilon):
    return (x - mean) / np.sqrt(variance + epsilon)


def folded(x, mean, variance, epsilon):
    factor = 1 / np.sqrt(variance + epsilon)
    return x * factor - mean * factor


def epsilon_outside(x, mean, variance, epsilon):
    return (x - mean) / (np.sqrt(variance) + epsilon)


def layer_norm(moments=two_pass, apply=divided):
    def kernel(x, scale=1, bias=0, *, axis, epsilon):
        rows = x.reshape(*x.shape[:axis], -1)
        return apply(rows, *moments(rows), epsilon).reshape(x.shape) * scale + bias

    return widened(kernel)


def rms_norm(add_up=total, apply=divided):
    norm = layer_norm(lambda x: (0, add_up(x * x) / x.shape[-1]), apply)
    return lambda x, *scale, axis, epsilon: norm(x, *scale, axis=axis, epsilon=epsilon)


def rms_norm_as_in_onnx(x, scale, *, axis, epsilon):
    return rms_norm()(x, axis=axis, epsilon=epsilon) * scale


def group_norm(moments=two_pass, apply=divided, order="C"):
    def kernel(x, scale=1, bias=0, *, groups=None, epsilon):
        planar = np.moveaxis(x, -1, 1)
        rows = planar.reshape(len(x), groups or x.shape[-1], -1, order=order)
        y = apply(rows, *moments(rows), epsilon).reshape(planar.shape, order=order)
        return np.moveaxis(y, 1, -1) * scale + bias

    return widened(kernel)


@widened
def batch_norm_folded(x, mean, variance, scale=1, bias=0, *, epsilon):
    factor = scale / np.sqrt(variance + epsilon)
    return x * factor + (bias - mean * factor)


def batch_norm(apply):
    return widened(lambda x, mean, variance, *, epsilon: apply(x, mean, variance, epsilon))


def l2_normalize(floored):
    return widened(lambda x, *, axis, epsilon: x / floored(total(x * x, axis), epsilon))


def attention(
    weigh=stable, share=np.repeat, diagonal=lambda q, k: 0, mix=np.matmul, score=np.matmul
):
    def kernel(q, k, v, mask=True, *, causal, scale):
        k, v = (share(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = score(q, k.swapaxes(2, 3)) * (scale or q.shape[3] ** -0.5)
        sizes = scores.shape[2:]
        seen = mask & (np.tri(*sizes, diagonal(*sizes), bool) | (not causal))
        return mix(weigh(np.where(seen, scores, -np.inf)), v)

    return widened(kernel)


def through(dtype, function):
    return lambda *inputs: function(*inputs).astype(dtype).astype(np.float32)


def mixed_in_halves(weights, v):
    """Each tile of keys is added to an output that is kept in float16."""
    output = np.float16(0)
    for at in range(0, v.shape[2], 128):
        output = (output + weights[..., at : at + 128] @ v[:, :, at : at + 128]).astype(np.float16)
    return output


def narrowed_product(a, b):
    return a.astype(np.float16).astype(np.float32) @ b


def softmax_of_codes(whole):
    return lambda x, *, out_qinfo: codes(stable(real(x)), out_qinfo, x, whole)


class NormalizationTest(parameterized.TestCase):
    @table(
        online=("softmax", "float32", along_axis(online)),
        exp2=("softmax", "bfloat16", along_axis(by_exp2)),
        exp_of_log=("softmax", "float32", along_axis(lambda x: np.exp(x - log_sum_exp(x)))),
        softmax_of_codes=("softmax", "qasymm8", softmax_of_codes(np.rint)),
        log_softmax=("log_softmax", "float32", along_axis(lambda x: x - log_sum_exp(x))),
        welford=("layer_norm", "float32", layer_norm(welford, folded)),
        rms_norm=("rms_norm", "bfloat16", rms_norm_as_in_onnx),
        batch_norm=("batch_norm", "float32", batch_norm_folded),
        instance_norm=("instance_norm", "float16", group_norm()),
        group_norm=("group_norm", "float32", group_norm(welford, folded)),
        l2=("l2_normalize", "float32", l2_normalize(lambda s, e: np.maximum(np.sqrt(s), e))),
        attention=("attention", "float32", attention(by_exp2)),
        half_probabilities=("attention", "float16", attention(through(np.float16, online))),
    )
    def test_passes(self, op, dtype, kernel):
        assert_passes(op, dtype, kernel)

    @table(
        no_max=("softmax", "float32", along_axis(lambda x: shares(np.exp(x)))),
        max_from_zero=(
            "softmax",
            "float16",
            along_axis(lambda x: shares(np.exp(x - peak(x, initial=0)))),
        ),
        max_of_one_tile=(
            "softmax",
            "float32",
            along_axis(lambda x: shares(np.exp(x - peak(x[..., -256:])))),
        ),
        no_rescale=("softmax", "bfloat16", along_axis(partial(online, rescales=False))),
        softmax_tail=("softmax", "bfloat16", along_axis(unmasked_tail)),
        softmax_half_sum=(
            "softmax",
            "float16",
            along_axis(lambda x: shares(np.exp(x - peak(x)), total_in_halves)),
        ),
        coarse_exp=(
            "softmax",
            "float32",
            along_axis(lambda x: shares(through(np.float16, np.exp)(x - peak(x)))),
        ),
        softmax_truncates=("softmax", "qasymm8", softmax_of_codes(np.trunc)),
        log_of_softmax=("log_softmax", "float32", along_axis(lambda x: np.log(stable(x)))),
        one_pass=("layer_norm", "float32", layer_norm(one_pass)),
        one_pass_float16=("layer_norm", "float16", layer_norm(one_pass)),
        one_pass_bfloat16=("layer_norm", "bfloat16", layer_norm(one_pass)),
        bessel=("layer_norm", "bfloat16", layer_norm(partial(two_pass, lost=1))),
        epsilon_outside=("layer_norm", "bfloat16", layer_norm(apply=epsilon_outside)),
        layer_half_sum=(
            "layer_norm",
            "float16",
            layer_norm(partial(two_pass, add_up=total_in_halves)),
        ),
        rms_epsilon=("rms_norm", "bfloat16", rms_norm(apply=epsilon_outside)),
        rms_half_sum=("rms_norm", "float16", rms_norm(total_in_halves)),
        rms_centers=("rms_norm", "float32", layer_norm()),
        batch_epsilon=("batch_norm", "bfloat16", batch_norm(epsilon_outside)),
        batch_own_mean=(
            "batch_norm",
            "float32",
            batch_norm(lambda x, m, v, e: divided(x, x.mean((0, 1, 2)), v, e)),
        ),
        instance_bessel=("instance_norm", "float16", group_norm(partial(two_pass, lost=1))),
        groups_interleaved=("group_norm", "float32", group_norm(order="F")),
        group_one_pass=("group_norm", "float32", group_norm(one_pass)),
        l2_epsilon_added=("l2_normalize", "float32", l2_normalize(lambda s, e: np.sqrt(s + e))),
        l2_no_epsilon=("l2_normalize", "float16", l2_normalize(lambda s, e: np.sqrt(s))),
        attention_no_max=("attention", "bfloat16", attention(lambda x: shares(np.exp(x)))),
        attention_tail=("attention", "bfloat16", attention(unmasked_tail)),
        attention_no_rescale=("attention", "float16", attention(partial(online, rescales=False))),
        mask_off_by_one=("attention", "bfloat16", attention(diagonal=lambda q, k: 1)),
        mask_from_the_end=("attention", "bfloat16", attention(diagonal=lambda q, k: max(k - q, 0))),
        heads_tiled=(
            "attention",
            "bfloat16",
            attention(share=lambda x, n, axis: np.concatenate([x] * n, axis)),
        ),
        half_scores=("attention", "bfloat16", attention(score=through(BF16, np.matmul))),
        half_output_sum=("attention", "float16", attention(mix=mixed_in_halves)),
        narrow_probabilities=("attention", "float32", attention(mix=narrowed_product)),
        narrow_queries=("attention", "float32", attention(score=narrowed_product)),
    )
    def test_catches(self, op, dtype, kernel):
        self.assertTrue(is_caught(op, dtype, kernel))

    @parameterized.parameters(-np.inf, -1e9, np.finfo(np.float32).min)
    def test_mask_may_be_added(self, hidden):
        q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 5, 4), np.float32)
        mask = np.where(np.tri(5), q[0, 0, :, :1] + k[0, 0, :, 0], hidden).astype(np.float32)
        y = ops.attention(q, k, v, mask)
        self.assertEqual(jaxval.compare("attention", y, q, k, v, mask).status, "pass")
        self.assertEqual(jaxval.compare("attention", y * 1.001, q, k, v, mask).status, "fail")

    def test_one_pass_variance_is_named(self):
        report = jaxval.check("layer_norm", layer_norm(one_pass), dtypes="float32", arrays="numpy")
        (cause,) = {failure.cause for failure in report.failures} - {""}
        self.assertIn("E[x²]", cause)

    def test_query_that_sees_nothing_gives_zero(self):
        x, mask = np.ones((1, 1, 2, 3), np.float32), np.array([[False], [True]])
        for module in (ops, reference):
            np.testing.assert_allclose(module.attention(x, x, x, mask)[0, 0, :, 0], [0, 1])

    def test_halves_take_float32_parameters(self):
        x, scale = np.float16([[1, 2, 4]]), np.float32([1, 2, 3])
        result = jaxval.compare("layer_norm", ops.layer_norm(x, scale), x, scale)
        self.assertEqual(result.status, "pass")


if __name__ == "__main__":
    absltest.main()
