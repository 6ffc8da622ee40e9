"""Seeded random layers on every back end. `--cases 2000` draws more, and a failure prints the layer that it drew."""

import math
import random

import gradient_oracle
import pytest
import torch
from magnitudes import exact_in_8_bits, rescale, with_scale_bytes_raised
from reference import ACTIVATIONS, BF16, FAST_FORMATS, FORMATS, FP16, FP32, TOLERANCES, make_case

from moe_ops.contract import BACKENDS, parse_format

# A recipe costs Triton seconds of compiling on a GPU, so there a test's cases share one and differ in all else.
CASES_IN_A_TEST = {"test_random_layers": 25, "test_random_gradients": 100}
GRADIENT_CASES = 4  # that are drawn for each such test
SAMPLED_ROWS = 16


def pytest_generate_tests(metafunc):
    step = CASES_IN_A_TEST[metafunc.function.__name__]
    end = metafunc.config.getoption("cases")
    metafunc.parametrize("seeds", [range(start, min(start + step, end)) for start in range(0, end, step)], ids=str)


def draw_format(rng, is_fast):
    format = rng.choice(FAST_FORMATS if is_fast else FORMATS)
    has_group_scales = format.startswith("int") and "-g" in format
    return format + rng.choice(["", "+signed", "+signed+bf16", "+fp16"]) if has_group_scales else format


