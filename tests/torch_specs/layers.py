"""Norms, embeddings, transformer layers and recurrent cells."""

import torch.nn.functional as F
from torch import nn

from .entry import fn, integers, mod, visible

IMAGE, TOKENS = (3, 6, 4, 5), (2, 5, 12)


class MaskedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(12, 3, batch_first=True)

    def forward(self, x, keep):
        return self.attention(x, x, x, key_padding_mask=~keep, need_weights=False)[0]


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(12, 2, 20, dropout=0.0, **options)


SPECS = {
    "layer_norm": mod(lambda: nn.LayerNorm(12), TOKENS),
    "layer_norm_bare": fn(lambda x: F.layer_norm(x, (4, 5), eps=0.1), IMAGE),
    "rms_norm": mod(lambda: nn.RMSNorm(12), TOKENS),
    "group_norm": mod(lambda: nn.GroupNorm(2, 6), IMAGE),
    "batch_norm_eval": mod(lambda: nn.BatchNorm2d(6), IMAGE),
    "batch_norm_train": mod(lambda: nn.BatchNorm2d(6, momentum=0.3), IMAGE, train=True),
    "batch_norm_untracked": mod(
        lambda: nn.BatchNorm1d(7, affine=False, track_running_stats=False), (9, 7)
    ),
    "instance_norm": mod(lambda: nn.InstanceNorm2d(6, affine=True), IMAGE, train=True),
    "instance_norm_eval": mod(lambda: nn.InstanceNorm1d(5, track_running_stats=True), TOKENS),
    "local_response_norm": mod(lambda: nn.LocalResponseNorm(3, alpha=0.5), TOKENS),
    "weight_norm": mod(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(12, 7)), TOKENS),
    "idle_dropout": mod(
        lambda: nn.Sequential(nn.Linear(12, 7), nn.Dropout(), nn.ReLU(True), nn.Flatten()), TOKENS
    ),
    "embedding": mod(lambda: nn.Embedding(6, 4, padding_idx=2), integers(0, 6, 3, 7), grad=False),
    "embedding_padding": fn(
        lambda i, w: F.embedding(i, w, padding_idx=2), integers(0, 6, 3, 7), (6, 4)
    ),
    "embedding_bag": fn(
        lambda i, w: F.embedding_bag(i, w, mode="mean"), integers(0, 9, 3, 5), (9, 4)
    ),
    "cross_attention": mod(
        lambda: nn.MultiheadAttention(12, 3, kdim=6, vdim=4), (5, 2, 12), (7, 2, 6), (7, 2, 4)
    ),
    "masked_attention": mod(MaskedAttention, TOKENS, visible(2, 5)),
    "encoder_eval": mod(lambda: encoder_layer(batch_first=True), TOKENS),
    "encoder_train": mod(
        lambda: encoder_layer(norm_first=True, activation="gelu"), TOKENS, train=True
    ),
    "decoder": mod(lambda: nn.TransformerDecoderLayer(12, 2, 20, 0.0), (5, 2, 12), (7, 2, 12)),
    "rnn_cell": mod(lambda: nn.RNNCell(7, 5, nonlinearity="relu"), (3, 7), (3, 5)),
    "gru_cell": mod(lambda: nn.GRUCell(7, 5), (3, 7), (3, 5)),
    "lstm_cell": mod(lambda: nn.LSTMCell(7, 5), (3, 7)),
    "gru": mod(lambda: nn.GRU(12, 4, batch_first=True, bidirectional=True), TOKENS),
    "lstm": mod(lambda: nn.LSTM(12, 4, num_layers=2, batch_first=True), TOKENS),
}
