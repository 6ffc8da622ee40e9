"""A tiny text model of every architecture in transformers that has experts."""

import importlib
import inspect
from pathlib import Path

import torch
import transformers

FOLDER = Path(transformers.__file__).parent / "models"
NAMES = sorted(
    path.parent.name for path in FOLDER.glob("*/modeling_*.py") if b"@use_experts_implementation" in path.read_bytes()
)

# Each config takes those of these fields that it has.
SIZES = {
    name: size
    for size, names in [
        (64, "vocab_size hidden_size vocab_size_per_layer_input"),
        (32, "intermediate_size moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size"),
        (32, "moe_shared_expert_intermediate_size dense_intermediate_size intermediate_size_mlp expert_hidden_size"),
        (32, "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim swa_head_dim"),
        (16, "qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim"),
        (16, "mamba_d_state ssm_state_size mamba_chunk_size chunk_size router_hidden_size"),
        (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
        (
            2,
            "num_hidden_layers num_attention_heads num_key_value_heads swa_num_attention_heads swa_num_key_value_heads",
        ),
        (2, "num_experts_per_tok top_k_experts moe_k moe_topk n_group o_groups index_n_heads linear_num_heads"),
        (2, "linear_num_key_heads linear_num_value_heads mamba_n_heads"),
        (1, "topk_group first_k_dense_replace num_dense_layers n_shared_experts num_shared_experts"),
        (0, "pad_token_id hidden_size_per_layer_input"),
        (0.1, "initializer_range"),
        (1.5, "routed_scaling_factor"),
        (0.5, "swiglu_limit"),
    ]
    for name in names.split()
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}}
CHANGES = {
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"], "num_key_value_heads": 1},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [32, 32], **MROPE},
    "flint": {"mlp_only_layers": [0]},
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": {"partial_rotary_factor": 1.0, **MROPE},
    "glm5_next": {"qk_rope_head_dim": 0, "mlp_layer_types": ["dense", "sparse"]},
    "granitemoehybrid": HYBRID,
    "hy_v4_vl": {"rope_parameters": MROPE["rope_parameters"] | {"mrope_section": [4, 2, 2]}},
    "inkling2": {"unpadded_vocab_size": 64},
    "inkling2_loop": {"unpadded_vocab_size": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": HYBRID,
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"num_layers": 1, "head_dim": 16, "zero_expert_num": 2, "expert_ffn_hidden_size": 32},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen3_5_moe": HYBRID,
    "qwen3_next": HYBRID,
    "step3p7": {"mlp_layer_types": ["dense", "sparse"], "sliding_window": 8, "swiglu_limits": [0, 2.0]},
    "zaya": {"num_experts_per_tok": 1},
}


def build(name):
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    endings = "ForCausalLM", "ThinkerTextModel", "EncoderTextModel", "TextModel", "Model"
    names = [n for ending in endings for n in vars(module) if n.endswith(ending) and "PreTrained" not in n]
    model_class = next(c for c in map(vars(module).get, names) if getattr(c, "__module__", None) == module.__name__)
    config_class = model_class.config_class
    config_class = config_class.sub_configs.get("text_config", config_class)
    fields = inspect.signature(config_class).parameters
    config = config_class(**{field: size for field, size in SIZES.items() if field in fields} | CHANGES.get(name, {}))
    torch.manual_seed(0)
    model = model_class._from_config(config, experts_implementation="eager").eval().requires_grad_(False)
    for key, tensor in model.state_dict().items():
        is_router = key.endswith(("gate.weight", "router.weight"))
        if tensor.is_floating_point() and (is_router or key.endswith(("_bias", "router.bias"))):
            tensor.normal_(std=0.2)
    return model
