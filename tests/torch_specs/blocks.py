"""Pieces of real models and optimizers."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from .entry import distinct, fn, integers, mod, positive

TOKENS = (2, 5, 8)


def rotary_angles(x):
    frequencies = 1.0 / 10000 ** (torch.arange(0, x.shape[-1], 2).float() / x.shape[-1])
    return torch.outer(torch.arange(x.shape[-2]).float(), frequencies)


def rotary_halves(x):
    angles = rotary_angles(x).repeat(1, 2)
    first, second = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat((-second, first), -1) * angles.sin().to(x.dtype)


def rotary_complex(x):
    angles = rotary_angles(x)
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    turned = pairs * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(-2).type_as(x)


def residual_rms_norm(x, residual, weight):
    total = x.float() + residual.float()
    normed = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * normed.to(x.dtype), total.to(x.dtype)


def routed_experts(x, logits, experts):
    weights, chosen = logits.topk(2, -1)
    gates = torch.zeros_like(logits).scatter_(1, chosen, weights.softmax(-1))
    load = F.one_hot(chosen, logits.shape[-1]).sum((0, 1))
    return torch.einsum("te,td,edf->tf", gates, x, experts), load


def adam_step(parameter, gradient, mean, square, *, step=3, rate=1e-2):
    mean = mean.lerp(gradient, 0.1)
    square = (square * 0.999).addcmul_(gradient, gradient, value=0.001)
    denominator = (square / (1 - 0.999**step)).sqrt() + 1e-8
    decayed = parameter * (1 - rate * 0.1)
    return decayed.addcdiv(mean, denominator, value=-rate / (1 - 0.9**step)), mean, square


def per_token_int8(x):
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-5) / 127
    return (x / scale).round().clamp(-128, 127).to(torch.int8), scale


def int4_linear(x, packed, scales):
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
    return x @ ((codes.to(x.dtype) - 8) * scales).T


def selective_scan(x, step, decay):
    state, outputs = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = torch.exp(-F.softplus(step[:, t]) * decay) * state + x[:, t]
        outputs.append(state)
    return torch.stack(outputs, 1)


def nucleus_filter(logits):
    ordered, order = logits.sort(descending=True)
    shares = ordered.softmax(-1)
    dropped = shares.cumsum(-1) - shares > 0.8
    return logits.masked_fill(dropped.scatter(1, order, dropped), -math.inf).softmax(-1)


class SqueezeExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU(True))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1), nn.Hardsigmoid())
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        y = self.body(x.contiguous(memory_format=torch.channels_last))
        y = y * self.gate(y) * self.gain
        y += x
        return y


class TiedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.randn(9, 8), persistent=False)

    def forward(self, tokens, extra):
        hidden = self.embed(tokens) + self.positions[: tokens.shape[1]] + extra
        logits = 30 * torch.tanh(self.head(hidden) / 30)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())


SPECS = {
    "rotary_halves": fn(rotary_halves, TOKENS),
    "rotary_complex": fn(rotary_complex, TOKENS),
    "residual_rms_norm": fn(residual_rms_norm, TOKENS, TOKENS, (8,)),
    "routed_experts": fn(routed_experts, (7, 8), distinct(7, 4), (4, 8, 5)),
    "adam_step": fn(adam_step, (5, 7), (5, 7), (5, 7), positive(5, 7)),
    "per_token_int8": fn(per_token_int8, TOKENS),
    "int4_linear": fn(
        int4_linear, TOKENS, integers(0, 256, 6, 4, dtype=torch.uint8), positive(6, 1)
    ),
    "selective_scan": fn(selective_scan, TOKENS, TOKENS, positive(8)),
    "nucleus_filter": fn(nucleus_filter, distinct(4, 11)),
    "squeeze_excite": mod(SqueezeExcite, (2, 4, 5, 7)),
    "tied_language_model": mod(TiedLanguageModel, integers(0, 11, 2, 5), TOKENS),
}
