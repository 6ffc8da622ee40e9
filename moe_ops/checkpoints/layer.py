"""One layer's experts in a checkpoint: which rows and columns of its linears make `w1` and `w2`."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..quant import QuantizedWeight
from ..quant.slicing import AnyWeight, shard_layer, shard_range, take_rows
from .config import EXPERT_COUNTS, MAX_EXPERTS, experts_config, family_of
from .files import Checkpoint
from .foreign import refusal
from .layouts import PARENTS, Linears, choose_layout
from .linear import Device, Entry, Linear, Stored, gather
from .packed import is_packed, read_packed
from .readers import check_method, make_entry, read_linear
from .settings import first
from .stack import Index, Part, common_format, share_a_format, stack

# Stored bytes of one projection in a batch. Repacking takes a few times that: on a GPU it bounds the memory while
# launches stay few, and on the CPU it stays near the cache.
_GPU_BATCH_BYTES = 64 << 20
_CPU_BATCH_BYTES = 1 << 20

# A layer's views take thousands of brief PyTorch calls, and each lets go of the GIL. Threads that make them at the same
# time spend longer on handing it over than on the calls, so they take turns, and overlap only their copies.
_MAKING_VIEWS = threading.Lock()


class Weights(NamedTuple):
    w1: AnyWeight
    w2: AnyWeight
    w1_bias: Tensor | None
    w2_bias: Tensor | None


def find_layers(checkpoint: Checkpoint) -> list[str]:
    """The prefix of each layer's experts."""
    check_method(checkpoint)
    prefixes = []
    for prefix, linears in checkpoint.linears.items():
        parent = prefix.rpartition(".")[2]
        if parent == "switch_mlp":
            raise refusal(checkpoint.source, "MLX")
        if parent == PARENTS[0] or (parent in PARENTS and _holds_experts(checkpoint, linears)):
            prefixes.append(prefix)
    return prefixes


def _holds_experts(checkpoint: Checkpoint, linears: Linears) -> bool:
    if any(expert is not None for expert, _ in linears):
        return True
    return any(len(checkpoint.slice(key).get_shape()) > 2 for keys in linears.values() for key in keys.values())


