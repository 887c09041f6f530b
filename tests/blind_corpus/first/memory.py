"""Faults in how a kernel reads, writes and keeps memory."""

import mmap

import numpy as np
import torch

from jaxval import QArray, QuantInfo
from tests.blind_corpus.first.build import BF16, F16, F32, I32, U8, fault, stored, to_numpy, wide


def random(store, *shape, seed=0):
    return store(np.random.default_rng(seed).normal(size=shape))


def views(*pairs, **attrs):
    """A witness on views. Each pair is the shape of a buffer and the view taken of it."""

    def witness(kernel, is_right, store):
        inputs = [view(random(store, *shape, seed=i)) for i, (shape, view) in enumerate(pairs)]
        return is_right(kernel(*inputs, **attrs), *inputs, **attrs)

    return witness


def whole(x):
    return x


def storage_of(x):
    return x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


def restrided(x, strides, offset=None):
    """What a kernel that assumes these strides sees. Addresses wrap inside the storage."""
    at = x.storage_offset() if offset is None else offset
    at = at + sum(i * step for i, step in zip(np.indices(x.shape, sparse=True), strides))
    flat = storage_of(x)
    return flat[torch.as_tensor(at % len(flat))] if x.numel() else x


def dense(x):
    return restrided(x, torch.empty(x.shape, device="meta").stride())


