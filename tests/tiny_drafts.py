"""Small drafts with random weights in each maker's layout, and the target that they were made for."""

import numpy as np
from safetensors.numpy import save_file
from tiny_checkpoints import CONFIG, random_tensors, write_checkpoint, write_json

WIDTH, VOCABULARY, ROWS, RANK, BLOCK, MASK, TAPS = 64, 259, 96, 32, 4, 258, (0, 2, 4)
TARGET = CONFIG | {"hidden_size": WIDTH, "num_hidden_layers": 6, "num_attention_heads": 4}
LAYERS = {
    "model_type": "qwen3",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "rope_theta": 500.0,
}
ONE_LAYER = LAYERS | {"model_type": "llama", "num_hidden_layers": 1}
WINDOWS = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 6,
}

_SOURCES = {"mask_token_id": MASK, "target_layer_ids": list(TAPS)}
_HEADS = {"markov_rank": RANK, "enable_confidence_head": True, "confidence_head_with_markov": True}
_FLAT = LAYERS | {"num_target_layers": 6, "block_size": BLOCK}


def _speculators(algorithm, layers, **values):
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
    return values | {
        "speculators_model_type": algorithm,
        "transformer_layer_config": layers,
        "draft_vocab_size": ROWS,
        "speculators_config": {
            "algorithm": algorithm,
            "proposal_methods": [proposal],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": "tiny/target", "architectures": ["LlamaForCausalLM"]},
        },
    }


_INPUTS = [tap + 1 for tap in TAPS]
_BLOCKS = {"aux_hidden_state_layer_ids": _INPUTS, "mask_token_id": MASK, "block_size": BLOCK}
LAYOUTS = {
    "z-lab-dflash": _FLAT | {"architectures": ["DFlashDraftModel"], "dflash_config": _SOURCES},
    "specforge-dspark": _FLAT | {"architectures": ["DSparkDraftModel"], "dflash_config": _SOURCES | _HEADS},
    "deepspec-dflash": _FLAT | _SOURCES | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0},
    "deepspec-dspark": _FLAT | _SOURCES | _HEADS | {"architectures": ["Qwen3DSparkModel"]},
    "speculators-dflash": _speculators("dflash", LAYERS, **_BLOCKS),
    "speculators-dspark": _speculators("dspark", LAYERS, **_BLOCKS, **_HEADS),
    "specforge-eagle3": ONE_LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": ROWS},
    "speculators-eagle3": _speculators("eagle3", ONE_LAYER, eagle_aux_hidden_state_layer_ids=_INPUTS),
}


def write_target(folder, **changes):
    return write_checkpoint(folder, random_tensors(TARGET | changes), **TARGET | changes)


def layer_shapes(prefix, inputs=WIDTH, has_norms=True):
    shapes = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes |= {"self_attn.q_proj": (128, inputs), "self_attn.o_proj": (WIDTH, 128)}
    shapes |= {"self_attn.k_proj": (64, inputs), "self_attn.v_proj": (64, inputs)}
    shapes |= {"mlp.gate_proj": (96, WIDTH), "mlp.up_proj": (96, WIDTH), "mlp.down_proj": (WIDTH, 96)}
    shapes |= {"self_attn.q_norm": (32,), "self_attn.k_norm": (32,)} if has_norms else {}
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def drawn(shapes):
    """A tensor's values follow from its name and shape, so layouts that share it hold the same."""

    def draw(name, shape):
        values = np.random.default_rng(list(name.encode())).standard_normal(shape, np.float32)
        return values * 1.5 * shape[-1] ** -0.5 + (len(shape) == 1)

    return {f"{name}.weight": draw(name, shape) for name, shape in shapes.items()}


