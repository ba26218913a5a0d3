"""A transformers config as the model flags of Megatron-LM's pretrain_gpt.py."""

import math
from collections.abc import Callable
from typing import Any

from costmodel.errors import ShardwrightError
from shardwright.frameworks.target import DecoderSizes

Flags = dict[str, Any]

# Megatron has no flags for these parts of a rope_type.
_LLAMA_3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_YARN = {"beta_fast": 32, "beta_slow": 1}


def model_flags(config: Any) -> Flags:
    """Refuses a model, or a value of its config, that the flags would get wrong."""
    if config.model_type not in _FAMILIES:
        raise ShardwrightError(
            f"--for megatron knows no flags for a {config.model_type!r} model. It takes "
            f"{', '.join(_FAMILIES)}. Leave out --for, to train it with Shardwright."
        )
    sizes = DecoderSizes.of(config)
    is_grouped = sizes.kv_heads < sizes.heads
    return {
        "num-layers": sizes.layers,
        "hidden-size": sizes.hidden,
        "ffn-hidden-size": getattr(config, "intermediate_size", sizes.ffn),
        "num-attention-heads": sizes.heads,
        "kv-channels": sizes.head_dim,
        "group-query-attention": is_grouped,
        "num-query-groups": sizes.kv_heads if is_grouped else None,
        "max-position-embeddings": config.max_position_embeddings,
        "untie-embeddings-and-output-weights": not sizes.is_tied,
        "init-method-std": config.initializer_range,
        **_FAMILIES[config.model_type](config),
    }


def _require(config: Any, **values: Any) -> None:
    """Each key that the config has must have its value. None also stands for False and empty."""
    for key, value in values.items():
        if ((found := getattr(config, key, value)) or None) != (value or None):
            raise _no_form(f"{key}={found!r}")


def _no_form(what: str) -> ShardwrightError:
    return ShardwrightError(
        f"--for megatron knows no flags for this config's {what}. Change it with --set, or leave "
        "out --for."
    )


def _gpt2(config: Any) -> Flags:
    _require(
        config,
        activation_function="gelu_new",
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        add_cross_attention=False,
        embd_pdrop=config.resid_pdrop,
    )
    return {
        "norm-epsilon": config.layer_norm_epsilon,
        "hidden-dropout": config.resid_pdrop,
        "attention-dropout": config.attn_pdrop,
    }


def _rms_and_rope(config: Any, rope_types: tuple[str, ...]) -> Flags:
    rope = config.rope_parameters
    if rope["rope_type"] not in rope_types:
        raise _no_form(f"rope_type={rope['rope_type']!r}")
    if rope["rope_theta"] % 1 or rope.get("partial_rotary_factor", 1) != 1:
        raise _no_form(f"rope_parameters={rope!r}")
    return {
        "normalization": "RMSNorm",
        "norm-epsilon": config.rms_norm_eps,
        "position-embedding-type": "rope",
        "rotary-base": int(rope["rope_theta"]),
        "hidden-dropout": 0.0,
        "attention-dropout": config.attention_dropout,
    }


def _require_rope(config: Any, **values: Any) -> None:
    rope = config.rope_parameters
    if any(rope.get(key, value) != value for key, value in values.items()):
        raise _no_form(f"rope_parameters={rope!r}")


def _llama(config: Any) -> Flags:
    _require(config, hidden_act="silu", attention_bias=False, mlp_bias=False)
    found = _rms_and_rope(config, ("default", "llama3"))
    if config.rope_parameters["rope_type"] == "llama3":
        _require_rope(config, **_LLAMA_3)
        found |= {"use-rope-scaling": True, "rope-scaling-factor": config.rope_parameters["factor"]}
    return found | {"swiglu": True, "disable-bias-linear": True}


def _window(config: Any) -> Flags:
    """Megatron counts the keys before a query's own."""
    return {"window-size": f"{config.sliding_window - 1},0"} if config.sliding_window else {}


def _qwen(config: Any) -> Flags:
    _require(config, use_sliding_window=False)
    return _llama(config) | {
        "add-qkv-bias" if config.model_type == "qwen2" else "qk-layernorm": True
    }


