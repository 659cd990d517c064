"""Class scores as log-odds."""

import torch
from torch import Tensor


def softmax_log_odds(logits: Tensor) -> Tensor:
    """log(p / (1 - p)) of a softmax over (N, K), exact also where p rounds to 1."""
    is_top = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, logits.argmax(1, True), True)
    top_odds = logits - logits.masked_fill(is_top, -torch.inf).logsumexp(1, keepdim=True)
    others = log_odds(logits.log_softmax(1).masked_fill(is_top, -1.0))
    return torch.where(is_top, top_odds, others)


def log_odds(log_p: Tensor) -> Tensor:
    return log_p - torch.log(-torch.expm1(log_p.clamp(max=-1e-12)))
