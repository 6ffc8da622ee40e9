"""`moe-ops demo`: generate text through the operator, beside transformers' default experts."""

import gc
import time
from typing import Any

import torch

from ..tuning import device_name

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "Explain in two sentences what a mixture of experts is."


@torch.no_grad()
def demo(model: str, prompt: str, tokens: int, quantize: str | None, device: str) -> None:
    import transformers

    from .. import hf

    is_cpu = torch.device(device).type == "cpu"
    has_bfloat16 = is_cpu or torch.cuda.is_bf16_supported(including_emulation=False)  # GPUs before Ampere have none
    dtype = torch.bfloat16 if has_bfloat16 else torch.float16
    ours = hf.capture(hf.from_pretrained(model, quantize=quantize, dtype=dtype, device_map=device))
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    inputs, length = inputs.to(device), inputs["input_ids"].shape[1]

    print(f"{model} in {str(dtype).removeprefix('torch.')} on {device_name(ours.device)}\n\n> {prompt}\n", flush=True)
    streamer = transformers.TextStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    with torch.inference_mode():
        count = ours.generate(**inputs, max_new_tokens=tokens, do_sample=False, streamer=streamer).shape[1] - length
    _report(f"\nmoe_ops{f', {quantize} experts' if quantize else ''}", ours, inputs, count)
    del ours
    gc.collect()

    if getattr(transformers.AutoConfig.from_pretrained(model), "quantization_config", None):
        print("transformers: not timed, since it cannot be relied on to read quantised experts")
        return
    transformers.logging.disable_progress_bar()
    # Most CPUs have no fast 16-bit GEMM, so transformers may do better there in float32, at twice the memory.
    for its_dtype in (dtype, torch.float32) if is_cpu else (dtype,):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=its_dtype, device_map=device)
        name = f"transformers' default, {theirs.config._experts_implementation}"
        _report(name if its_dtype == dtype else f"{name}, in float32", theirs, inputs, count)
        del theirs


@torch.inference_mode()
def _report(name: str, model: Any, inputs: Any, tokens: int) -> None:
    """The same number of tokens from each model, prompt included in the time, after a short run to warm it."""
    for count in (2, tokens):
        began = time.perf_counter()
        model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False).tolist()
    print(f"{name}: {tokens / (time.perf_counter() - began):.1f} tokens a second", flush=True)
