"""What can vary in the decoder, and its sizes."""

import dataclasses
from dataclasses import dataclass

# The first of each is the default.
CHOICES: dict[str, tuple[str, ...]] = {
    "mlp": ("dense", "einsum", "einsum_in_out", "multiply_sum", "vmap", "sliced", "ragged", "one_hot"),
    "routing": ("top_softmax", "softmax_top", "sigmoid", "grouped"),
    "shared": ("none", "added", "gated"),
    "weights": (
        "plain",
        "int8_after",
        "int8_before",
        "int8_float32",
        "int8_mixed",
        "int8_in_out",
        "int8_groups",
        "int8_groups_after",
        "fp8_after",
        "fp8_before",
        "int4_after",
        "int4_groups",
        "nibbles",
        "nibbles_signed",
        "nibbles_halves",
        "nibbles_words",
    ),
    "cache": ("contiguous", "paged", "paged_slots", "paged_heads", "paged_flat", "latent", "latent_expanded"),
    "cache_type": ("same", "int8", "int8_scores"),
    "mask": ("causal", "tree", "argument"),
}


@dataclass(frozen=True)
class Variant:
    mlp: str = "dense"
    routing: str = "top_softmax"
    shared: str = "none"
    weights: str = "plain"
    cache: str = "contiguous"
    cache_type: str = "same"
    mask: str = "causal"

    def __post_init__(self) -> None:
        for part, choice in dataclasses.asdict(self).items():
            if choice not in CHOICES[part]:
                raise ValueError(f"{part} must be one of {', '.join(CHOICES[part])}, not {choice!r}.")
        if self.weights != "plain" and self.mlp not in ("dense", "vmap"):
            raise ValueError(f"Quantised experts are spelled only as mlp=vmap, not as mlp={self.mlp}.")
        if self.cache_type != "same" and self.cache.startswith("latent"):
            raise ValueError("A latent cache has no int8 spelling.")

    def __str__(self) -> str:
        chosen = dataclasses.asdict(self).items()
        return ",".join(f"{part}={one}" for part, one in chosen if one != CHOICES[part][0]) or "default"

    @classmethod
    def parse(cls, text: str) -> "Variant":
        chosen = {} if text == "default" else dict(item.partition("=")[::2] for item in text.split(","))
        for part in chosen.keys() - CHOICES.keys():
            raise ValueError(f"{part!r} is not one of {', '.join(CHOICES)}.")
        return cls(**chosen)


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int  # of the dense MLP, or of one expert
    vocabulary: int
    batch: int = 1
    tokens: int = 1  # of each row, in one step
    capacity: int = 256
    page: int = 16
    experts: int = 8
    chosen: int = 2
    expert_groups: int = 4  # of which grouped routing keeps half
    scale_group: int = 128  # inputs that share a scale
    latent: int = 512  # a latent cache also has head_size / 2 rotary features

    def replace(self, **changes: int) -> "Sizes":
        return dataclasses.replace(self, **changes)


SHAPES = {
    "llama-3.2-1b": Sizes(16, 2048, 32, 8, 64, 8192, 128_256),
    "qwen3-8b": Sizes(36, 4096, 32, 8, 128, 12_288, 151_936),
    "qwen3-30b-a3b": Sizes(48, 2048, 32, 4, 128, 768, 151_936, experts=128, chosen=8, expert_groups=8),
    "deepseek-v2-lite": Sizes(27, 2048, 16, 16, 128, 1408, 102_400, experts=64, chosen=6, expert_groups=8),
}
