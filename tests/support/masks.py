"""Attention under masks whose summaries Inductor computes. It writes other code for them with dynamic or huge sizes."""

import torch

from tests.support.decoding import sdpa


def up_to_a_position(q, k, v, position):
    return sdpa(q, k, v, torch.arange(k.shape[2], device=q.device)[None] <= position)


def biased(q, k, v, bias):
    return sdpa(q, k, v, bias)


def packed(q, k, v, documents):
    return sdpa(q, k, v, (documents[:, :, None] == documents[:, None])[:, None])


def padded(q, k, v, is_text):
    at = torch.arange(q.shape[2], device=q.device)
    return sdpa(q, k, v, (at <= at[:, None]) & is_text[:, None, None])
