"""`Linear`: a dense layer whose weight stays packed."""

from typing import Any

from torch import Tensor, nn

from ..functional import AnyWeight, linear
from .experts import as_parameter, held


class Linear(nn.Module):
    """`x @ weight.T + bias` on [..., in_features], for a `QuantizedWeight` or a tensor of shape [1, out, in]."""

    def __init__(
        self, weight: AnyWeight, bias: Tensor | None = None, *, batch_invariant: bool = False, backend: str = "auto"
    ) -> None:
        super().__init__()
        if tuple(weight.shape[:-2]) not in ((1,), ()) or len(weight.shape) < 2:
            raise ValueError(f"weight must have shape [1, outputs, inputs], but is {list(weight.shape)}")
        self.out_features, self.in_features = weight.shape[-2:]
        self.weight = as_parameter(weight)
        self.register_parameter("bias", as_parameter(bias))
        self.options: dict[str, Any] = {"batch_invariant": True} if batch_invariant else {}
        if backend != "auto":
            self.options["backend"] = backend

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, held(self, "weight"), held(self, "bias"), **self.options)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
