"""The records in which an operator's arguments reach a back end."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .activations import Activation
from .weights import Weight


class BatchCounts(NamedTuple):
    """The masked layout of `batched_experts`: expert e has counts[e] rows, from row e * capacity."""

    counts: Tensor
    capacity: int
    zero_padding: bool
    expected_tokens: int  # an expert's usual count, which tiles should suit


class ExpertsCall(NamedTuple):
    """The arguments of `fused_experts` or `batched_experts`, grouped by what they describe."""

    hidden_states: Tensor
    w1: Weight
    w2: Weight
    topk_weights: Any  # a Tensor, like the ids; both are None for a back end that reads `batches` in their place
    topk_ids: Any
    expert_map: Tensor | None
    hidden_states_scale: Tensor | None
    activation: Activation
    weight_on_input: bool
    global_num_experts: int
    dtype: torch.dtype  # of the result, and of the activations between the GEMMs
    chunk_size: int
    batch_invariant: bool
    backend: str
    batches: BatchCounts | None = None

    @property
    def num_experts(self) -> int:
        return self.w1.values.shape[0]

    @property
    def known_experts(self) -> int:
        """How many experts the ids can name."""
        return self.num_experts if self.expert_map is None else self.expert_map.shape[0]

    @property
    def num_tokens(self) -> int:
        return self.hidden_states.shape[0]

    @property
    def top_k(self) -> int:
        return 1 if self.batches else self.topk_ids.shape[1]

    @property
    def num_slots(self) -> int:
        """A slot is a token-expert pair."""
        return self.num_tokens * self.top_k

    @property
    def expected_slots(self) -> int:
        """The slots that are likely to name one of the known experts."""
        return self.batches.expected_tokens * self.num_experts if self.batches else self.num_slots

    @property
    def tokens_per_expert(self) -> float:
        """On average. Under expert parallelism the slots spread over all ranks' experts."""
        return self.expected_slots / max(self.known_experts, 1)

    @property
    def hidden_size(self) -> int:
        return self.hidden_states.shape[1]

    @property
    def intermediate_size(self) -> int:
        return self.w1.values.shape[1] // (2 if self.activation.is_gated else 1)


class GemmCall(NamedTuple):
    """The arguments of `grouped_mm` or `linear`. Row i of expert e is weight[e] @ x[order[i] // top_k] + bias[e]."""

    x: Tensor
    weight: Weight
    offsets: Tensor | None  # None in a dense linear, whose one expert has every row
    order: Tensor | None
    top_k: int
    batch_invariant: bool
    backend: str

    @property
    def num_rows(self) -> int:
        """Of the result."""
        return self.x.shape[0] * self.top_k

    @property
    def num_experts(self) -> int:
        return self.weight.values.shape[0]

    @property
    def out_features(self) -> int:
        return self.weight.values.shape[1]

    @property
    def in_features(self) -> int:
        return self.x.shape[1]

    def group_offsets(self) -> Tensor:
        """`offsets`, which for a dense linear are made on the device."""
        if self.offsets is not None:
            return self.offsets
        step = max(self.num_rows, 1)
        return torch.arange(0, 2 * step, step, dtype=torch.int32, device=self.x.device)


class Routing(NamedTuple):
    """The rule by which `route` picks experts."""

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


class MoeCall(NamedTuple):
    """The arguments of `fused_moe`."""

    experts: ExpertsCall  # its topk_weights and topk_ids are outputs, which the plan fills
    router: Any  # a Tensor [known experts, hidden], or None for a back end if the picks are filled already
    router_bias: Tensor | None  # added to the logits
    selection_bias: Tensor | None  # added to the scores, for the selection only
    routing: Routing
    logits_dtype: torch.dtype
    shared_w1: Weight | None
    shared_w2: Weight | None
    shared_activation: Activation
    shared_gate: Tensor | None  # [1, hidden]

    def shared_call(self, weights: Any, ids: Any) -> ExpertsCall:
        """The shared expert as a layer of one expert, with weights and ids of shape [tokens, 1]."""
        assert self.shared_w1 is not None and self.shared_w2 is not None
        return self.experts._replace(
            w1=self.shared_w1,
            w2=self.shared_w2,
            topk_weights=weights,
            topk_ids=ids,
            expert_map=None,
            activation=self.shared_activation,
            weight_on_input=False,
        )


class CachedCall(NamedTuple):
    """The arguments of `cached_experts`."""

    experts: ExpertsCall  # with every expert's weights
    cache: list[Tensor]
    table: Tensor
    counters: Tensor
    out: Tensor

    @property
    def capacity(self) -> int:
        return self.cache[0].shape[0]
