"""The ways in which config.json spells rotary embeddings, reduced to one."""

from __future__ import annotations

from typing import Any

from ..settings import MOST, Settings

LAYER_TYPES = ("full_attention", "sliding_attention")
_KEYS, _TYPE_KEYS = ("rope_parameters", "rope_scaling"), ("rope_type", "type")
_TRAINED, _PART = "original_max_position_embeddings", "partial_rotary_factor"


def read_rope(settings: Settings, layer_type: str) -> Settings:
    """One kind of layer's parameters, with rope_type, rope_theta and the trained length filled in.

    transformers 5 saves rope_parameters, and model cards tell people to add rope_scaling, which then wins.
    """
    saved, added = (_for_layer(settings, key, layer_type) for key in _KEYS)
    if is_by_layer_type(settings.section("rope_parameters")) and not saved.values:
        settings.section("rope_parameters").refuse(layer_type, "a JSON object")
    kept = saved.values
    if any(key in added for key in _TYPE_KEYS):  # a new scaling starts afresh, but on the same base
        kept = {key: kept[key] for key in ("rope_theta", _PART) if key in kept}
    rope = Settings({**kept, **added.values}, (added if added.values else saved).source)

    kind = _type_of(rope)
    rope = rope.changed(
        rope_type=kind,
        rope_theta=_holder(rope, settings, "rope_theta").number("rope_theta", 10_000),
        partial_rotary_factor=_holder(rope, settings, _PART).number(_PART, 1),
    )
    longest = settings.length("max_position_embeddings")
    # As in transformers, the top level's trained length wins over a single scaling's, and is not a layer's.
    is_single = not any(is_by_layer_type(settings.section(key)) for key in _KEYS)
    if kind in ("llama3", "longrope", "yarn"):
        holder = settings if is_single and _TRAINED in settings.values else rope
        is_given = _TRAINED in holder.values
    else:
        holder = rope if _TRAINED in rope else settings
        is_given = _TRAINED in holder and kind != "dynamic"  # which starts at max_position_embeddings
    if not is_given:
        return rope.changed(**{_TRAINED: longest})
    trained = holder.integer(_TRAINED)
    rope = rope.changed(**{_TRAINED: trained})
    return rope.over(factor=longest / trained) if kind in ("yarn", "longrope") else rope


def _holder(rope: Settings, settings: Settings, key: str) -> Settings:
    """The rope's own parameters go before the top level's. A null among them takes no default."""
    if key in rope.values and key not in rope and not settings.gives(key):
        rope.refuse(key, "a positive number")
    return rope if key in rope else settings


def scaled_context(settings: Settings, layer_type: str) -> int:
    """The most tokens in a sequence. Those who add a scaling seldom raise max_position_embeddings too."""
    rope, longest = read_rope(settings, layer_type), settings.length("max_position_embeddings")
    kind = rope.values["rope_type"]
    if kind in ("default", "longrope", "proportional"):
        return longest
    trained = rope.integer(_TRAINED)
    if kind == "llama3" and longest > trained:  # Llama 3.2's factor reaches further than it was trained
        return longest
    return max(longest, int(min(trained * rope.number("factor"), MOST)))


def with_unscaled_windows(settings: Settings, windowed_base: str = "rope_theta") -> Settings:
    """Keeps a single scaling from the windowed layers, by spelling it as transformers 5 does.

    windowed_base is the top-level key that holds their base.
    """
    saved, added = (settings.section(key) for key in _KEYS)
    saved, added = (
        each if is_by_layer_type(each) else Settings({"full_attention": each.values}, each.source)
        for each in (saved, added)
    )
    by_type = {}
    for name, key in zip(LAYER_TYPES, ("rope_theta", windowed_base), strict=True):
        own = saved.section(name).values
        by_type[name] = own if "rope_theta" in own else {**own, "rope_theta": settings.number(key)}
    return settings.changed(rope_parameters={**saved.values, **by_type}, rope_scaling=added.values)


def with_usual_rope(settings: Settings, parameters: dict[str, Any]) -> Settings:
    """For a family that is scaled unless its config says otherwise."""
    if "rope_parameters" in settings or settings.section("rope_scaling").values:
        return settings
    return settings.changed(rope_parameters=parameters)


def is_by_layer_type(section: Settings) -> bool:
    return any(name in section.values for name in LAYER_TYPES)


def _for_layer(settings: Settings, key: str, layer_type: str) -> Settings:
    section = settings.section(key)
    if is_by_layer_type(section):
        if _type_of(section) != "default":
            settings.refuse(key, "either one scaling, or one for each type of layer")
        section = section.section(layer_type)
    # To transformers, a null under any other name is the same as none.
    kept = ("rope_theta", _PART, _TRAINED, "truncate")
    values = {name: value for name, value in section.values.items() if name in section or name in kept}
    return Settings(values, section.source)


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
