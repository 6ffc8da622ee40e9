"""What keeps a router's load even in training. Nothing here reads a tensor on the host, so it compiles and captures."""

from typing import NamedTuple

import torch
from torch import Tensor, distributed


class RouterOutput(NamedTuple):
    """What a router decided in one call. A `mask` has a value for each token, which is 0 or False for padding."""

    logits: Tensor  # [tokens, experts]
    topk_ids: Tensor  # [tokens, top_k]
    scoring: str

    def tokens_per_expert(self, mask: Tensor | None = None) -> Tensor:
        """As int64 [experts]."""
        votes = self._is_real(mask)[:, None].expand_as(self.topk_ids).long()
        counts = votes.new_zeros(self.logits.shape[1])
        return counts.index_add(0, self.topk_ids.flatten(), votes.flatten())  # bincount would sync for its length

    def load_balancing_loss(self, mask: Tensor | None = None) -> Tensor:
        """`experts * sum(share of the slots * mean probability)`: 1 for an even load, whatever `top_k`."""
        is_real = self._is_real(mask)
        logits = self._real_logits(is_real)
        # Sigmoid scores are normalised to sum to 1, as in DeepSeek-V3. Through their logarithms, that is never 0 / 0.
        log_scores = torch.nn.functional.logsigmoid(logits) if self.scoring == "sigmoid" else logits
        num_tokens = is_real.sum().clamp(min=1)
        probabilities = (log_scores.softmax(1) * is_real[:, None]).sum(0) / num_tokens
        shares = self.tokens_per_expert(mask).to(logits.dtype) / (num_tokens * self.topk_ids.shape[1])
        return len(shares) * (shares * probabilities).sum()

    def z_loss(self, mask: Tensor | None = None) -> Tensor:
        """The mean of `logsumexp(logits) ** 2`, which keeps logits small enough for 16 bits."""
        is_real = self._is_real(mask)
        squares = self._real_logits(is_real).logsumexp(1).square()
        return (squares * is_real).sum() / is_real.sum().clamp(min=1)

    def _is_real(self, mask: Tensor | None) -> Tensor:
        if mask is None:
            return self.logits.new_ones(len(self.logits), dtype=torch.bool)
        if mask.numel() != len(self.logits):
            raise ValueError(f"mask must have a value for each of {len(self.logits)} tokens, but is {list(mask.shape)}")
        return mask.flatten() != 0

    def _real_logits(self, is_real: Tensor) -> Tensor:
        """In float32 at least, and with zeros for padding, whose logits may be anything."""
        logits = self.logits.to(torch.promote_types(self.logits.dtype, torch.float32))
        return logits.masked_fill(~is_real[:, None], 0)


def bias_step(tokens_per_expert: Tensor, group: "distributed.ProcessGroup | None") -> Tensor:
    """1 for an expert with fewer tokens than the mean, on all ranks together, and -1 for one with more."""
    if distributed.is_available() and distributed.is_initialized():
        tokens_per_expert = tokens_per_expert.clone()
        distributed.all_reduce(tokens_per_expert, group=group)
    return (tokens_per_expert.sum() - len(tokens_per_expert) * tokens_per_expert).sign()
