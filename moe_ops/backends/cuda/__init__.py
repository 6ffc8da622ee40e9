"""Launchers for the kernels in `csrc/`. Each family offers `declines(call)` and `plan_experts(call)`."""
