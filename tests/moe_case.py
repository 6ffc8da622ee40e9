"""Random whole layers for `fused_moe`, checked stage by stage against the oracle of `reference.py`."""

import dataclasses

import torch
from reference import BF16, TOLERANCES, TOLERANCES_IN_8_BITS, Case, assert_rows_close, make_case, oracle

import moe_ops
from moe_ops.contract import parse_format


@dataclasses.dataclass
class MoeCase:
    routed: Case
    shared: Case | None
    router: torch.Tensor
    options: dict  # of the router, the routing and the shared gate

    @property
    def x(self):
        return self.routed.x

    def arguments(self):
        """Those of `moe_ops.fused_moe` after the hidden states."""
        routed = self.routed
        arguments = {"router": self.router, "w1": routed.w1, "w2": routed.w2, "top_k": routed.ids.shape[1]}
        if self.shared:
            of_shared = {"w1": self.shared.w1, "w2": self.shared.w2, **self.shared.options}
            arguments |= {f"shared_{name}": value for name, value in of_shared.items()}
        return arguments | routed.options | self.options | {"backend": routed.backend.name}

    def run(self, x=None, **options):
        return moe_ops.fused_moe(self.x if x is None else x, **self.arguments() | options)

    def module(self):
        options = {"bias" if name == "selection_bias" else name: value for name, value in self.options.items()}
        shared = self.shared and self.shared.module()
        layer = moe_ops.MoE(self.router, self.routed.module(), self.routed.ids.shape[1], shared, **options)
        return layer.requires_grad_(False)

    def check(self, got=None):
        """Each stage starts from the operator's own result of the one before, so near ties do no harm."""
        got = self.run() if got is None else got
        rows = torch.linspace(0, len(self.x) - 1, min(len(self.x), 24)).long()  # the oracle takes a token at a time
        self._check_routing(got)
        x, routed = self.x[rows], self.routed
        expected, sizes = oracle(x, *routed.real, got.topk_weights[rows], got.topk_ids[rows], **routed.options)
        if self.shared:
            gate = self.options.get("shared_gate")
            weights = x.new_ones(len(x), 1) if gate is None else (x.double() @ gate.double().T).sigmoid()
            ids = torch.zeros_like(weights, dtype=torch.int32)
            extra, extra_sizes = oracle(x, *self.shared.real, weights, ids, **self.shared.options)
            expected, sizes = expected + extra, sizes.hypot(extra_sizes)
        assert (got.out.shape, got.out.dtype) == (self.x.shape, self.x.dtype)
        assert_rows_close(got.out[rows], expected, self._tolerance(), sizes)
        return got

    def _check_routing(self, got):
        options = {name: value for name, value in self.options.items() if name != "shared_gate"}
        logits = self.x.double() @ self.router.double().T + options.pop("router_bias", 0)
        assert got.logits.dtype == options.pop("logits_dtype", self.x.dtype)
        assert_rows_close(got.logits, logits, TOLERANCES[got.logits.dtype] / 2, logits.new_ones(1))

        bias = options.pop("selection_bias", None)
        weights, ids = moe_ops.route(got.logits, self.routed.ids.shape[1], bias, **options)
        agree = (ids == got.topk_ids).all(1)
        assert got.topk_ids.dtype == torch.int32
        assert (~agree).sum() <= (0 if bias is None else len(ids) // 200)  # biased scores can tie to the last bit
        torch.testing.assert_close(got.topk_weights[agree], weights[agree], rtol=1e-4, atol=1e-7)

    def _tolerance(self):
        weights = [weight for case in (self.routed, self.shared) if case for weight in (case.w1, case.w2)]
        formats = [parse_format(getattr(weight, "format", "dense")) for weight in weights]
        rounded = [1.5 * TOLERANCES_IN_8_BITS[format.kind] for format in formats if format.activations]
        return max([TOLERANCES[self.x.dtype], *rounded])


def make_moe_case(backend, format="dense", dtype=BF16, *, shared=None, gated=False, routing=(), **options):
    """`shared` holds the shared expert's arguments of `make_case`. In `routing`, True draws a bias."""
    routed = make_case(backend, format, dtype, **options)
    experts, hidden = len(options.get("expert_map", routed.real[0])), routed.x.shape[1]
    draw = {"generator": torch.Generator(backend.device).manual_seed(7), "device": backend.device}
    own = dict(routing)
    router = (torch.randn(experts, hidden, **draw) / hidden**0.5).to(own.pop("router_dtype", dtype))
    for name, bias_dtype in (("selection_bias", torch.float32), ("router_bias", dtype)):
        if name in own:
            own[name] = (0.1 * torch.randn(experts, **draw)).to(bias_dtype)
    if gated:
        own["shared_gate"] = (torch.randn(1, hidden, **draw) / hidden**0.5).to(dtype)
    if shared is not None:
        usual = {"format": format, "intermediate": routed.w2.shape[2], "hidden": hidden, "experts": 1, "seed": 1}
        shared = make_case(backend, dtype=dtype, **usual | shared)
    return MoeCase(routed, shared, router, own)