class Layer:
    """`prefix` may have or lack its last part, `.experts`.

    The other arguments say what the caller knows of the layer. By default, config.json and the tensors' names tell.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        prefix: str,
        is_gated: bool | None = None,
        *,
        is_interleaved: bool | None = None,
        num_experts: int | None = None,
        hidden_size: int | None = None,
        is_transposed: bool | None = None,
    ) -> None:
        check_method(checkpoint)
        self.checkpoint = checkpoint
        self.prefix = _find_prefix(checkpoint, prefix.rstrip("."))
        self._linears = checkpoint.linears[self.prefix]
        config = experts_config(checkpoint.config, self.prefix)
        present = {name for _, name in self._linears}
        layout = choose_layout(present, config["model_types"], is_gated)
        for (expert, name), keys in self._linears.items():
            if layout is None or name not in layout.linears or (expert is not None and (None, name) in self._linears):
                gate = {None: "", True: " with a gate", False: " without a gate"}[is_gated]
                raise ValueError(f"{next(iter(keys.values()))} fits no layout of experts{gate} that moe_ops knows")
        assert layout is not None
        self._layout = layout
        self.names = layout.linears
        self.is_fused = layout.is_fused
        self.is_interleaved = self.is_fused and (layout.is_interleaved if is_interleaved is None else is_interleaved)
        self.num_experts = self._count_experts(num_experts or first(config, *EXPERT_COUNTS))
        self._hidden_size = hidden_size or config.get("hidden_size")
        self._is_transposed = True if family_of(config).is_transposed else is_transposed  # None if nothing tells
        self._down_orders: dict[int, Tensor] = {}

    @functools.cached_property
    def keys(self) -> set[str]:
        return {key for keys in self._linears.values() for key in keys.values()}

    @property
    def other_keys(self) -> list[str]:
        """The experts' tensors that are no part of a linear."""
        keys = self.checkpoint.keys_under(self.prefix) if self.prefix.rpartition(".")[2] == PARENTS[0] else []
        return [key for key in keys if key not in self.keys]

    @property
    def is_packed_already(self) -> bool:
        """Whether `save_pretrained` wrote it from a model whose experts were `QuantizedWeight`s."""
        return any(is_packed(self._linears.get((None, name), {})) for name in self.names)

    def intermediate_order(self) -> Tensor | None:
        """[experts, intermediate]: the checkpoint's index of each unit, where `read` has folded an act-order."""
        if not self._down_orders:
            return None
        unchanged = torch.arange(len(next(iter(self._down_orders.values()))), device="cpu")
        return torch.stack([self._down_orders.get(expert, unchanged) for expert in range(self.num_experts)]).int()

    def check_dense(self, has_bias: bool) -> None:
        """Require unquantised linears with nothing missing and nothing more, for a loader that does not look."""
        for batch in self._batches(range(self.num_experts), "cpu", None):
            for stored in batch:
                stored.views("weight")
                extras = sorted(stored.keys.keys() - ({"weight", "bias"} if has_bias else {"weight"}))
                if extras:
                    raise ValueError(
                        f"the model has no use for {stored.keys[extras[0]]}, and there is no quantization_config"
                    )
        self.checkpoint.release()

    def read(
        self,
        ids: Sequence[int] | None = None,
        tensor_parallel: tuple[int, int] = (0, 1),
        *,
        interleaved: bool = False,
        needs_bias: bool = False,
        device: Device = "cpu",
    ) -> Weights:
        """The experts numbered `ids`, cut as `parallel.tensor_shard` would cut them.

        With `interleaved`, the gate and up rows of the result alternate, and otherwise they are its halves.
        """
        ids = range(self.num_experts) if ids is None else [int(expert) for expert in ids]
        if len(ids) == 0 or not all(0 <= expert < self.num_experts for expert in ids):
            raise ValueError(f"experts must name at least one of the {self.num_experts} experts, but is {list(ids)}")
        if torch.device(device).type == "meta":  # the format depends on the data
            weights = self.read(ids, tensor_parallel, interleaved=interleaved, needs_bias=needs_bias)
            return Weights(*(None if weight is None else weight.to(device) for weight in weights))  # type: ignore[arg-type]
        if self.is_packed_already:
            weights = self._read_packed(ids, tensor_parallel, needs_bias, device)
        else:
            weights = self._read_linears(ids, tensor_parallel, needs_bias, device)
        self.checkpoint.release()
        if self._layout.is_gated and interleaved != self.is_interleaved:
            return self._reorder_rows(weights, interleaved)
        return weights

    def _read_linears(
        self, ids: Sequence[int], tensor_parallel: tuple[int, int], needs_bias: bool, device: Device
    ) -> Weights:
        is_swapped = self.is_swapped(ids[0])
        limit = _CPU_BATCH_BYTES if torch.device(device).type == "cpu" else _GPU_BATCH_BYTES
        with _MAKING_VIEWS:
            unread = list(self._batches(ids, device, limit, is_swapped))
        batches = [[read_linear(stored, needs_bias) for stored in batch] for batch in unread]
        hidden, size = self._check_fit(batches[0])
        ups = iter(share_a_format([linear for batch in batches for linear in batch[:-1]], device))
        downs = share_a_format([batch[-1] for batch in batches], device)
        orders = [row for down in downs for row in ([None] * down.batch_size if down.order is None else down.order)]
        self._down_orders |= {expert: order for expert, order in zip(ids, orders, strict=True) if order is not None}
        share = shard_range(size, *tensor_parallel, str(common_format(downs)))
        w1_parts = [self._w1_parts([next(ups) for _ in self.names[:-1]], down, share) for down in downs]
        w1, w1_bias = stack(w1_parts, range(hidden), device)
        w2, w2_bias = stack([[Part(down, range(hidden))] for down in downs], share, device, keep_order=False)
        return Weights(w1, w2, w1_bias, None if tensor_parallel[0] else w2_bias)

    def _w1_parts(self, linears: list[Linear], down: Linear, share: range) -> list[Part]:
        """Rows follow the order in which w2 stores its inputs, so w2's act-order costs nothing when it runs."""
        rows: Index = share if down.order is None else down.order[:, share.start : share.stop]
        if not self.is_fused:
            return [Part(linear, rows) for linear in linears]
        size = down.shape[1]
        blocks: list[Index]
        if isinstance(rows, Tensor):
            blocks = (
                [torch.stack([2 * rows, 2 * rows + 1], 2).flatten(1)] if self.is_interleaved else [rows, rows + size]
            )
        elif self.is_interleaved:
            blocks = [range(2 * rows.start, 2 * rows.stop)]
        else:
            blocks = [rows, range(rows.start + size, rows.stop + size)]
        return [Part(linears[0], block) for block in blocks]

    def _reorder_rows(self, weights: Weights, interleaved: bool) -> Weights:
        """From halves to alternating rows, or back."""
        w1 = weights.w1
        if isinstance(w1, QuantizedWeight) and w1.perm is not None and w1.perm.shape[1] > 1:
            raise ValueError(
                f"gate and up under {self.prefix} differ in act-order, so their rows cannot be interleaved"
            )
        experts, count, _ = w1.shape
        rows = torch.arange(count, device="cpu").view((2, -1) if interleaved else (-1, 2)).T.flatten()
        bias = None if weights.w1_bias is None else weights.w1_bias[:, rows]
        return weights._replace(w1=take_rows(w1, rows.expand(experts, -1)), w1_bias=bias)

    def _read_packed(
        self, ids: Sequence[int], tensor_parallel: tuple[int, int], needs_bias: bool, device: Device
    ) -> Weights:
        weights: list[AnyWeight] = []
        biases = []
        for name in self.names:
            keys = self._linears.get((None, name), {})
            path = f"{self.prefix}.{name}"
            if is_packed(keys):
                self._parts_of(keys, "values", path, ids)  # it checks the number of experts
                weights.append(
                    read_packed(self.checkpoint, path, keys, None if ids == range(self.num_experts) else ids, device)
                )
            else:  # a dense projection beside a packed one lies as the model's module holds it
                dense = gather(self._parts_of(keys, "weight", path, ids), device)
                weights.append(dense.mT.contiguous() if self._is_transposed else dense)
            has_bias = needs_bias or "bias" in keys
            biases.append(gather(self._parts_of(keys, "bias", path, ids), device) if has_bias else None)
        whole = Weights(*weights, *biases)  # type: ignore[arg-type]
        return (
            whole if tensor_parallel == (0, 1) else Weights(*shard_layer(*whole, *tensor_parallel, self.is_interleaved))
        )

    def _parts_of(self, keys: dict[str, str], suffix: str, path: str, ids: Sequence[int]) -> list[Tensor]:
        """Each expert's part of a stack. A tensor that describes the whole stack goes to all."""
        if suffix not in keys:
            raise ValueError(f"{self.checkpoint.source} has no tensor {path}.{suffix}")
        tensor = self.checkpoint.tensor(keys[suffix])
        if tensor.numel() == 1 or (suffix, tensor.dim()) == ("weight_shape", 1):
            return [tensor] * len(ids)
        if len(tensor) != self.num_experts:
            raise ValueError(f"{keys[suffix]} must hold {self.num_experts} experts, but has shape {list(tensor.shape)}")
        return [tensor[expert] for expert in ids]

    def _entries(self, name: str, ids: Sequence[int]) -> Iterator[Entry]:
        stacked = self._linears.get((None, name))
        parts = {suffix: self._parts_of(stacked, suffix, name, ids) for suffix in stacked} if stacked else {}
        for index, expert in enumerate(ids):
            own = f"{self.prefix}.{expert}.{name}"
            if stacked or not self._ids:
                names = (f"{self.prefix}.{name}", own.replace("gate_up", "gate"), self.prefix)
                yield make_entry(
                    self.checkpoint, names, stacked or {}, {suffix: parts[suffix][index] for suffix in parts}
                )
            else:
                keys = self._linears.get((expert, name), {})
                names = (own, f"{self.prefix}.{name}.{expert}", self.prefix)
                yield make_entry(self.checkpoint, names, keys, {s: self.checkpoint.tensor(k) for s, k in keys.items()})

    def _batches(
        self, ids: Sequence[int], device: Device, limit: int | None, is_swapped: bool = False
    ) -> Iterator[list[Stored]]:
        """Runs of experts that are stored alike, of up to `limit` bytes a linear: for each, one `Stored` a name."""
        runs: list[list[tuple[Entry, ...]]] = []
        previous = None
        for expert in zip(*(self._entries(name, ids) for name in self.names), strict=True):
            signature = [(e.settings, {s: (t.dtype, t.shape) for s, t in e.tensors.items()}) for e in expert]
            size = sum(tensor.nbytes for tensor in expert[0].tensors.values())
            if signature != previous or (limit is not None and (len(runs[-1]) + 1) * size > limit):
                runs.append([])
            runs[-1].append(expert)
            previous = signature
        for run in runs:
            batch = []
            for name, entries in zip(self.names, zip(*run, strict=True), strict=True):
                is_stacked = (None, name) in self._linears
                has_halves = self.is_fused and name == self.names[0] and not self.is_interleaved
                batch.append(
                    Stored(self.checkpoint, entries, device, is_stacked, is_swapped and is_stacked, has_halves)
                )
            yield batch

    def _check_fit(self, linears: Sequence[Linear]) -> tuple[int, int]:
        """The hidden and the intermediate size."""
        up, down = linears[-2:]
        hidden, size = down.shape
        if up.shape != (size * (2 if self.is_fused else 1), hidden):
            raise ValueError(f"{up.name}, {list(up.shape)}, does not fit {down.name}, {list(down.shape)}")
        return hidden, size

    def is_swapped(self, expert: int = 0) -> bool:
        """Whether stacks are transposed. Where writers differ, it is the way in which the shapes of an expert fit."""
        if self._ids or self._layout.is_transposed is not None:
            return bool(self._layout.is_transposed)
        hidden_sizes = {}
        errors = []
        for is_swapped in (False, True):
            try:
                (batch,) = self._batches([expert], "cpu", None, is_swapped)
                hidden_sizes[is_swapped] = self._check_fit([read_linear(stored) for stored in batch])[0]
            except ValueError as error:
                errors.append(error)
        if not hidden_sizes:
            raise errors[0]
        fitting = [way for way, size in hidden_sizes.items() if len(hidden_sizes) == 1 or size == self._hidden_size]
        if len(fitting) == 1:
            return fitting[0]
        if self._is_transposed is None:
            raise ValueError(
                f"the stacks under {self.prefix} are square, so nothing tells their rows from their columns"
            )
        return self._is_transposed

    @functools.cached_property
    def _ids(self) -> set[int]:
        """Empty if the experts are stacked."""
        return {expert for expert, _ in self._linears if expert is not None}

    def _count_experts(self, declared: Any) -> int:
        if self._ids:
            count = max(self._ids) + 1
        else:
            shapes = [self.checkpoint.slice(key).get_shape() for key in sorted(self.keys)]
            if max(map(len, shapes)) < 3:
                raise ValueError(f"{self.prefix} holds one feed-forward network, not a stack of experts")
            count = max(shape[0] for shape in shapes if len(shape) > 2)
        if count > MAX_EXPERTS:
            raise ValueError(f"{self.prefix} has {count} experts, which is past the limit of {MAX_EXPERTS}")
        if isinstance(declared, int) and count > declared:
            raise ValueError(f"{self.prefix} has {count} experts, but config.json gives {declared}")
        return declared if isinstance(declared, int) else count


def _find_prefix(checkpoint: Checkpoint, prefix: str) -> str:
    for candidate in (f"{prefix}.experts", prefix, prefix.removesuffix(".experts")):
        if candidate in checkpoint.linears:
            return candidate
    known = find_layers(checkpoint)
    hint = f"it has some under {known[0]}" if known else "nor under any other prefix"
    raise ValueError(f"{checkpoint.source} has no experts under {prefix}: {hint}")
