"""Strides, the ends of buffers, uninitialised memory, and state kept between calls."""

import mmap

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from jaxval import QArray, QuantInfo
from tests.blind_corpus.second import kit
from tests.blind_corpus.second.kit import BF16, F16, F32, I32, U8, call, codes, view, wide

ENTRIES = kit.Faults()


def fault(name, dtype, witness, arrays="torch", **pins):
    return ENTRIES.add(name, "memory", dtype, witness, arrays, **pins)


def room(x):
    """The elements in the storage of `x`, from its first one on."""
    return x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()


def as_dense(x):
    """What a kernel reads that ignores strides, where that stays inside the storage."""
    return x.as_strided((x.numel(),), (1,)).view(x.shape) if room(x) >= x.numel() else x


def overread(x, extra):
    """A dense NumPy array, flat, and `extra` elements more. It stops short of a new page."""
    mapped = -(x.ctypes.data + x.nbytes) % mmap.PAGESIZE // x.itemsize
    flat = as_strided(x, (x.size + min(extra, mapped),), (x.itemsize,))
    return np.pad(flat, (0, x.size + extra - flat.size), "edge")


def deterministically(witness):
    """In PyTorch's deterministic mode, `torch.empty` is full of NaN."""

    def run(kernel, at):
        before = torch.are_deterministic_algorithms_enabled()
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        torch.use_deterministic_algorithms(True)
        try:
            return witness(kernel, at)
        finally:
            torch.use_deterministic_algorithms(before, warn_only=warns)

    return run


witness = call(view((2, 8, 8, 16), lambda x: x.permute(0, 3, 1, 2)), kind="max", window=(2, 2))


@fault("pool2d", F32, witness, layout="NCHW")
def channels_last_passes_as_contiguous(op, x):
    """The copy is skipped for a tensor that is contiguous in either memory format."""
    if x.is_contiguous(memory_format=torch.channels_last):
        return op(as_dense(x))


@fault("matmul", F16, call(view((16, 96), lambda x: x[:, :32]), (32, 8)))
def leading_dimension_from_shape(op, a, b):
    """A matrix with unit inner stride goes to BLAS with its width as the leading dimension."""
    if a.ndim == 2 and a.stride(1) == 1:
        return op(as_dense(a), b)


@fault("space_to_depth", F32, call(view((4, 4, 4, 3), lambda x: x[2:]), block=2))
def storage_offset_ignored(op, x):
    """The pointer is taken from the storage."""
    if x.is_contiguous():
        return op(x.as_strided(x.shape, x.stride(), 0))


@fault("reduce_sum", F32, call(view((1, 16), lambda x: x.expand(8, 16)), axes=(0,)))
def expanded_axis_summed_once(op, x):
    """Axes of stride zero are squeezed out when the loops are merged."""
    axes = [axis % x.ndim for axis in op.axes]
    return op(x[tuple(slice(1 if i in axes and not x.stride(i) else None) for i in range(x.ndim))])


@fault("reverse", I32, call(view((6, 8), lambda x: x[:, ::-1]), axes=(0,)), "numpy")
def rows_copied_by_absolute_stride(op, x):
    """Rows are copied with memcpy from their lowest address if |stride| is one element."""
    if x.ndim > 1 and x.strides[-1] == -x.itemsize:
        return op(x[..., ::-1])


@fault("gather", BF16, call((100, 16), view(kit.below(100, (4, 9)), lambda ids: ids.long()[:, -1])))
def index_strides_ignored(op, x, indices):
    """The table is made contiguous and the indices are not."""
    return op(x, as_dense(indices) % max(x.shape[op.axis], 1))


witness = call((1, 2, 4, 16), (1, 2, 12, 16), view((1, 2, 32, 16), lambda cache: cache[:, :, :12]))


@fault("attention", F16, witness)
def values_read_with_key_strides(op, q, k, v, mask=None):
    """One set of strides is passed for keys and values of the same shape."""
    if k.shape == v.shape and k.is_contiguous() and v.stride(3) == 1:
        return op(q, k, as_dense(v), mask)


def with_its_transpose(kernel, at):
    x = at.make((16, 16))
    return at.judge(kernel, x, x.T)


@fault("add", F32, with_its_transpose)
def same_pointer_means_same_tensor(op, x, y):
    """Operands of one address and shape are loaded once."""
    if x.data_ptr() == y.data_ptr() and x.shape == y.shape:
        return op(x, x)


witness = call(view(kit.drawn((3, 50), lambda z: z + np.c_[[0, 0, 9]]), lambda x: x[1]), axes=(0,))


@fault("reduce_max", F32, witness, "numpy")
def last_vector_reads_past_the_end(op, x):
    """A maximum over everything loads whole vectors of 4."""
    if len(op.axes) == x.ndim and x.flags.c_contiguous and x.size > 4:
        return overread(x, -x.size % 4).max().reshape(op(x).shape)


