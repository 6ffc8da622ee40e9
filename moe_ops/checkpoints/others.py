"""The quantised linears of a checkpoint that are not routed experts: attention, shared experts and the head."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..quant.slicing import AnyWeight
from .files import Checkpoint
from .linear import Device, Stored
from .packed import is_packed, read_packed
from .readers import OWN_METHOD, looks_quantized, make_entry, read_linear
from .stack import pack

_OWN_MODULE = ".packed"  # where a linear that we saved has its QuantizedWeight


class OtherLinear(NamedTuple):
    checkpoint: Checkpoint
    name: str
    keys: dict[str, str]  # by suffix, without the bias, which is an ordinary tensor
    is_packed_already: bool

    def read(self, device: Device) -> AnyWeight:
        """The weight, [1, N, K]."""
        if self.is_packed_already:
            return read_packed(self.checkpoint, self.name + _OWN_MODULE, self.keys, None, device)
        tensors = {suffix: self.checkpoint.tensor(key) for suffix, key in self.keys.items()}
        entry = make_entry(self.checkpoint, [self.name], self.keys, tensors)
        return pack(read_linear(Stored(self.checkpoint, [entry], device)), device)


def find_other_linears(checkpoint: Checkpoint, keys: Iterable[str]) -> Iterator[OtherLinear]:
    modules: dict[str, dict[str, str]] = {}
    for key in keys:
        module, _, suffix = key.rpartition(".")
        if suffix != "bias":
            modules.setdefault(module, {})[suffix] = key
    for module, by_suffix in modules.items():
        if checkpoint.method == OWN_METHOD and module.endswith(_OWN_MODULE) and is_packed(by_suffix):
            name = module.removesuffix(_OWN_MODULE)
            yield OtherLinear(checkpoint, name, modules.get(name, {}) | by_suffix, True)
        elif looks_quantized(checkpoint, by_suffix):
            yield OtherLinear(checkpoint, module, by_suffix, False)
