"""A draft's steps run as kernels, and at a real size they take no slow path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, under_xla
from support.drafting import CAPACITY, PAGE_SIZE
from support.engines import compiled
from support.plans import plan_of
from support.tiers import slow
from tiny_drafts import LAYERS, WINDOWS, write_draft, write_qwen35, write_target

import jax_mpk
from jax_mpk.compiler.target import named_target
from jax_mpk.models import BlockDraft, Span, abstract_model, load, load_abstract, load_mtp


def store(draft, target, cache, pages, tapped, owners, slots):
    span = Span.ragged(owners, slots, pages.shape[1] * cache[0][0].shape[2], pages)
    return draft.store(target, draft.fuse(target, tapped), slots[:, None], span, cache)


def propose(draft, target, cache, pages, anchors, positions):
    hidden, cache = draft(target, anchors, positions, cache, pages)
    heads = draft.transition(anchors), draft.confidence(hidden[:, 0], anchors)
    return draft.logits(target, hidden), heads, cache


def one_round(draft, target, cache, pages, tapped, owners, slots):
    cache = store(draft, target, cache, pages, tapped, owners, slots)
    anchors, positions = slots[:2], slots[1::2] + 1
    if isinstance(draft, BlockDraft):
        return propose(draft, target, cache, pages, anchors, positions)
    span = Span.causal(positions, 1, CAPACITY, pages)
    features, hidden, cache = draft(target, tapped[0][:2], anchors[:, None], span, cache)
    return features, draft.logits(target, hidden), draft.token_ids(anchors), cache


@pytest.mark.parametrize(
    ("layout", "changes", "is_cheap"),
    [
        ("specforge-dspark", {}, False),
        slow("specforge-dspark", {}, True),
        slow("specforge-eagle3", {"fc_norm": True}, False),
        slow("z-lab-dflash", WINDOWS, False),
        slow("speculators-dspark", {"transformer_layer_config": LAYERS | WINDOWS}, False),
        slow("speculators-eagle3", {"norm_before_residual": True, "norm_before_fc": True}, True),
        slow("mtp", {}, True),
    ],
)
def test_a_round_matches_xla(tmp_path, layout, changes, is_cheap):
    target = load((write_qwen35 if layout == "mtp" else write_target)(tmp_path))
    draft = load_mtp(target) if layout == "mtp" else load(write_draft(tmp_path / "draft", layout, **changes))
    draft = draft.for_serving(target) if is_cheap else draft.for_target(target)
    draw = np.random.default_rng(0).standard_normal
    cache = jax.tree.map(lambda empty: draw(empty.shape, np.float32), draft.empty_cache(6, PAGE_SIZE))
    tapped = [draw((5, 1, 64), np.float32) for _ in draft.taps]
    rows = np.int32([0, 0, 1, 1, 2]), np.int32([2, 3, 13, 14, 0])  # the last is padding
    args = draft, target, cache, np.int32([[4, 1, 0], [2, 5, 3]]), tapped, *rows
    assert_correct(compiled(one_round)(*args), under_xla(one_round)(*args))


@pytest.mark.host
@pytest.mark.parametrize(
    ("layout", "batch"), [("z-lab-dflash", 1), slow("z-lab-dflash", 8), slow("deepspec-dspark", 8)]
)
def test_qwen3_8bs_draft_takes_no_slow_path(tmp_path, layout, batch):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "head_dim": 128}
    sizes |= {"num_key_value_heads": 8, "vocab_size": 151_936, "num_hidden_layers": 1, "block_size": 16}
    draft = load_abstract(write_draft(tmp_path, layout, {}, **sizes), quantize="int4")
    target, cache = (
        abstract_model("qwen3-8b", num_hidden_layers=1),
        jax.eval_shape(lambda: draft.empty_cache(512, 64)),
    )
    given = draft, target, cache, np.zeros((batch, 64), np.int32)
    texts, rows = np.zeros(batch, np.int32), np.zeros(16 * batch, np.int32)
    tapped = [jax.ShapeDtypeStruct((len(rows), 1, 4096), jnp.bfloat16)] * len(draft.taps)

    assert not jax_mpk.explain(propose, *given, texts, texts, target="h100").slow_paths
    stages = plan_of(propose, *given, texts, texts, target=named_target("h100")).schedule.stages
    assert "tiled_attention" in [stage.kind for stage in stages]
    report = jax_mpk.explain(store, *given, tapped, rows, rows, target="h100")
    assert not report.slow_paths
    assert "product 4096x4096" not in [stage.title for stage in report.stage_list], "no queries are computed"
