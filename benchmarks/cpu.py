"""One MoE layer on the CPU, router included, alone or beside llama.cpp.

    python -m benchmarks.cpu
    pip install gguf llama-cpp-python    # which compiles for this CPU
    python -m benchmarks.cpu --llama

Four layers with weights of their own run in turn, so that no cache holds an expert. llama.cpp cannot run a single
layer, so it gets a model of four whose attention and vocabulary are next to nothing.
"""

import argparse
import contextlib
import copy
import functools
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import moe_ops
from moe_ops.backends import cpu
from moe_ops.cli import positive, timing
from moe_ops.cli.workload import Layer, Workload, parse_layer

DEPTH = 4
HEAD_SIZE = 32
VOCABULARY = 256
ROUNDS = 5
FORMATS = ["int4", "mxfp4", "nvfp4", "int8", "fp8", "bf16"]
LLAMA_TYPES = {"int4": ["Q4_0", "Q4_K"], "mxfp4": ["MXFP4"], "int8": ["Q8_0"], "bf16": ["BF16"]}

Step = Callable[[int], object]  # runs all the layers on that many new tokens


def our_step(layer: Layer, format: str, most_tokens: int) -> tuple[Step, float]:
    """Also gives the bytes of weights that one token reads in a layer."""
    workload = Workload(layer, format, "cpu")
    layers = []
    for index in range(DEPTH):
        w1, w2 = workload.copies[0] if index == 0 else copy.deepcopy(workload.copies[0])
        router = torch.randn(layer.experts, layer.hidden).div(layer.hidden**0.5).to(workload.dtype)
        layers.append(moe_ops.MoE(router, moe_ops.Experts(w1, w2, layer.activation), layer.top_k))
    inputs = torch.randn(4096 + most_tokens, layer.hidden).to(workload.dtype)

    def step(tokens: int) -> None:
        for module in layers:
            module(inputs.narrow(0, random.randrange(4096), tokens))

    return step, workload.nbytes * layer.top_k / layer.experts + router.nbytes


