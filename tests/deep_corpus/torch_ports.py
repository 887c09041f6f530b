"""PyTorch ports of four blocks. torch is imported late, so the corpus loads without it."""

import numpy as np

from .layers import rope_tables


def functional():
    import torch

    return torch.nn.functional


def linear(x, w, name):
    weight, bias = w[name].T, w.get(f"{name}_bias")
    if not x.is_cuda:
        return functional().linear(x, weight, bias)
    # cuBLAS may add up the parts of a bfloat16 product in bfloat16, which no spec permits.
    bias = None if bias is None else bias.float()
    return functional().linear(x.float(), weight.float(), bias).to(x)


def conv(x, w, number):
    # cuDNN rounds float32 operands to TF32, and a flag set here would not reach the backward pass.
    wide = x.double() if x.is_cuda else x.float()
    weight, bias = w[f"filter{number}"].permute(3, 2, 0, 1).to(wide), w[f"bias{number}"].to(wide)
    return functional().conv2d(wide, weight, bias, padding=1).to(x)


def layer_norm(x, w, number, epsilon):
    scale, shift = w[f"scale{number}"].float(), w[f"shift{number}"].float()
    return functional().layer_norm(x.float(), x.shape[-1:], scale, shift, epsilon).to(x)


def split_heads(x, size):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def attention(q, k, v, keep=None):
    """Causal unless there is a mask."""
    keep = q.new_ones(q.shape[2], k.shape[2]).tril().bool() if keep is None else keep
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    shares = scores.masked_fill(~keep, -np.inf).softmax(-1).to(v)
    return (shares.float() @ v.float()).to(v).transpose(1, 2).flatten(2)


def gpt2_block(x, w):
    qkv = linear(layer_norm(x, w, 1, 1e-5), w, "qkv").chunk(3, -1)
    x = x + linear(attention(*(split_heads(t, 16) for t in qkv)), w, "out")
    h = functional().gelu(linear(layer_norm(x, w, 2, 1e-5), w, "up"), approximate="tanh")
    return x + linear(h, w, "down")


def bert_block(x, w, is_token):
    q, k, v = (split_heads(linear(x, w, name), 12) for name in "qkv")
    x = layer_norm(x + linear(attention(q, k, v, is_token[:, None, None]), w, "out"), w, 1, 1e-12)
    return layer_norm(x + linear(functional().gelu(linear(x, w, "up")), w, "down"), w, 2, 1e-12)


def llama_block(x, w):
    import torch

    def rms_norm(h, scale):
        return functional().rms_norm(h.float(), h.shape[-1:], eps=1e-6).to(h) * scale

    def rope(h):
        cos, sin = (torch.from_numpy(t).to(h.device) for t in rope_tables(*h.shape[-2:]))
        low, high = h.float().chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(h)

    h = rms_norm(x, w["scale1"])
    q, k, v = (split_heads(linear(h, w, name), 16) for name in "qkv")
    k, v = rope(k).repeat_interleave(3, 1), v.repeat_interleave(3, 1)
    x = x + linear(attention(rope(q), k, v), w, "out")
    h = rms_norm(x, w["scale2"])
    return x + linear(functional().silu(linear(h, w, "gate")) * linear(h, w, "up"), w, "down")


def resnet_block(x, w):
    x = x.permute(0, 3, 1, 2)
    return (x + conv(conv(x, w, 1).relu(), w, 2)).relu().permute(0, 2, 3, 1)
