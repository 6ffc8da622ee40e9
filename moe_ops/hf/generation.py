"""`capture`: generate() replays its decode steps as a CUDA graph.

Eager transformers spends over a millisecond of host time on a layer whose kernels take a tenth of that. The generation
loop, the prefill and the cache stay transformers' own. For the length of a generate() call we take the place of the
model's `forward`, and answer the calls that add one token to each sequence.
"""

import functools
import logging
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from .blocks import fuse_blocks
from .decode_step import DecodeStep, NotCapturable, check_model, fingerprint
from .modules import SCALARS
from .norms import fuse_norms
from .static_cache import CACHE, can_mirror, length_of

MIN_CAPACITY = 1024  # in positions. It doubles as a sequence grows, and each time the step is captured again
logger = logging.getLogger(__name__)


def capture(model: Any, compile: bool = False) -> Any:
    """Make `model.generate()` replay its decode steps as a CUDA graph, and return `model`.

    The first step of a call captures the graph, unless the last one still fits. With `compile`, the step goes through
    `torch.compile` first. Whatever cannot be captured runs as before.
    """
    base = getattr(model, "_orig_mod", model)  # torch.compile's and PEFT's wrappers pass generate() on
    base = base.get_base_model() if hasattr(base, "get_base_model") else base
    if not isinstance(base, GenerationMixin):
        raise TypeError(f"model must be a transformers model that can generate, but is a {type(model).__name__}")
    current = vars(base).get("generate")
    if not isinstance(current, _Generate):
        vars(base)["generate"] = _Generate(base, compile, current)
    elif current.compile != compile:
        vars(base)["generate"] = _Generate(base, compile, current.own_generate)
    return model


def can_replay_on(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


class _Generate:
    """The model's generate(). It keeps one step between calls, so that memory is held for one batch at most."""

    def __init__(self, model: Any, compile: bool, own_generate: Any) -> None:
        self.model = model
        self.compile = compile
        self.own_generate = own_generate
        self.has_fused = False
        self.lock = threading.Lock()
        self.step: DecodeStep | None = None
        self.key: Any = None  # what `step` was made for, or what could not be captured

    def __reduce__(self) -> Any:
        return _Generate, (self.model, self.compile, self.own_generate)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        generate = self.own_generate or functools.partial(type(model).generate, model)
        # The step serves one call at a time. Other threads, and calls from inside this one, run eagerly.
        if not self.lock.acquire(blocking=False):
            return generate(*args, **kwargs)
        try:
            if not can_replay_on(model.device) or "forward" in vars(model):
                self.step = self.key = None
                return generate(*args, **kwargs)
            if not self.has_fused:  # a model from transformers' own loader has not been through `prepare`
                fuse_norms(model)
                fuse_blocks(model)
                self.has_fused = True
            forward = vars(model)["forward"] = _Forward(self)
            try:
                return generate(*args, **kwargs)
            finally:
                del vars(model)["forward"]
                forward.release()
        finally:
            self.lock.release()

    def step_for(self, key: Any, inputs: dict[str, Any], cache: Any) -> DecodeStep | None:
        length = length_of(cache)
        if key == self.key and (self.step is None or length < self.step.capacity):
            return self.step
        self.step = self.key = None
        try:
            capacity = max(MIN_CAPACITY, 1 << length.bit_length())
            self.step = DecodeStep(self.model, inputs, cache, capacity, self.compile)
        except torch.OutOfMemoryError:
            logger.warning("generate() runs without a CUDA graph: there is no memory for its static cache")
            return None
        except Exception as error:  # the model's code is arbitrary, and only our copies of its state were touched
            logger.warning(
                "generate() runs without a CUDA graph: %s", error, exc_info=logger.isEnabledFor(logging.DEBUG)
            )
        self.key = key
        return self.step


class _Forward:
    """The model's forward during one generate() call. It follows the first cache that it sees on this thread."""

    def __init__(self, owner: _Generate) -> None:
        self.owner = owner
        self.__wrapped__ = owner.model.forward  # generate() reads its signature
        self.thread = threading.get_ident()
        self.cache: Any = None  # a weak reference: a cache that nobody keeps needs no copy at the end
        self.step: DecodeStep | None = None
        self.shapes: Any = None
        self.is_declined = False

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if torch.compiler.is_compiling() or args or threading.get_ident() != self.thread:
            return self.__wrapped__(*args, **inputs)
        cache = inputs.get(CACHE)
        others = {name: value for name, value in inputs.items() if name != CACHE}
        if cache is not None and self.cache is None:
            self.cache = weakref.ref(cache)
        elif cache is not None and cache is self.cache() and not self.is_declined and self._prepare(others, cache):
            return self.step(others, cache)  # type: ignore[misc]
        return self.__wrapped__(**inputs)

    def _prepare(self, inputs: dict[str, Any], cache: Any) -> bool:
        """Whether `self.step` serves this call. The model is looked at once, after its prefill."""
        shapes = _shapes(inputs, cache)
        if shapes is None:
            return False
        if self.step is not None and shapes == self.shapes and length_of(cache) < self.step.capacity:
            return True
        model = self.owner.model
        self.release()
        self.step = None
        try:
            check_model(model, inputs["input_ids"].device)
        except NotCapturable as error:
            logger.warning("generate() runs without a CUDA graph: %s", error)
        else:
            self.step = self.owner.step_for((shapes, fingerprint(model)), inputs, cache)
        self.shapes = shapes
        self.is_declined = self.step is None
        if self.step is not None:
            self.step.clear()
        return self.step is not None

    def release(self) -> None:
        if self.step is not None and (cache := self.cache()) is not None:
            self.step.memory.release(cache)


def _shapes(inputs: dict[str, Any], cache: Any) -> list[Any] | None:
    """What a graph fixes of a call, or None unless the call adds one token to each sequence and wants only logits."""
    ids = inputs.get("input_ids")
    if ids is None or ids.shape[1:] != (1,) or not inputs.get("return_dict") or not can_mirror(cache):
        return None
    if torch.is_grad_enabled() or torch.is_autocast_enabled(ids.device.type):
        return None
    shapes: list[Any] = []
    for name, value in inputs.items():
        if name == "attention_mask" and isinstance(value, Tensor):
            if value.shape != (len(ids), length_of(cache) + 1):
                return None
            shapes.append(name)
        elif isinstance(value, Tensor) and value.shape[-1:] == (1,):
            shapes.append((name, value.shape, value.dtype, value.device))
        elif isinstance(value, SCALARS) and not (name.startswith("output_") and value):
            shapes.append((name, value))
        else:
            return None
    return shapes
