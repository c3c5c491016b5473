"""Layers and the functions that go with them."""

from funcgrad.nn.convolution import Conv, avg_pool, conv, max_pool
from funcgrad.nn.feedforward import Bias, Embedding, Linear
from funcgrad.nn.freezing import Frozen, freeze, unfreeze
from funcgrad.nn.functions import (
    cross_entropy,
    gelu,
    layer_norm,
    log_softmax,
    logsumexp,
    relu,
    sigmoid,
    softmax,
    softplus,
)
from funcgrad.nn.recurrent import GRU, LSTM, RNN
from funcgrad.nn.regularisation import dropout

__all__ = [
    "GRU", "LSTM", "RNN", "Bias", "Conv", "Embedding", "Frozen", "Linear", "avg_pool", "conv", "cross_entropy",
    "dropout", "freeze", "gelu", "layer_norm", "log_softmax", "logsumexp", "max_pool", "relu", "sigmoid", "softmax",
    "softplus", "unfreeze",
]  # fmt: skip
