"""Quantisation settings: their spellings, and the rule that one which no reader knows is refused."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

Settings = dict[str, Any]

_SPELLINGS = {
    "method": "quant_method",
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "checkpoint_format": "format",
}

# Settings that cannot change what a stored tensor means.
_HARMLESS = re.compile(
    r"""quant_method | _.*
    # who wrote it
    | meta | producer | provider | (\w+_)?version | model_name_or_path | model_file_base_name | name
    | comments? | notes? | remarks? | description
    | global_compression_ratio | quantization_status
    # which modules are quantised: their tensors say so too
    | ignore | ignored_layers | ignore_layers | exclude_modules | modules_to_(not_)?convert | lm_head
    | modules_in_block_to_quantize | block_name_to_quantize | to_quant_block_names | quant_block_list | supported_types
    | module_name_preceding_first_block | modules_not_to_convert | ignore_patterns
    # how the codes were chosen
    | damp_\w+ | static_groups | true_sequential | act_group_aware | hyb_act | mse | dataset | tokenizer | batch_size
    | pad_token_id | model_seqlen | cache_block_outputs | iters | lr | minmax_lr | nsamples | n_samples | seqlen | amp
    | enable_\w+_tuning | enable_quanted_input | use_quant_input | enable_alg_ext | enable_torch_compile
    | gradient_accumulate_steps
    | model_free | train_bs | low_gpu_mem_usage | scale_dtype | observer | observer_kwargs
    # which kernel another library should run
    | backend | use_cuda_fp16 | use_exllama | disable_exllama | exllama_config | max_input_length | do_fuse
    | fuse_max_seq_len | modules_to_fuse | dequantize
    # how activations may be rounded, which we need not do
    | act_(bits|data_type|dynamic|group_size|sym)
    # attention
    | kv_cache_\w+ | static_(kv|attention)_\w+""",
    re.VERBOSE,
)


def first(settings: Mapping[str, Any], *spellings: str, default: Any = None) -> Any:
    """A setting, under the first of its spellings that has a value."""
    return next((settings[key] for key in spellings if settings.get(key) is not None), default)


def respell(settings: Settings, file: str) -> Settings:
    """One spelling for each setting. A null says nothing, and is left out."""
    result: Settings = {}
    for key, value in settings.items():
        name = _SPELLINGS.get(key, key)
        if key == "version" and isinstance(value, str) and re.match(r"(?!v\d)[A-Za-z]", value):  # AWQ's "gemm"
            name = "format"
        if value is not None and str(result.setdefault(name, value)).lower() != str(value).lower():
            raise ValueError(f"in {file}, {key} is {value!r}, but another spelling of {name} gives {result[name]!r}")
    return result


def merge_settings(by_file: dict[str, Settings]) -> Settings:
    """Where files disagree, the earlier one counts. A file of another method was left by an earlier conversion."""
    merged: Settings = {}
    for file, settings in by_file.items():
        own = respell(settings, file)
        methods = {str(section["quant_method"]).lower() for section in (own, merged) if "quant_method" in section}
        if len(methods) < 2:
            merged = own | merged
    return merged


def unknown_setting(settings: Settings, known: Collection[str]) -> str | None:
    """The first setting that is switched on, and neither known nor harmless."""
    return next(
        (key for key, value in settings.items() if value and not (key in known or _HARMLESS.fullmatch(key))), None
    )


def with_dynamic(settings: Settings, names: Sequence[str]) -> Settings:
    """The settings of one linear under GPTQModel's `dynamic`, where the first pattern that matches counts."""
    for pattern, overrides in settings.get("dynamic", {}).items():
        if any(re.match(pattern.removeprefix("+:").removeprefix("-:"), name) for name in names):
            return settings if pattern.startswith("-:") else settings | respell(overrides, "dynamic")
    return settings