def _experts(config: Any) -> Flags:
    _require(config, router_jitter_noise=0)
    sizes, is_balanced = DecoderSizes.of(config), getattr(config, "output_router_logits", False)
    return {
        "num-experts": sizes.experts,
        "moe-ffn-hidden-size": sizes.ffn,
        "moe-router-topk": sizes.top_k,
        "moe-router-load-balancing-type": "aux_loss" if is_balanced else "none",
        "moe-aux-loss-coeff": config.router_aux_loss_coef if is_balanced else None,
    }


def _qwen_moe(config: Any) -> Flags:
    _require(config, decoder_sparse_step=1, mlp_only_layers=None)
    return _qwen(config) | _experts(config) | {"moe-router-pre-softmax": not config.norm_topk_prob}


def _deepseek(config: Any) -> Flags:
    _require(config, hidden_act="silu", attention_bias=False, norm_topk_prob=True)
    _require(config, num_key_value_heads=config.num_attention_heads)
    found, rope = _rms_and_rope(config, ("default", "yarn")), config.rope_parameters
    found["rope-type"] = "yarn" if rope["rope_type"] == "yarn" else "rope"
    if rope["rope_type"] == "yarn":
        _require_rope(config, **_YARN, attention_factor=None, truncate=True)
        if not (rope.get("mscale") and rope.get("mscale_all_dim")):
            raise _no_form(f"rope_parameters={rope!r}")
        found |= {
            "rotary-scaling-factor": rope["factor"],
            "original-max-position-embeddings": rope["original_max_position_embeddings"],
            "mscale": rope["mscale"],
            "mscale-all-dim": rope["mscale_all_dim"],
        }
    dense = min(config.first_k_dense_replace, config.num_hidden_layers)
    shared = config.n_shared_experts * config.moe_intermediate_size
    return {
        **found,
        "swiglu": True,
        "disable-bias-linear": True,
        "multi-latent-attention": True,
        "q-lora-rank": config.q_lora_rank,
        "kv-lora-rank": config.kv_lora_rank,
        "qk-head-dim": config.qk_nope_head_dim,
        "qk-pos-emb-head-dim": config.qk_rope_head_dim,
        "v-head-dim": config.v_head_dim,
        "qk-layernorm": True,
        **_experts(config),
        "moe-layer-freq": f"([0]*{dense}+[1]*{config.num_hidden_layers - dense})",
        "moe-shared-expert-intermediate-size": shared or None,
        "moe-router-score-function": "sigmoid",
        "moe-router-enable-expert-bias": True,
        "moe-router-num-groups": config.n_group,
        "moe-router-group-topk": config.topk_group,
        "moe-router-topk-scaling-factor": config.routed_scaling_factor,
    }


def _gpt_oss(config: Any) -> Flags:
    kinds, layers = ["sliding_attention", "full_attention"], config.num_hidden_layers
    _require(config, attention_bias=True, layer_types=(kinds * math.ceil(layers / 2))[:layers])
    found, rope = _rms_and_rope(config, ("yarn",)), config.rope_parameters
    _require_rope(config, **_YARN, attention_factor=None, mscale=None, mscale_all_dim=None)
    return {
        **found,
        "position-embedding-type": "yarn",
        "rotary-scaling-factor": rope["factor"],
        "yarn-original-max-position-embeddings": rope["original_max_position_embeddings"],
        "no-yarn-correction-range-round-to-int": not rope.get("truncate", True),
        "softmax-type": "learnable",
        **_window(config),
        "window-attn-skip-freq": 2,
        "quick-geglu": True,
        "glu-linear-offset": 1.0,
        "activation-func-clamp-value": 7.0,  # transformers' own constant, whatever swiglu_limit is
        "no-bias-dropout-fusion": True,
        **_experts(config),
    }


_FAMILIES: dict[str, Callable[[Any], Flags]] = {
    "gpt2": _gpt2,
    "llama": _llama,
    "mistral": lambda config: _llama(config) | _window(config),
    "qwen2": _qwen,
    "qwen3": _qwen,
    "mixtral": lambda config: _llama(config) | _window(config) | _experts(config),
    "qwen3_moe": _qwen_moe,
    "deepseek_v3": _deepseek,
    "gpt_oss": _gpt_oss,
}