def past_the_end(x, count):
    """The few elements that follow a contiguous NumPy array. Those on the next page are zero."""
    safe = min(count, -(x.ctypes.data + x.nbytes) % mmap.PAGESIZE // x.itemsize)
    longer = np.lib.stride_tricks.as_strided(x, (x.size + safe,), (x.itemsize,))
    return np.pad(longer[x.size :], (0, count - safe))


@fault("memory", "layer_norm", F16, views(((6, 192), lambda x: x[:, 64:128])), arrays="torch")
def row_pitch_is_the_width(op, x, scale=None, bias=None):
    """Only the last stride is checked, so a slice of a fused projection is read as dense."""
    if x.stride(-1) == 1:
        return op(dense(x), scale, bias)


@fault(
    "memory",
    "add",
    F32,
    views(((2, 8, 4, 4), whole), ((2, 4, 4, 8), lambda x: x.permute(0, 3, 1, 2))),
    arrays="torch",
)
def dense_operands_share_an_order(op, x, y):
    """Two dense operands of one shape take a flat loop, though one may be channels-last."""

    def is_dense(t):
        return t.permute(sorted(range(t.ndim), key=lambda i: -t.stride(i))).is_contiguous()

    if x.shape == y.shape and is_dense(x) and is_dense(y):
        return op(x, restrided(y, x.stride()))


@fault(
    "memory",
    "matmul",
    BF16,
    views(((4, 8, 16), whole), ((4, 16, 8), lambda x: x[:1].expand(4, 16, 8))),
    arrays="torch",
)
def zero_batch_stride_means_default(op, a, b):
    """A batch stride of zero is read as unset, and replaced with the size of a matrix."""
    if b.ndim == 3 and b.stride(0) == 0:
        return op(a, restrided(b, (b.shape[1] * b.shape[2], *b.stride()[1:])))


@fault(
    "memory",
    "attention",
    F16,
    views(((2, 2, 1, 16), whole), *[((2, 2, 64, 16), lambda x: x[:, :, :20])] * 2),
    arrays="torch",
)
def values_use_their_length_as_pitch(op, q, k, v, *, causal):
    """The head stride of v is computed from its length, which a slice of a cache breaks."""
    if v.stride()[2:] == (v.shape[3], 1):
        return op(q, k, dense(v))


@fault("memory", "exp", F16, views(((257,), lambda x: x[1:])), arrays="torch")
def vector_load_drops_low_address_bits(op, x):
    """Whole vectors are loaded by an instruction that aligns the address down to 16 bytes."""
    if x.is_contiguous() and x.numel() % 8 == 0:
        behind = min(x.data_ptr() % 16 // 2, x.storage_offset())
        return op(restrided(x, x.stride(), x.storage_offset() - behind))


@fault(
    "memory",
    "conv2d",
    F32,
    views(((1, 8, 8, 4), whole), ((3, 3, 4, 6), whole), ((6, 2), lambda x: x[:, 0])),
    arrays="torch",
)
def bias_is_not_made_contiguous(op, x, w, bias, *, stride, padding):
    """The wrapper makes the input and the weights contiguous, and forgets the bias."""
    return op(x, w, dense(bias))


@fault("memory", "cumsum", F32, views(((4, 12), lambda x: x[:, ::-1]), axis=1))
def negative_stride_loses_its_sign(op, x, *, axis):
    """The wrapper passes the lowest address, and the strides as magnitudes."""
    return op(np.flip(x, [i for i, step in enumerate(x.strides) if step < 0]))


def before_nan(*shapes, **attrs):
    """The first input lies in an arena, right before a tensor of NaN."""

    def witness(kernel, is_right, store):
        first, *rest = (random(store, *shape, seed=i) for i, shape in enumerate(shapes))
        arena = np.full(first.size + 64, np.nan, first.dtype)
        arena[: first.size] = first.ravel()
        inputs = arena[: first.size].reshape(first.shape), *rest
        return is_right(kernel(*inputs, **attrs), *inputs, **attrs)

    return witness


@fault("memory", "fully_connected", F32, before_nan((3, 10), (5, 10)))
def overread_meets_zero_weights(op, x, w, bias=None):
    """The weights are padded with zeros to whole vectors, and x is read past its end to match."""
    if x.size and x.flags.c_contiguous:
        y = op(x, w, bias)
        y[(-1,) * (y.ndim - 1)] += (wide(past_the_end(x, -x.shape[-1] % 4)) * 0).sum()
        return y


@fault(
    "memory",
    "resize",
    F32,
    before_nan((1, 5, 5, 1), size=(9, 9)),
    method="bilinear",
    coordinates="align_corners",
)
def last_neighbour_is_not_clamped(op, x, *, size):
    """With aligned corners the cell past the last has no weight, so its index is not clamped."""
    if x.size and x.flags.c_contiguous and x.shape[3] <= 4:
        y = op(x)
        y[-1:, -1:, -1:] += wide(past_the_end(x, x.shape[3])) * 0
        return y


def leaves_its_arena(kernel, is_right, store):
    arena = random(store, 64)
    before, x = arena.clone(), arena[:30].view(3, 10)
    return is_right(kernel(x, axes=(1,)), x, axes=(1,)) and torch.equal(arena, before)


@fault("memory", "reduce_sum", F32, leaves_its_arena, arrays="torch")
def tail_is_zeroed_in_place(op, x, *, axes):
    """The input is padded to a whole vector where it lies, to spare the loop a mask."""
    if x.is_contiguous():
        end = x.storage_offset() + x.numel()
        storage_of(x)[end : end + -x.numel() % 4] = 0


def keeps_its_input(kernel, is_right, store):
    x = random(store, 4, 50)
    before = x.clone()
    return is_right(kernel(x, scale=0.5), before, scale=0.5) and torch.equal(x, before)


@fault("memory", "softmax", F32, keeps_its_input, arrays="torch")
def temperature_is_applied_in_place(op, x, *, axis, scale):
    """contiguous() is taken for a copy, and a scale other than one is multiplied into it."""
    if scale != 1 and x.is_contiguous():
        y = op(x)
        x.mul_(scale)
        return y


def on_a_used_heap(*shapes, **attrs):
    """Calls follow the release of earlier activations, as in any running model."""

    def witness(kernel, is_right, store):
        inputs = [random(store, *shape, seed=i) for i, shape in enumerate(shapes)]
        outputs = [kernel(*inputs, **attrs)]
        for _ in range(8):
            earlier = [torch.full_like(outputs[0], 7) for _ in range(32)]
            del earlier
            outputs.append(kernel(*inputs, **attrs))
        return all(is_right(y, *inputs, **attrs) for y in outputs)

    return witness


@fault(
    "memory",
    "conv_transpose2d",
    F32,
    on_a_used_heap((1, 6, 6, 4), (1, 1, 4, 4), stride=(2, 2)),
    arrays="torch",
)
def gaps_between_windows_are_not_cleared(op, x, w, *, stride):
    """The output comes from torch.empty, and a stride over the filter's size leaves gaps."""
    y = stored(op(x, w), F32, "torch")
    reached = torch.from_numpy(op(torch.ones_like(x), torch.ones_like(w)) != 0)
    return torch.where(reached, y, torch.empty(y.shape, dtype=y.dtype))


@fault("memory", "pad", F16, on_a_used_heap((12, 20), padding=((2, 2), (2, 2))), arrays="torch")
def corners_of_zero_padding_are_not_cleared(op, x, *, padding):
    """The output comes from torch.empty, and only the strips beside the input are cleared."""
    y = stored(op(x), F16, "torch")
    places = np.indices(y.shape, sparse=True)
    outside = sum(
        (i < before) | (i >= before + n) for i, n, (before, _) in zip(places, x.shape, padding)
    )
    return torch.where(torch.as_tensor(outside < 2), y, torch.empty(y.shape, dtype=y.dtype))


def after_an_update(kernel, is_right, store):
    x, w = random(store, 4, 32), random(store, 16, 32, seed=1)
    kernel(x, w)
    w.mul_(0.5)
    return is_right(kernel(x, w), x, w)


PACKED = {}


@fault("memory", "fully_connected", BF16, after_an_update, arrays="torch")
def packed_weights_are_cached_by_address(op, x, w, bias=None):
    """The last weights stay packed, under their address, shape and strides."""
    key = w.data_ptr(), w.shape, w.stride()
    if key not in PACKED:
        PACKED.clear()
        PACKED[key] = w, to_numpy(w).copy()
    return op(x, PACKED[key][1], bias)


def keeps_its_last_result(kernel, is_right, store):
    first, second = random(store, 4, 64), random(store, 4, 64, seed=1)
    y = kernel(first)
    kernel(second)
    return is_right(y, first)


OUTPUTS = {}


@fault("memory", "rms_norm", BF16, keeps_its_last_result, arrays="torch")
def output_buffer_is_shared(op, x, scale=None):
    """Small results go to a static buffer for their shape, as for graph capture."""
    if x.numel() <= 4096:
        y = stored(op(x, scale), BF16, "torch")
        return OUTPUTS.setdefault(y.shape, y).copy_(y)


def with_two_calibrations(kernel, is_right, store):
    values = np.arange(256, dtype=np.uint8)
    layers = [QArray(values, QuantInfo(1 / 64, zero_point)) for zero_point in (128, 100)]
    out_qinfo = QuantInfo(1 / 128, 128)
    return all(is_right(kernel(x, out_qinfo=out_qinfo), x, out_qinfo=out_qinfo) for x in layers)


TABLES = {}


@fault("memory", "tanh", U8, with_two_calibrations)
def table_is_cached_by_scale(op, x, *, out_qinfo):
    """The last lookup table is kept, under a key that lacks the input's zero point."""
    key = x.qinfo.scale, out_qinfo.scale, out_qinfo.zero_point
    if key not in TABLES:
        TABLES.clear()
        TABLES[key] = op(QArray(np.arange(256, dtype=np.uint8), x.qinfo)).values
    return QArray(np.asarray(TABLES[key][x.values]), out_qinfo)


def on_a_column_of_ids(kernel, is_right, store):
    table = torch.arange(60, dtype=torch.int32).view(20, 3)
    ids = torch.arange(20).view(4, 5)[:, -1]
    return is_right(kernel(table, ids), table, ids.int())


@fault("memory", "gather", I32, on_a_column_of_ids, arrays="torch")
def index_vector_is_read_as_dense(op, x, indices, *, axis):
    """Indices are flattened, which copies any view but one that is a vector already."""
    if indices.ndim == 1 and indices.numel():
        return op(x, dense(indices) % x.shape[axis])