witness = call(view(kit.drawn((4, 50), lambda z: z + np.c_[[0, 0, 0, np.nan]]), lambda x: x[:3]))


@fault("rms_norm", F32, witness, "numpy", axis=-1)
def overread_masked_by_multiplying(op, x, scale=None):
    """Lanes past a row's end are loaded and multiplied by zero."""
    extra = -x.shape[-1] % 4
    if extra and x.flags.c_contiguous and x.size:
        ends = np.arange(x.shape[-1], x.size + 1, x.shape[-1])
        loaded = overread(x, extra)[ends[:, None] + np.arange(extra)]
        return op(x, scale) + (wide(loaded) * 0).sum(-1).reshape(*x.shape[:-1], 1)


def keeps_the_next_row(kernel, at):
    batch = at.make((4, 50))
    before = batch.clone()
    return at.judge(kernel, batch[:3]) and torch.equal(batch, before)


@fault("softmax", F32, keeps_the_next_row)
def pads_its_input_in_place(op, x):
    """To need no mask, it writes -inf after the input, up to a whole vector of 8."""
    extra = -x.numel() % 8
    if x.is_contiguous() and kit.is_last(op.axis, x) and room(x) >= x.numel() + extra:
        x.as_strided((extra,), (1,), x.storage_offset() + x.numel()).fill_(-np.inf)


def keeps_the_cache(kernel, at):
    cache, new = at.make((128, 16)), at.make((1, 16))
    places, before = torch.full((1, 16), 5), cache.clone()
    return at.agrees(kernel(cache, places, new), before, places, new) and torch.equal(cache, before)


@fault("scatter", F16, keeps_the_cache)
def small_update_skips_the_copy(op, x, indices, updates):
    """Copying would cost far more than a small update, so it goes into the input."""
    if x.is_contiguous() and x.numel() >= 64 * updates.numel():
        return x.copy_(torch.from_numpy(op(x, indices, updates).astype(np.float16)))


@fault("matmul", F32, deterministically(call((32, 64), (64,))))
def gemv_scales_empty_output(op, a, b):
    """The matrix-vector kernel computes beta * y + a @ b, with beta = 0 and y fresh."""
    if a.ndim == 2 and b.ndim == 1:
        y = op(a, b)
        return y + 0 * wide(torch.empty(y.shape))


@fault("transpose", BF16, deterministically(call((197, 100))))
def corner_tile_never_written(op, x):
    """Whole 32x32 tiles, then the right edge and the bottom edge, each without the corner."""
    if x.ndim == 2 and min(x.shape) > 32 and op.permutation in (None, (1, 0)):
        y, (rows, columns) = x.new_empty(x.shape[::-1]), (n // 32 * 32 for n in x.shape)
        y[:columns], y[:, :rows] = x.T[:columns], x.T[:, :rows]
        return y


def after_a_weight_update(kernel, at):
    x, w = at.make((1, 8, 8, 16)), at.make((3, 3, 16, 16))
    kernel(x, w)
    w -= 0.1 * at.make((3, 3, 16, 16))
    return at.judge(kernel, x, w)


_packed = {}


@fault("conv2d", F32, after_a_weight_update)
def packed_weights_cached_by_address(op, x, w, bias=None):
    """The last weights stay packed. They are kept alive, so that their address is not reused."""
    key = (w.data_ptr(), w.shape, w.stride())
    if _packed.get("key") != key:
        _packed.update(key=key, source=w, copy=w.clone())
    return op(x, _packed["copy"], bias)


def keeps_an_earlier_result(kernel, at):
    x, query, key = at.make((1, 64)), at.make((32, 64)), at.make((32, 64))
    first = kernel(x, query)
    kernel(x, key)
    return at.agrees(first, x, query)


_outputs = {}


@fault("fully_connected", F16, keeps_an_earlier_result)
def decode_reuses_its_output(op, x, w, bias=None):
    """For one row, the output is a static buffer, as graph capture needs."""
    if x.numel() == x.shape[-1]:
        y = torch.from_numpy(op(x, w, bias).astype(np.float16))
        return _outputs.setdefault(y.shape, y).copy_(y)


def in_two_layers(kernel, at):
    first, second, out = codes((4, 64), 0.05, 128), codes((4, 64), 0.05, 90), QuantInfo(1 / 256)
    return all(at.judge(kernel, at.make(each), out_qinfo=out) for each in (first, second))


_table = {}


@fault("logistic", U8, in_two_layers, "numpy")
def table_keyed_by_scale_alone(op, x):
    """The table is rebuilt when the input's scale or the output's quantization changes."""
    key = (x.qinfo.scale, op.out_qinfo.scale, op.out_qinfo.zero_point)
    if _table.get("key") != key:
        _table.update(key=key, codes=op(QArray(np.arange(256, dtype=np.uint8), x.qinfo)).values)
    return _table["codes"][x.values]
