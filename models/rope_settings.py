"""The ways in which config.json spells rotary embeddings, reduced to one."""

from __future__ import annotations

from typing import Any

from .settings import Settings

LAYER_TYPES = ("full_attention", "sliding_attention")
_TYPE_KEYS = ("rope_type", "type")


def read_rope(settings: Settings, layer_type: str) -> Settings:
    """One kind of layer's parameters, with rope_type, rope_theta and the trained length filled in.

    transformers 5 saves rope_parameters, and model cards tell people to add rope_scaling, which then wins.
    """
    saved, added = (_for_layer(settings, key, layer_type) for key in ("rope_parameters", "rope_scaling"))
    if is_by_layer_type(settings.section("rope_parameters")) and not saved.values:
        settings.section("rope_parameters").refuse(layer_type, "a JSON object")
    kept = saved.values
    if any(key in added for key in _TYPE_KEYS):  # a new scaling starts afresh, but on the same base
        kept = {key: kept[key] for key in ("rope_theta", "partial_rotary_factor") if key in kept}
    rope = Settings({**kept, **added.values}, (added if added.values else saved).source)

    longest = settings.integer("max_position_embeddings")
    kind = _type_of(rope)
    rope = Settings({**rope.values, "rope_type": kind}, rope.source).over(
        rope_theta=settings.number("rope_theta", 10_000),
        partial_rotary_factor=settings.number("partial_rotary_factor", 1),
    )
    if kind == "dynamic":  # it starts at max_position_embeddings, whatever else is given
        return Settings({**rope.values, "original_max_position_embeddings": longest}, rope.source)
    trained_is_given = any("original_max_position_embeddings" in each for each in (rope, settings))
    rope = rope.over(
        original_max_position_embeddings=settings.integer("original_max_position_embeddings", longest)
    )
    trained = rope.integer("original_max_position_embeddings")
    return rope.over(factor=longest / trained) if kind in ("yarn", "longrope") and trained_is_given else rope


def scaled_context(settings: Settings, layer_type: str) -> int:
    """The most tokens in a sequence. Those who add a scaling seldom raise max_position_embeddings too."""
    rope, longest = read_rope(settings, layer_type), settings.integer("max_position_embeddings")
    kind = rope.values["rope_type"]
    if kind in ("default", "longrope", "proportional"):
        return longest
    trained = rope.integer("original_max_position_embeddings")
    if kind == "llama3" and longest > trained:  # Llama 3.2's factor reaches further than it was trained
        return longest
    return max(longest, int(min(trained * rope.number("factor"), 2**31 - 1)))


def with_unscaled_windows(settings: Settings, full_base: float, windowed_base: float) -> Settings:
    """Keeps a single scaling from the windowed layers, by spelling it as transformers 5 does."""
    saved, added = (settings.section(key) for key in ("rope_parameters", "rope_scaling"))
    saved, added = (
        each if is_by_layer_type(each) else Settings({"full_attention": each.values}, each.source)
        for each in (saved, added)
    )
    by_type = {
        name: {**saved.section(name).values, "rope_theta": saved.section(name).number("rope_theta", base)}
        for name, base in zip(LAYER_TYPES, (full_base, windowed_base), strict=True)
    }
    spelled = {"rope_parameters": {**saved.values, **by_type}, "rope_scaling": added.values}
    return Settings({**settings.values, **spelled}, settings.source)


def is_by_layer_type(section: Settings) -> bool:
    return any(name in section.values for name in LAYER_TYPES)


def _for_layer(settings: Settings, key: str, layer_type: str) -> Settings:
    section = settings.section(key)
    if is_by_layer_type(section):
        if _type_of(section) != "default":
            settings.refuse(key, "either one scaling, or one for each type of layer")
        section = section.section(layer_type)
    return Settings(
        {name: value for name, value in section.values.items() if name in section}, section.source
    )


def _type_of(rope: Settings) -> Any:
    """An edited file can hold both keys, one of them a default left from before."""
    named = [rope.values[key] for key in _TYPE_KEYS if key in rope]
    if "long_factor" in rope:  # the first Phi-3 checkpoints have other names for it
        named = ["longrope" if name in ("su", "yarn") else name for name in named]
    if not named and "factor" in rope:
        rope.refuse("rope_type", "the name of the scaling that factor is for")
    scalings = [name for name in named if name != "default"] or ["default"]
    if scalings[0] != scalings[-1]:
        rope.refuse("type", f"the same as rope_type, {scalings[0]}")
    return scalings[0]
