"""Reads packed weights into a model's modules, a layer at a time, on the devices that transformers chose for them.

While transformers loads the rest, each such module is a `Vacancy`: its weights are gone, and a parameter named `room`
stands in for them, which a device map weighs and places.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils import logging

from .. import quant
from ..checkpoints import Layer, OtherLinear
from ..checkpoints.layer import Weights
from ..quant import QuantizedWeight
from ..quant.rounding import has_free_global_scale, named_format
from ..quant.slicing import AnyWeight, join_experts
from .layout import projections
from .linear import PackedLinear
from .matching import check_shape

ROOM = "room"
_GPU_READERS = 3  # one copies from the files while another repacks; each holds a layer on the GPU
_QUANTIZE_BATCH_WEIGHTS = 1 << 27  # dense weights that are held at a time


class Vacancy:
    """A module whose weights we read. `read` may run on any thread, and `install` then takes what it returned."""

    def __init__(self, name: str, module: Any, weight_names: Sequence[str]) -> None:
        self.name = name
        self.module = module
        for weight_name in weight_names:
            if hasattr(module, weight_name):
                delattr(module, weight_name)
                setattr(module, weight_name, torch.empty(0))  # a few models initialise these from the parent
        module.register_parameter(ROOM, nn.Parameter(torch.empty(1, dtype=torch.uint8), requires_grad=False))
        module._is_hf_initialized = True

    @property
    def offload_hook(self) -> Any:
        """accelerate's hook, if the device map keeps this module away from the device that runs it."""
        hook = getattr(self.module, "_hf_hook", None)
        return hook if getattr(hook, "offload", False) else None

    @property
    def device(self) -> torch.device:
        """Where the module runs."""
        hook = self.offload_hook
        return getattr(self.module, ROOM).device if hook is None else torch.device(hook.execution_device)

    @functools.cached_property
    def nbytes(self) -> int:
        """What the weights will take once they are packed."""
        return self._measure()

    @property
    def device_nbytes(self) -> int:
        """What a device map must find room for."""
        return self.nbytes

    def _measure(self) -> int:
        raise NotImplementedError

    def read(self, device: torch.device) -> Any:
        raise NotImplementedError

    def install(self, model: nn.Module, weights: Any, shapes: Mapping[str, Any]) -> nn.Module:
        raise NotImplementedError


