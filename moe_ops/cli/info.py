"""`moe-ops info`: the device, the back ends that work, and why any does not."""

import torch

from .. import __version__, tuning
from ..backends import cpu
from ..backends.choose import availability


def info() -> None:
    print(f"moe_ops {__version__}, torch {torch.__version__}")
    devices = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    for index, gpu in enumerate(devices):
        print(f"cuda:{index}: {gpu.name}, capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")
    if not devices:
        print("No GPU: the operators run on the CPU")
    print("Back ends:")
    for backend, reason in availability().items():
        if reason is not None:
            state = f"unavailable: {reason}"
        else:
            state = f"works: {cpu.describe_machine()}" if backend == "cpu" else "works"
        print(f"  {backend:10} {state}")
    for name in sorted({gpu.name for gpu in devices}):
        print(f"Tuning: {sum(map(len, tuning.settings(name)))} choices in {tuning.path_for(name)}")
