"""Seeded random layers on every back end. `--cases 2000` draws more, and a failure prints the layer that it drew."""

import random

import torch
from reference import ACTIVATIONS, BF16, FAST_FORMATS, FORMATS, FP16, FP32, make_case

CASES_IN_A_TEST = 20


def pytest_generate_tests(metafunc):
    metafunc.parametrize("start", range(0, metafunc.config.getoption("cases"), CASES_IN_A_TEST))


def draw_recipe(rng, is_small, is_fast):
    """What Triton compiles a kernel for. The fast recipes are within reach of the CUDA kernels."""
    step, longest = (32 if is_fast else rng.choice([1, 8])), (160 if is_small else 1200)
    recipe = {
        "format": rng.choice(FAST_FORMATS if is_fast else FORMATS),
        "dtype": rng.choice([BF16, FP16] if is_fast else [BF16, FP16, FP32]),
        "activation": rng.choice(ACTIVATIONS),
        "hidden": rng.randrange(step, longest + 1, step),
        "intermediate": rng.randrange(step, longest // 2 + 1, step),
        "experts": rng.choice([1, 2, 3, 5] if is_small else [1, 2, 3, 8, 13, 32, 61]),
        "top_k": rng.choice([1, 2, 3] if is_small else [1, 2, 3, 4, 6, 8]),
        "bias": rng.random() < 0.5,
        "apply_router_weight_on_input": rng.random() < 0.2,
        "may_decline": not is_fast,
    }
    if recipe["activation"] != "relu2":
        recipe["interleaved"] = rng.random() < 0.3
    if not is_fast and rng.random() < 0.3:
        recipe["w2_format"] = rng.choice(FORMATS)
    forms = {
        "ids": rng.choice([torch.int32, torch.int64]),
        "weights": rng.choice([FP32, FP32, BF16, FP16]),
        "is_mapped": rng.random() < 0.3,
        "padding": 0 if is_fast else rng.choice([0, 1, 8]),
        "is_transposed": not is_fast and rng.random() < 0.3,
    }
    return recipe, forms


def draw_case(backend, seed):
    on_gpu = backend.device == "cuda"
    rng = random.Random(f"case {seed}")
    # A recipe costs Triton seconds of compiling on a GPU, so there a test's cases share one and differ in all else.
    shared = random.Random(seed // CASES_IN_A_TEST) if on_gpu else rng
    is_fast = shared.random() < 0.75
    recipe, forms = draw_recipe(rng if is_fast and backend.is_cuda_kernel else shared, not on_gpu, is_fast)
    recipe["tokens"] = round(2 ** rng.uniform(0, 10 if on_gpu else 4))
    recipe["chunk_size"] = rng.choice([8192, 8192, 8192, recipe["tokens"] // 3 + 1])
    print(seed, recipe, forms)
    case = make_case(backend, seed=seed, **recipe)

    known = recipe["experts"] + 3 * forms["is_mapped"]
    if forms["is_mapped"]:
        expert_map = rng.sample([*range(recipe["experts"]), -1, -1, -1], known)
        case = case.replace(expert_map=torch.tensor(expert_map, dtype=forms["ids"], device=backend.device))
    skew = rng.choice([0, 1, 4])
    popularity = [rng.expovariate(1) ** skew for _ in range(known)]
    popularity += [rng.choice([0, 0.1]) * sum(popularity)] * 3
    ids = rng.choices([*range(known), -1, known, 2**31 - 1], popularity, k=case.ids.numel())
    ids = torch.tensor(ids, dtype=forms["ids"], device=backend.device).view(case.ids.shape)

    def laid_out(tensor):
        if forms["is_transposed"]:
            return tensor.mT.contiguous().mT
        return torch.nn.functional.pad(tensor, (forms["padding"], 0))[..., forms["padding"] :]

    dense = {name: laid_out(w) for name, w in (("w1", case.w1), ("w2", case.w2)) if isinstance(w, torch.Tensor)}
    return case.replace(
        x=laid_out(case.x), weights=laid_out(case.weights.to(forms["weights"])), ids=laid_out(ids), **dense
    )


def test_random_layers(backend, start):
    for seed in range(start, start + CASES_IN_A_TEST):
        case = draw_case(backend, seed)
        tokens = len(case.x)
        case.check(rows=sorted({tokens - 1, *random.Random(seed).sample(range(tokens), min(tokens, 16))}))