class ExpertsVacancy(Vacancy):
    def __init__(self, name: str, module: Any, layer: Layer, quantize: str | None, dtype: torch.dtype) -> None:
        self._weights_per_expert = sum(getattr(module, projection)[0].numel() for projection in projections(module))
        super().__init__(name, module, [p + ending for p in projections(module) for ending in ("", "_bias")])
        self._layer = layer
        self._quantize = quantize
        self._dtype = dtype

    def read(self, device: torch.device) -> Weights:
        if self._quantize is None:
            return self._read(None, device)
        count = self._layer.num_experts
        step = max(1, _QUANTIZE_BATCH_WEIGHTS // self._weights_per_expert)
        batches = [self._read_rounded(range(count)[start : start + step], device) for start in range(0, count, step)]
        return batches[0] if len(batches) == 1 else Weights(*map(_join, zip(*batches, strict=True)))

    def install(self, model: nn.Module, weights: Weights, shapes: Mapping[str, Any]) -> nn.Module:
        module = self.module
        delattr(module, ROOM)
        module.has_bias = weights.w1_bias is not None or weights.w2_bias is not None
        for projection, weight, bias in zip(projections(module), weights[:2], weights[2:], strict=True):
            experts, rows, columns = weight.shape
            held = (experts, columns, rows) if module.is_transposed else (experts, rows, columns)
            check_shape(f"{self.name}.{projection}", held, shapes)
            if isinstance(weight, Tensor):
                weight = nn.Parameter((weight.mT if module.is_transposed else weight).to(self._dtype).contiguous())
            setattr(module, projection, weight)
            setattr(module, f"{projection}_bias", None if bias is None else nn.Parameter(bias.to(self._dtype), False))
        module.was_saved_packed = self._layer.is_packed_already
        if (order := self._layer.intermediate_order()) is not None:  # for adapters, which are in the checkpoint's order
            module.register_buffer("intermediate_order", order.to(weights.w2.device), persistent=False)
        return module

    def _read(self, ids: Sequence[int] | None, device: torch.device | str) -> Weights:
        interleaved = not self.module.is_concatenated
        return self._layer.read(ids, interleaved=interleaved, needs_bias=self.module.has_bias, device=device)

    def _read_rounded(self, ids: Sequence[int], device: torch.device | str) -> Weights:
        weights: Any = self._read(ids, device)
        assert self._quantize is not None
        # Trained models have dead rows. With global scales of their own, those could not be exported.
        per_tensor = has_free_global_scale(named_format(self._quantize))
        w1, w2 = (quant.quantize(weight, self._quantize, per_tensor=per_tensor) for weight in weights[:2])
        return weights._replace(w1=w1, w2=w2)

    def _measure(self) -> int:
        weights = self._read([0], "cpu") if self._quantize is None else self._read_rounded([0], "meta")
        return self._layer.num_experts * sum(_nbytes(weight, self._dtype) for weight in weights if weight is not None)


class LinearVacancy(Vacancy):
    def __init__(self, name: str, module: nn.Linear, linear: OtherLinear) -> None:
        super().__init__(name, module, ["weight"])
        self._linear = linear

    def read(self, device: torch.device) -> AnyWeight:
        return self._linear.read(device)

    def install(self, model: nn.Module, weights: QuantizedWeight, shapes: Mapping[str, Any]) -> nn.Module:
        check_shape(f"{self.name}.weight", weights.shape[1:], shapes)
        bias = self.module.bias
        if bias is not None and self.offload_hook is not None:
            bias = nn.Parameter(self.offload_hook.weights_map["bias"].to(weights.device, bias.dtype))
        linear = PackedLinear(weights, bias).train(self.module.training)
        model.set_submodule(self.name, linear)
        return linear

    def _measure(self) -> int:
        return sum(self._linear.checkpoint.tensor(key).nbytes for key in self._linear.keys.values())


def fill(model: nn.Module, vacancies: Sequence[Vacancy], shapes: Mapping[str, Any]) -> None:
    devices = [vacancy.device for vacancy in vacancies]
    jobs = [functools.partial(_read_on, vacancy, device) for vacancy, device in zip(vacancies, devices, strict=True)]
    readers = _GPU_READERS if any(device.type == "cuda" for device in devices) else 0
    with contextlib.closing(_run_ahead(jobs, readers)) as results:
        for vacancy in logging.tqdm(vacancies, desc="Loading packed weights"):
            hook = getattr(vacancy.module, "_hf_hook", None)
            module = vacancy.install(model, next(results), shapes)
            if hook is not None:
                _dispatch(model, vacancy.name, module, hook)
    for device in {device for device in devices if device.type == "cuda"}:
        torch.cuda.synchronize(device)  # the readers' stream need not be the caller's


def _read_on(vacancy: Vacancy, device: torch.device) -> Any:
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        return vacancy.read(device)


def _run_ahead(jobs: Sequence[Callable[[], Any]], threads: int) -> Generator[Any, None, None]:
    """Each job's result, in order. No more than `threads` jobs run ahead of the caller."""
    if not threads:
        yield from (job() for job in jobs)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: collections.deque[Future[Any]] = collections.deque()
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) == threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _dispatch(model: Any, name: str, module: nn.Module, hook: Any) -> None:
    """Do for a filled module what accelerate did for the empty one. Packed weights are offloaded like parameters."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    device = hook.execution_device
    if not hook.offload:
        add_hook_to_module(module, AlignDevicesHook(device))
        return
    places = [key for key in model.hf_device_map if f"{name}.".startswith(f"{key}.") or not key]
    is_on_disk = model.hf_device_map[max(places, key=len)] == "disk"
    folder = hook.weights_map.dataset.save_folder
    if is_on_disk and folder is None:
        raise ValueError(f"the device map sends {name} to disk, so offload_folder must be given for its packed weights")
    holders = {f"{name}.{key}": child for key, child in module.named_children() if isinstance(child, QuantizedWeight)}
    for path, holder in (holders | {name: module}).items():
        own = (*holder.named_parameters(recurse=False), *holder.named_buffers(recurse=False))
        tensors = {key: tensor.detach().cpu() for key, tensor in own}
        if is_on_disk and tensors:
            file = Path(folder) / f"{path}.packed.safetensors"
            save_file(tensors, file)
            tensors = load_file(file)  # mapped, so its pages are read when they are used
        add_hook_to_module(holder, AlignDevicesHook(device, offload=True, weights_map=tensors, offload_buffers=True))


def _nbytes(weight: AnyWeight, dtype: torch.dtype) -> int:
    return weight.numel() * dtype.itemsize if isinstance(weight, Tensor) else weight.nbytes


def _join(batches: Sequence[Any]) -> Any:
    """Weights or biases of several batches of experts, as one."""
    head = batches[0]
    if not isinstance(head, QuantizedWeight):
        return None if head is None else torch.cat(list(batches))
    tensors = join_experts((dict(batch.named_buffers()) for batch in batches), sum(batch.shape[0] for batch in batches))
    return QuantizedWeight(head.format, head.columns, **tensors)