def draw_recipe(rng, is_small, is_fast):
    """What Triton compiles a kernel for. The fast recipes are within reach of the CUDA kernels."""
    step = 32 if is_fast else rng.choice([1, 8])
    longest = 160 if is_small else rng.choice([1200, 1200, 4200])
    recipe = {
        "format": draw_format(rng, is_fast),
        "dtype": rng.choice([BF16, FP16] if is_fast else [BF16, FP16, FP32]),
        "activation": rng.choice(ACTIVATIONS),
        "hidden": rng.randrange(step, longest + 1, step),
        "intermediate": rng.randrange(step, min(longest, 1200) // 2 + 1, step),
        "experts": rng.choice([1, 2, 3, 5] if is_small else [1, 2, 3, 8, 13, 32, 61]),
        "top_k": rng.choice([1, 2, 3] if is_small else [1, 2, 3, 4, 6, 8]),
        "bias": rng.random() < 0.5,
        "apply_router_weight_on_input": rng.random() < 0.2,
        "may_decline": not is_fast,
    }
    if recipe["activation"] != "relu2":
        recipe["interleaved"] = rng.random() < 0.3
    if not is_fast and rng.random() < 0.3:
        recipe["w2_format"] = draw_format(rng, is_fast)
    if quantises_activations(recipe["format"]) and rng.random() < 0.4:
        recipe["w2_format"] = "dense"  # whose exact inputs leave the first GEMM's sums in plain view
    forms = {
        "ids": rng.choice([torch.int32, torch.int64]),
        "weights": rng.choice([FP32, FP32, BF16, FP16]),
        "is_mapped": rng.random() < 0.3,
        "padding": 0 if is_fast else rng.choice([0, 1, 8]),
        "is_transposed": not is_fast and rng.random() < 0.3,
    }
    return recipe, forms


def quantises_activations(format):
    return bool(parse_format(format.split("+")[0]).activations)


def draw_tokens(rng, recipe, on_gpu):
    if on_gpu and recipe["experts"] <= 8 and rng.random() < 0.2:  # enough for the tallest tiles, and for clusters
        return rng.randrange(1024, 2048) * recipe["experts"] // recipe["top_k"]
    return round(2 ** rng.uniform(0, 10 if on_gpu else 4))


def with_random_routing(case, rng, forms):
    """Crowded and idle experts, skipped slots and perhaps a map."""
    experts, device = case.w1.shape[0], case.x.device
    known = experts + 3 * forms["is_mapped"]
    if forms["is_mapped"]:
        expert_map = [] if rng.random() < 0.05 else rng.sample([*range(experts), -1, -1, -1], known)
        case = case.replace(expert_map=torch.tensor(expert_map, dtype=forms["ids"], device=device))
    skew, idle_share = rng.choice([0, 1, 4]), rng.choice([0, 0, 0.7])
    popularity = [0 if rng.random() < idle_share else rng.expovariate(1) ** skew for _ in range(known)]
    popularity[rng.randrange(known)] += 0.01
    popularity += [rng.choice([0, 0.1]) * sum(popularity)] * 3
    ids = rng.choices([*range(known), -1, known, 2**31 - 1], popularity, k=case.ids.numel())
    ids = torch.tensor(ids, dtype=forms["ids"], device=device).view(case.ids.shape)
    return case.replace(ids=ids, weights=case.weights.to(forms["weights"]))


def laid_out(case, forms):
    def view(tensor):
        if forms["is_transposed"]:
            return tensor.mT.contiguous().mT
        return torch.nn.functional.pad(tensor, (forms["padding"], 0))[..., forms["padding"] :]

    tensors = {name: getattr(case, name) for name in ("x", "w1", "w2", "weights", "ids")}
    return case.replace(**{name: view(t) for name, t in tensors.items() if isinstance(t, torch.Tensor)})


def draw_exponents(rng, least, most):
    """For the groups of a row in turn: all alike, a few outliers, or all different."""
    count = rng.choice([1, 3, 7])
    return [0] * rng.choice([0, 0, 9]) + [rng.randint(least, most) for _ in range(count)]


def draw_layer(backend, seed, shared_seed):
    """The layer to run, and an ordinary one that has the same result."""
    on_gpu = backend.device == "cuda"
    rng = random.Random(f"case {seed}")
    shared = random.Random(shared_seed) if on_gpu else rng
    is_fast = shared.random() < 0.75
    recipe, forms = draw_recipe(rng if is_fast and backend.is_cuda_kernel else shared, not on_gpu, is_fast)
    recipe["tokens"] = draw_tokens(rng, recipe, on_gpu)
    recipe["chunk_size"] = rng.choice([8192, 8192, 16384, recipe["tokens"] // 3 + 1])
    regime = rng.choice(["ordinary", "positive", "extreme", "extreme"])
    is_exact = quantises_activations(recipe["format"]) and recipe.get("w2_format") == "dense"
    if regime == "positive":
        recipe.setdefault("w2_format", recipe["format"])
        recipe["format"] += "+positive"
    print(seed, regime, recipe, forms)

    case = with_random_routing(make_case(backend, seed=seed, **recipe), rng, forms)
    if regime == "positive":
        case = case.replace(x=case.x.abs())
    if is_exact:
        case = exact_in_8_bits(case)
    twin = case
    if regime == "extreme":
        least, most = (-12, 18) if recipe["dtype"] == FP16 else (-60, 60)
        # Other types for the router's weights or the bias would be other kernels to Triton.
        keeps_types = forms["weights"] == FP32 and not recipe["bias"]
        w2_exponent = rng.randint(-40, 40) if keeps_types or backend.is_cuda_kernel else 0
        exponents = draw_exponents(rng, least, most)
        print(exponents, w2_exponent)
        case, twin, _ = rescale(case, exponents, w2_exponent)
    elif recipe["format"] == "mxfp4":
        case = case.replace(w1=with_scale_bytes_raised(case.w1, rng.choice([1, 2, 9, 90, -90])))
    if rng.random() < 0.2:
        place = rng.randrange(recipe["tokens"]), rng.randrange(recipe["hidden"])
        case.x[place] = twin.x[place] = rng.choice([math.nan, math.inf, -math.inf])
    return laid_out(case, forms), twin


def dirty_the_allocator(device):
    if device == "cuda":
        torch.full((1 << 25,), math.nan, dtype=FP16, device=device)


def test_random_layers(backend, seeds):
    for seed in seeds:
        case, twin = draw_layer(backend, seed, seeds.start)
        dirty_the_allocator(backend.device)
        got = case.run()
        expected, sizes = twin.expected()

        is_spoilt = ~expected.isfinite().all(1)
        assert not got[is_spoilt].isfinite().all(1).any(), "a NaN or an infinity was lost"
        rows = twin.x.isfinite().all(1).nonzero().flatten()
        # Every row as a whole, but elements only in a sample: among millions, noise alone would pass any tight bound.
        errors = (got[rows] - expected[rows]).norm(dim=1)
        bounds = twin.tolerance() * (sizes[rows] + expected[rows].abs()).norm(dim=1) + torch.finfo(got.dtype).tiny
        assert (errors <= bounds).all(), f"rows {rows[~(errors <= bounds)].tolist()[:20]} are off"
        if rows := rows.tolist():
            sample = random.Random(seed).sample(rows, min(len(rows), SAMPLED_ROWS))
            twin.check(got, sorted({rows[-1], *sample}))


def test_random_gradients(backend, seeds):
    if not BACKENDS[backend.name].saves_preactivations:
        pytest.skip("it cannot serve a call that needs gradients")
    on_gpu = backend.device == "cuda"
    shared = random.Random(f"gradients {seeds.start}")
    for seed in seeds[:GRADIENT_CASES]:
        if seed == seeds.start or not on_gpu:
            recipe, forms = draw_recipe(shared, not on_gpu, is_fast=True)
            # Gradients take the rounding of activations for exact, and a clamp's derivative jumps.
            format = shared.choice(["dense", recipe["format"]])
            recipe |= {"format": "dense" if quantises_activations(format) else format, "swiglu_limit": 100.0}
            tokens = draw_tokens(shared, recipe, on_gpu) + 8
        rng = random.Random(f"gradient {seed}")
        recipe["tokens"] = tokens + rng.randrange(tokens // 8 + 1)
        print(seed, recipe, forms)
        case = twin = with_random_routing(make_case(backend, seed=seed, **recipe), rng, forms)
        names, factors = None, 1
        if recipe["format"] != "dense":
            exponents = draw_exponents(rng, *((-6, 10) if recipe["dtype"] == FP16 else (-50, 50)))
            case, twin, factors = rescale(case, exponents)
            names = ["x", "weights"]

        dirty_the_allocator(backend.device)
        got = gradient_oracle.gradients(case, names)
        got["x"] = got["x"] / factors
        tolerance = 3 * max(TOLERANCES[recipe["dtype"]], TOLERANCES[forms["weights"]])
        expected = gradient_oracle.expected_gradients(twin)
        for name, grad in got.items():
            # A row is a token's or an expert's gradient. Some are small by chance, and take the usual row's size.
            errors = (grad - expected[name]).flatten(1).norm(dim=1)
            sizes = expected[name].flatten(1).norm(dim=1)
            usual = sizes.square().sum().div(sizes.count_nonzero().clamp(min=1)).sqrt()
            assert (errors <= tolerance / 2 * (sizes + usual) * (sizes > 0) + 1e-6).all(), name
