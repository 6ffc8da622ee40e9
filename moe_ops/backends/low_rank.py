"""The steps from which `lora.py` builds `lora_experts`. `reference/lora.py` and `triton/lora.py` each offer them.

Row i is in the order of `sort_tokens` and belongs to expert e. Rows of no expert hold anything. A `factor` is a LoRA's
`a` or the transpose of its `b`, so it is [experts, rank, columns], and `low` is [rows, rank].

    shrink          low[i] = scale * factor[e] @ x[i], where x may be gathered by token
    expand          y[i] += low[i] @ factor[e] + router weight * bias[e]
    factor_grad     out[e] = sum over i of outer(low[i], x[i]), where x may be gathered by token
    activate        h = activation(base + update + bias) with the router's weight, and a `shrink` of h
    activate_back   from the gradient of h without that weight, plus its update: the gradient of the activation's input,
                    a `shrink` of it, h again, and the gradient of the router's weights
"""

from typing import NamedTuple

from torch import Tensor


class Rows(NamedTuple):
    order: Tensor
    offsets: Tensor
    top_k: int
    batch_invariant: bool = False


class Shrink(NamedTuple):
    factor: Tensor
    scale: float


class Update(NamedTuple):
    low: Tensor
    factor: Tensor
