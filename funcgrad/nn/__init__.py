"""Layers and the functions that go with them."""

from funcgrad.nn.recurrent import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN"]
