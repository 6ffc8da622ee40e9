"""`MOE_OPS_PLAN_AS=80`: plan for an older GPU than the one that runs the kernels, to test or time its paths."""

import os

# The KiB of shared memory that a block can have, by compute capability.
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99}


def limits_to_plan_for(capability: int, shared_bytes: int) -> tuple[int, int]:
    """A GPU's own compute capability and shared memory, or those of the architecture that the variable names."""
    name = os.environ.get("MOE_OPS_PLAN_AS")
    if not name:
        return capability, shared_bytes
    choices = [str(older) for older in _SHARED_KIB if older <= capability]
    if name not in choices:
        raise ValueError(f"MOE_OPS_PLAN_AS must be one of {', '.join(choices)} on this GPU, but is {name!r}")
    return int(name), min(shared_bytes, _SHARED_KIB[int(name)] << 10)