def write_gguf(path: Path, layer: Layer, type_name: str) -> None:
    import gguf

    kind = gguf.GGMLQuantizationType[type_name]

    def draw(rows: int, columns: int) -> Any:
        return (torch.randn(rows, columns) / columns**0.5).numpy()

    def draw_stack(rows: int, columns: int) -> Any:
        if type_name == "Q4_K":  # gguf cannot quantise to it, so blocks are random bytes behind two float16 scales
            blocks = torch.randint(256, (rows, columns // 256, 144), dtype=torch.uint8)
            blocks[..., :4] = (torch.tensor([1, 7.5]) / 170 / columns**0.5).half().view(torch.uint8)
            expert = blocks.flatten(1).numpy()
        else:
            expert = gguf.quantize(draw(rows, columns), kind)
        return expert[None].repeat(layer.experts, 0)

    file = gguf.GGUFWriter(path, "qwen3moe", use_temp_file=True)
    file.add_block_count(DEPTH)
    file.add_context_length(4096)
    file.add_embedding_length(layer.hidden)
    file.add_feed_forward_length(layer.intermediate)
    file.add_expert_feed_forward_length(layer.intermediate)
    file.add_expert_count(layer.experts)
    file.add_expert_used_count(layer.top_k)
    file.add_head_count(1)
    file.add_head_count_kv(1)
    file.add_key_length(HEAD_SIZE)
    file.add_value_length(HEAD_SIZE)
    file.add_layer_norm_rms_eps(1e-6)
    file.add_vocab_size(VOCABULARY)
    file.add_tokenizer_model("none")
    file.add_tensor("token_embd.weight", torch.randn(VOCABULARY, layer.hidden).numpy())
    file.add_tensor("output.weight", draw(VOCABULARY, layer.hidden).astype("float16"))
    file.add_tensor("output_norm.weight", torch.ones(layer.hidden).numpy())
    for block in range(DEPTH):
        for name in ("attn", "ffn", "attn_q", "attn_k"):
            width = HEAD_SIZE if "_" in name else layer.hidden
            file.add_tensor(f"blk.{block}.{name}_norm.weight", torch.ones(width).numpy())
        for name in ("q", "k", "v", "output"):
            shape = (layer.hidden, HEAD_SIZE) if name == "output" else (HEAD_SIZE, layer.hidden)
            file.add_tensor(f"blk.{block}.attn_{name}.weight", (draw(*shape) / 10).astype("float16"))
        file.add_tensor(f"blk.{block}.ffn_gate_inp.weight", draw(layer.experts, layer.hidden))
        for name in ("gate", "up", "down"):
            shape = (layer.hidden, layer.intermediate) if name == "down" else (layer.intermediate, layer.hidden)
            file.add_tensor(f"blk.{block}.ffn_{name}_exps.weight", draw_stack(*shape), raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


@functools.cache  # llama.cpp keeps only the callback's address
def silent_log() -> Any:
    import llama_cpp as llama

    return llama.llama_log_callback(lambda *_: None)


@contextlib.contextmanager
def llama_step(layer: Layer, type_name: str, most_tokens: int) -> Iterator[Step]:
    import llama_cpp as llama

    llama.llama_log_set(silent_log(), None)
    llama.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write_gguf(path, layer, type_name)
        settings = llama.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.n_ctx = settings.n_batch = settings.n_ubatch = max(256, most_tokens)
        settings.embeddings = True  # without it, the last layer computes only the last token
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        context = llama.llama_init_from_model(model, settings) if model else None
        if not context:
            raise RuntimeError(f"llama.cpp cannot load {layer.name} in {type_name}")

        def step(tokens: int) -> None:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
            words = (llama.llama_token * tokens)(*random.choices(range(VOCABULARY), k=tokens))
            if llama.llama_decode(context, llama.llama_batch_get_one(words, tokens)):
                raise RuntimeError("llama.cpp failed to decode")

        try:
            yield step
        finally:
            llama.llama_free(context)
            llama.llama_model_free(model)


def time_us(step: Step, tokens: int) -> list[float]:
    """A layer's time in each of a few steps."""
    times = []
    for _ in range(max(16 // tokens, 1)):
        began = time.perf_counter()
        step(tokens)
        times.append((time.perf_counter() - began) * 1e6 / DEPTH)
    return times


def median_us(steps: list[Step], tokens: int) -> list[float]:
    """The sides take turns, so that a busy spell of the machine slows them all."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(ROUNDS):
        for step, of_step in zip(steps, times, strict=True):
            of_step += time_us(step, tokens)
    return [statistics.median(of_step) for of_step in times]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", nargs="+", default=["qwen3-30b", "granite-1b"])
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=positive, default=[1, 16, 512])
    parser.add_argument("--llama", action="store_true", help="also time llama.cpp, in its best type of the same width")
    options = parser.parse_args()
    bandwidth = timing.read_bandwidth()
    print(f"{cpu.unavailable() or cpu.describe_machine()}. PyTorch reads memory at {bandwidth / 1e9:.0f} GB/s")
    print(f"{'layer':12}{'format':8}{'tokens':>7}{'us':>10}{'of bandwidth':>14}{'llama.cpp us':>14}{'speed-up':>10}")
    ratios = []
    for layer, format in itertools.product(map(parse_layer, options.layers), options.formats):
        with contextlib.ExitStack() as stack:
            ours, token_bytes = our_step(layer, format, max(options.tokens))
            types = LLAMA_TYPES.get(format, []) if options.llama else []
            theirs = [stack.enter_context(llama_step(layer, name, max(options.tokens))) for name in types]
            for tokens in options.tokens:
                us, *others = median_us([ours, *theirs], tokens)
                share = f"{token_bytes / us * 1e6 / bandwidth:.0%}" if tokens == 1 else ""
                line = f"{layer.name:12}{format:8}{tokens:7}{us:10.0f}{share:>14}"
                if others:
                    ratios.append(min(others) / us)
                    line += f"{min(others):14.0f}{ratios[-1]:10.2f}"
                print(line, flush=True)
            del ours
    if ratios:
        print(f"Speed-up: geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