def draft_tensors(layout, config):
    maker, algorithm = layout.rsplit("-", 1)
    rows = config.get("draft_vocab_size", VOCABULARY)
    shapes = {"fc": (WIDTH, 3 * WIDTH), "norm": (WIDTH,)}
    if algorithm == "eagle3":
        layer = "layers.0" if maker == "speculators" else "midlayer"
        has_norms = config.get("transformer_layer_config", config)["model_type"] == "qwen3"
        shapes |= layer_shapes(layer, 2 * WIDTH, has_norms) | {f"{layer}.hidden_norm": (WIDTH,)}
        shapes |= {f"fc_norm.{tap}": (WIDTH,) for tap in range(3) if config.get("fc_norm")}
        shapes |= {"input_norm": (3 * WIDTH,)} if config.get("norm_before_fc") else {}
    else:
        shapes |= layer_shapes("layers.0") | layer_shapes("layers.1") | {"hidden_norm": (WIDTH,)}
    if algorithm == "dspark":
        shapes |= {"markov_head.markov_w1": (VOCABULARY, RANK), "markov_head.markov_w2": (rows, RANK)}
        shapes |= {"confidence_head.proj": (1, WIDTH + RANK)}
    if maker in ("deepspec", "speculators"):
        shapes |= {"embed_tokens": (VOCABULARY, WIDTH)}
    if maker == "deepspec" or rows < VOCABULARY:
        shapes |= {"lm_head": (rows, WIDTH)}
    tensors = drawn(shapes)
    if algorithm == "dspark":
        tensors["confidence_head.proj.bias"] = np.float32([0.3])
    if rows < VOCABULARY:
        kept = np.sort(np.random.default_rng(1).permutation(VOCABULARY)[:rows])
        tensors |= {"d2t": kept - np.arange(rows), "t2d": np.isin(np.arange(VOCABULARY), kept)}
    return tensors


def write_draft(folder, layout, tensors=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    config = LAYOUTS[layout] | changes
    write_json(folder / "config.json", config)
    tensors = draft_tensors(layout, config) if tensors is None else tensors
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


QWEN35 = LAYERS | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "tie_word_embeddings": True,
    "eos_token_id": 257,
}
_EXPERTS = {"model_type": "qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 2}
_EXPERTS |= {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 96}
_EXPERT_NAMES = [f"experts.{expert}" for expert in range(4)]


def write_qwen35(folder, has_head=True, has_experts=False):
    """A hybrid of two layers, with an MTP head."""

    def gated(prefix):
        return layer_shapes(prefix) | {f"{prefix}.self_attn.q_proj": (256, WIDTH)}

    first = {name: shape for name, shape in layer_shapes("model.layers.0").items() if "self_attn" not in name}
    net = {"in_proj_qkv": (96, WIDTH), "in_proj_z": (32, WIDTH), "in_proj_a": (2, WIDTH), "norm": (16,)}
    net |= {"in_proj_b": (2, WIDTH), "conv1d": (96, 1, 4), "out_proj": (WIDTH, 32)}
    shapes = first | {f"model.layers.0.linear_attn.{name}": shape for name, shape in net.items()}
    shapes |= gated("model.layers.1") | {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": (WIDTH,)}
    if has_head:
        shapes |= gated("mtp.layers.0") | {"mtp.fc": (WIDTH, 2 * WIDTH)}
        shapes |= {
            f"mtp.{name}": (WIDTH,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        }
    for name in [name for name in shapes if has_experts and ".mlp." in name]:
        mlp, matrix, shape = *name.rsplit(".", 1), shapes.pop(name)
        shapes |= {f"{mlp}.{part}.{matrix}": shape for part in ("shared_expert", *_EXPERT_NAMES)}
        shapes |= {f"{mlp}.gate": (4, WIDTH), f"{mlp}.shared_expert_gate": (1, WIDTH)}
    tensors = {name: value - (value.ndim == 1) / 2 for name, value in drawn(shapes).items()}
    tensors |= {f"model.layers.0.linear_attn.{name}": np.float32([-1, 0]) for name in ("A_log", "dt_bias")}
    return write_checkpoint(folder, tensors, **QWEN35 | (_EXPERTS if has_experts else {}))
