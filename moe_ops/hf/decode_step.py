"""One decode step of a model as a CUDA graph, and the tests of whether a replay would do what the model does."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig

from .attention import use_decode_attention
from .layout import find_experts
from .modules import SCALARS, has_global_hooks, is_observed, stand_in
from .static_cache import CACHE, StaticMemory, length_of

# What nn.Module keeps, and what generate() notes on the model as it runs.
_BOOKKEEPING = {*vars(nn.Module()), "_previous_max_cache_length", "_output_capturing_hooks_installed"} - {"training"}


class NotCapturable(Exception):
    """A replay would differ from the model's own step. The message says how."""


def fingerprint(model: nn.Module) -> list[Any]:
    """All that a graph fixes: the module tree, its settings, and where its tensors lie. Their values may change."""
    facts: list[Any] = [torch.backends.cuda.matmul.fp32_precision]
    configs = {}
    for module in model.modules():
        facts.append(type(module))
        for name, value in (*vars(module).items(), *module._parameters.items(), *module._buffers.items()):
            if isinstance(value, PreTrainedConfig):
                configs[id(value)] = value
            elif name not in _BOOKKEEPING and (fact := _describe(value)) is not None:
                facts.append((name, fact))
    return facts + [_describe(vars(config)) for config in configs.values()]


def _describe(value: Any) -> Any:
    if isinstance(value, SCALARS):
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    if isinstance(value, dict):
        return [(key, _describe(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set):
        return [_describe(item) for item in value]
    return None


def check_model(model: Any, device: torch.device) -> None:
    if has_global_hooks() or any(is_observed(module) for module in model.modules() if module is not model):
        raise NotCapturable("a module has hooks, which a replay would not call")
    cached = [module for module in find_experts(model).values() if "cached" in module._modules]
    on_host = {parameter for module in cached for parameter in module.parameters()}  # kernels read them from there
    if any(type(p) is not nn.Parameter or p.device != device for p in model.parameters() if p not in on_host):
        raise NotCapturable(f"not all of the parameters are plain tensors on {device}")
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    if attention not in ("eager", "sdpa", "flex_attention") and "flash" not in attention:
        raise NotCapturable(f"the attention implementation {attention!r} may compute something of its own")
    if model.config.is_encoder_decoder:
        raise NotCapturable("the model has an encoder")


class _RefuseHostWork(TorchDispatchMode):
    """Finds what a graph cannot hold before capturing, since a failed capture can leave CUDA's state damaged."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if func in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        if waits:
            raise NotCapturable(f"the step waits for the device in {func}")
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__:
            raise NotCapturable(f"the step draws random numbers in {func}, and warming up would shift the sampler's")
        result = func(*args, **kwargs or {})
        if func.namespace != "aten":
            return result
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, Tensor)]
        is_copy = func in (aten._to_copy.default, aten.copy_.default)
        devices = {t.device for t in tensors if t.ndim or is_copy}
        is_upload = func is aten.lift_fresh.default and result.is_cuda
        if is_upload or len(devices) > 1:
            raise NotCapturable(f"the step copies between the host and {self.device} in {func}")
        return result


def _forward(model: Any, inputs: dict[str, Any], cache: Any) -> Any:
    return model.forward(**inputs, **{CACHE: cache})


class DecodeStep:
    """`model(**inputs, past_key_values=cache)` for inputs of these shapes, and sequences of up to `capacity`."""

    @torch.inference_mode(False)  # so that the step also serves later calls outside it
    @torch.no_grad()
    def __init__(self, model: Any, inputs: dict[str, Any], cache: Any, capacity: int, compile: bool) -> None:
        device = inputs["input_ids"].device
        self.capacity = capacity
        self.memory = StaticMemory(cache, capacity, device)
        self.inputs = {name: value.clone() if isinstance(value, Tensor) else value for name, value in inputs.items()}
        mask = torch.ones(len(inputs["input_ids"]), capacity, dtype=torch.bool, device=device)
        torch._dynamo.maybe_mark_dynamic(mask, 1)
        self.inputs["attention_mask"] = mask

        model = stand_in(model)
        vars(model).pop("forward", None)
        use_decode_attention(model)
        self._load(inputs, cache)
        self._check(model, device)
        forward = torch.compile(_forward) if compile else _forward
        self.replay, self.outputs = record(lambda: forward(model, self.inputs, self.memory.for_step()), device)

    def __call__(self, inputs: dict[str, Any], cache: Any) -> Any:
        length = self._load(inputs, cache)
        self.replay()
        # From here on the host works while the GPU does.
        self.memory.lend(cache, length + 1)
        outputs = {name: value.clone() for name, value in self.outputs.items() if name != CACHE}
        return type(self.outputs)(**outputs, **{CACHE: cache})

    def clear(self) -> None:
        """Forget earlier sequences. A NaN of theirs would pass through a mask that multiplies by zero."""
        torch._foreach_zero_(self.memory.tensors())

    def _load(self, inputs: dict[str, Any], cache: Any) -> int:
        length = length_of(cache)
        self.memory.load(cache, length)
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                target = self.inputs[name]
                (target[:, : length + 1] if name == "attention_mask" else target).copy_(value)
        return length

    def _check(self, model: nn.Module, device: torch.device) -> None:
        before = fingerprint(model), _describe(self.memory.tensors())
        with _RefuseHostWork(device):
            outputs = _forward(model, self.inputs, self.memory.for_step())
        if (fingerprint(model), _describe(self.memory.tensors())) != before:
            raise NotCapturable("the step keeps state in Python")
        for name, value in outputs.items():
            if name != CACHE and not isinstance(value, Tensor):
                raise NotCapturable(f"the step also returns {name}")


def record(step: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    """A function that replays `step`, and the outputs that each replay overwrites."""
    graph = torch.cuda.CUDAGraph()
    collects = gc.isenabled()
    with torch.cuda.device(device):
        stream = _capture_streams.setdefault(device, torch.cuda.Stream())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # compiles, and gives cuBLAS its workspace for this stream
        gc.disable()  # collecting an older graph would end this capture
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = step()
        finally:
            if collects:
                gc.enable()
    return graph.replay, outputs


_capture_streams: dict[torch.device, torch.cuda.Stream] = {}  # cuBLAS keeps a workspace for every stream that it meets
