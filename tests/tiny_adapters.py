"""LoRA adapters for the small checkpoints, written without PEFT."""

import numpy as np
from safetensors.numpy import save_file
from tiny_checkpoints import random_tensors, write_json

RANK, ALPHA = 4, 6
ADAPTER = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": ALPHA}


def factors(base=None, ending="_proj", spread=0.1, seed=0, rank=RANK):
    """For each of the base's matrices whose name has that ending."""
    rng, tensors = np.random.default_rng(seed), {}
    for key, value in (base or random_tensors()).items():
        if (module := key.removesuffix(".weight")).endswith(ending):
            shapes = {"A": (rank, value.shape[1]), "B": (value.shape[0], rank)}
            for name, shape in shapes.items():
                drawn = spread * rng.standard_normal(shape, np.float32)
                tensors[f"base_model.model.{module}.lora_{name}.weight"] = drawn
    return tensors


def merged(base, tensors):
    def update(key):
        a, b = (tensors.get(f"base_model.model.{key[:-7]}.lora_{name}.weight") for name in "AB")
        return 0 if a is None else ALPHA / RANK * b @ a

    return {key: value + update(key) for key, value in base.items()}


def write_adapter(folder, tensors=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = factors() if tensors is None else tensors
    targets = sorted({key.split(".")[-3] for key in tensors if ".lora_" in key})
    write_json(folder / "adapter_config.json", ADAPTER | {"target_modules": targets} | changes)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
