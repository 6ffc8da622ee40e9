"""Plans for whole calls, around those of the back ends: empty calls, chunks, and the layer composed of its parts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..contract import BACKENDS, ExpertsCall, GemmCall, MoeCall, dense_linear, route_batches, route_shared
from ..quant.tokens import dequantize_tokens
from .choose import Choice, choose, choose_gemm, general_backend, load

Plan = Callable[..., None]


def choose_experts(call: ExpertsCall, saves: bool = False) -> Choice:
    """The back end of a whole call, which is the one that suits its first chunk."""
    if _is_empty(call):
        return Choice("torch", "no token picks an expert, so the result is zeros")
    first = take_tokens(call, _chunks(call)[0])
    choice = choose(first, saves)
    describe = getattr(load(choice.backend), "describe", None)
    return choice._replace(reason=f"{choice.reason}; {describe(first)}") if describe else choice


def plan_experts(call: ExpertsCall, saves: bool = False) -> Plan:
    """Gives run(call, out), or with `saves` run(call, out, saved)."""
    if _is_empty(call):
        return _write_zeros
    backend = choose_experts(call, saves).backend
    chunks = _chunks(call)
    if len(chunks) == 1 and call.hidden_states_scale is None:
        return _plan_on(backend, call)
    plans = _plan_chunks(chunks, lambda rows: _plan_on(backend, take_tokens(call, rows)))
    top_k = call.top_k

    def run_in_chunks(call: ExpertsCall, out: Tensor, *saved: Tensor) -> None:
        for rows, run in plans:
            slots = slice(rows.start * top_k, rows.stop * top_k)
            run(take_tokens(call, rows), out[rows], *(tensor[slots] for tensor in saved))

    return run_in_chunks


def plan_gemm(call: GemmCall) -> Plan:
    """Gives run(call, out)."""
    return load(choose_gemm(call).backend).plan_gemm(call) if call.num_rows else _write_zeros


def plan_moe(call: MoeCall) -> Plan:
    """Gives run(call, out, logits)."""
    if call.experts.num_tokens == 0:
        return _write_zeros
    chunks = _chunks(call.experts)
    if len(chunks) == 1:
        return _plan_layer(call)

    def take(call: MoeCall, rows: slice) -> MoeCall:
        return call._replace(experts=take_tokens(call.experts, rows))

    plans = _plan_chunks(chunks, lambda rows: _plan_layer(take(call, rows)))

    def run_in_chunks(call: MoeCall, out: Tensor, logits: Tensor) -> None:
        for rows, run in plans:
            run(take(call, rows), out[rows], logits[rows])

    return run_in_chunks


def take_tokens(call: ExpertsCall, rows: slice) -> ExpertsCall:
    """Some of a call's tokens, with hidden states that came quantised dequantised again."""
    scale = None if call.hidden_states_scale is None else call.hidden_states_scale[rows]
    x = dequantize_tokens(call.hidden_states[rows], scale, call.dtype)
    call = call._replace(hidden_states=x, hidden_states_scale=None)
    if call.topk_ids is None:
        return call
    return call._replace(topk_weights=call.topk_weights[rows], topk_ids=call.topk_ids[rows])


def _is_empty(call: ExpertsCall) -> bool:
    return call.num_slots == 0 or call.known_experts == 0


def _write_zeros(call: Any, out: Tensor, *others: Tensor) -> None:
    out.zero_()


def _chunks(call: ExpertsCall) -> list[slice]:
    """As few as `chunk_size` allows, and about equal."""
    tokens = call.num_tokens
    count = (tokens + call.chunk_size - 1) // call.chunk_size
    size = (tokens + count - 1) // count
    return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def _plan_chunks(chunks: list[slice], plan: Callable[[slice], Plan]) -> list[tuple[slice, Plan]]:
    """Chunks share a plan if they agree in size and alignment. Rows that are 16 apart agree in the latter."""
    plans: dict[tuple[int, int], Plan] = {}
    planned = []
    for rows in chunks:
        key = rows.stop - rows.start, rows.start % 16
        if key not in plans:
            plans[key] = plan(rows)
        planned.append((rows, plans[key]))
    return planned


def _plan_on(backend: str, call: ExpertsCall) -> Plan:
    if call.batches is None or BACKENDS[backend].masked_layout:
        return load(backend).plan_experts(call)
    run = load(backend).plan_experts(route_batches(call))
    return lambda call, out: run(route_batches(call), out)


def _plan_layer(planned: MoeCall) -> Plan:
    if run_fused := _plan_fused(planned):
        return run_fused
    is_invariant = planned.experts.batch_invariant
    route = general_backend(planned.router.device).route
    run_experts = _plan_after_routing(planned)

    def run(call: MoeCall, out: Tensor, logits: Tensor) -> None:
        experts = call.experts
        dense_linear(experts.hidden_states, call.router, call.router_bias, call.logits_dtype, is_invariant, logits)
        route(logits, call.selection_bias, call.routing, experts.topk_weights, experts.topk_ids)
        run_experts(call, out)

    return run


def _plan_fused(call: MoeCall) -> Plan | None:
    """An invariant call is always composed, since one that needs gradients is, and the two must agree."""
    backend = load(choose(call.experts).backend)
    if hasattr(backend, "plan_moe") and not call.experts.batch_invariant and not backend.declines_moe(call):
        return backend.plan_moe(call)
    return None


def _plan_after_routing(planned: MoeCall) -> Plan:
    """The routed experts and the shared one."""
    is_invariant = planned.experts.batch_invariant

    def shared_picks(call: MoeCall) -> tuple[Tensor, Tensor]:
        return route_shared(call.experts.hidden_states, call.shared_gate, is_invariant)

    if planned.shared_w1 is not None and (run_both := _plan_fused(planned._replace(router=None))):
        return lambda call, out: run_both(call, out, None if call.shared_gate is None else shared_picks(call)[0])
    run_routed = plan_experts(planned.experts)
    if planned.shared_w1 is None:
        return lambda call, out: run_routed(call.experts, out)
    run_shared = plan_experts(planned.shared_call(*route_shared(planned.experts.hidden_states, None, is_invariant)))

    def run(call: MoeCall, out: Tensor) -> None:
        run_routed(call.experts, out)
        shared = out.new_empty(out.shape)
        run_shared(call.shared_call(*shared_picks(call)), shared)
        out += shared

    return run
