"""The kernels behind the operators, and the choice among them.

A back end is a line of the table in `torch_library/backends.py`, and a module with these functions:

    unavailable() -> str | None         why it cannot run on this machine
    declines(call) -> str | None        why it cannot serve an ExpertsCall
    plan_experts(call) -> run           run(call, out), or run(call, out, saved) to keep the pre-activations
    declines_gemm(call) -> str | None   the same for a GemmCall
    plan_gemm(call) -> run              run(call, out) writes every row, with zeros for those of no expert

One that can fuse a whole layer also has `declines_moe(call)` and `plan_moe(call) -> run(call, out, logits)`, which
fills the call's router weights and ids too. If it declines, `plans.py` routes, and offers the call again with no
router: `run(call, out, gates)` then takes the shared expert's weights, or None. Otherwise `plans.py` composes the
layer. `describe(call) -> str` is optional too, and adds to what `explain` says.

A plan holds launch settings, never a tensor, and runs only on calls with the shapes and strides that it was made for.
`plans.py` has dealt with empty calls, chunks and quantised hidden states before a back end sees a call.
"""
