"""Tunix's models and learners on our engine, against Tunix's own sampler. `make test-slow` runs these."""

import dataclasses
import gc
import json
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh
from texts import compilations
from tiny_checkpoints import byte_tokenizer

import jax_mpk

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
tunix = pytest.importorskip("tunix", reason="these need Tunix: see the target tunix in the Makefile")

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of what Tunix imports
    import optax
    from tunix.models.qwen3.model import RematConfig
    from tunix.rl.common import compute_per_token_logps
    from tunix.rl.rollout.base_rollout import CacheConfig
    from tunix.rl.rollout.vanilla_rollout import VanillaRollout
    from tunix_models import BOS, EOS, FAMILIES, PAD, Letters, PlainChat, randomised, tiny_model, with_lora

    from benchmarks import rollouts
    from jax_mpk.tunix import Rollout, step_model

CONTEXT, STEPS = 48, 3
GREEDY = tunix.RolloutConfig(
    max_tokens_to_generate=12, max_prompt_length=16, kv_cache_size=CONTEXT, top_p=None, return_logprobs=True
)
SAMPLED = dataclasses.replace(GREEDY, top_p=1.0, temperature=0.7)
PROMPTS = ["a", "the quick fox", "^jumps", "over_it"]


@pytest.fixture(autouse=True)
def _exact_products():
    """For every thread."""
    jax.config.update("jax_default_matmul_precision", "highest")
    yield
    jax.config.update("jax_default_matmul_precision", None)


def vanilla(model):
    config = model.config
    cache = CacheConfig(CONTEXT, config.num_layers, config.num_kv_heads, config.head_dim)
    return VanillaRollout(model, Letters(), cache)


def ours(model, mesh=None, config=GREEDY, **options):
    return Rollout(model, Letters(), mesh, config, batch_sizes=[], **options)


def mesh_of(*indices):
    return Mesh(np.array(jax.devices("cpu"))[list(indices), None], ("fsdp", "tp"))


def cluster_of(actor, reference, engine, trainer=(0,), sampler=(0,), offloads=False):
    meshes = dict.fromkeys([tunix.Role.ACTOR, tunix.Role.REFERENCE], mesh_of(*trainer))
    training = tunix.RLTrainingConfig(
        actor_optimizer=optax.adam(1e-2), eval_every_n_steps=100, max_steps=STEPS
    )
    config = tunix.ClusterConfig(
        role_to_mesh=meshes | {tunix.Role.ROLLOUT: mesh_of(*sampler)},
        rollout_engine=engine,
        rollout_config=SAMPLED,
        training_config=training,
        offload_to_cpu=offloads,
    )
    return tunix.RLCluster(actor=actor, reference=reference, tokenizer=Letters(), cluster_config=config)


def variety(prompts, completions, **_):
    return [len(set(text)) for text in completions]


def assert_same(found, expected):
    assert found.text == expected.text and found.logits == expected.logits
    np.testing.assert_array_equal(
        found.left_padded_prompt_tokens, expected.left_padded_prompt_tokens, strict=True
    )
    for own, other in zip(found.tokens, expected.tokens, strict=True):
        np.testing.assert_array_equal(own, other, strict=True)
    assert (found.logprobs is None) == (expected.logprobs is None)
    for own, other in zip(found.logprobs or (), expected.logprobs or (), strict=True):
        assert type(own) is type(other)
        np.testing.assert_allclose(own, other, atol=1e-4)


def assert_logprobs_are_the_trainers(output, model, temperature):
    """Up to any pad token that was sampled, after which Tunix's trainer and sampler count positions apart."""
    tokens = np.array([np.pad(own, (0, GREEDY.max_tokens_to_generate - len(own))) for own in output.tokens])
    prompts, kept = output.left_padded_prompt_tokens, np.cumprod(tokens != PAD, axis=1).astype(bool)
    graph, state = nnx.split(model)
    expected = compute_per_token_logps(graph, state, prompts, tokens, PAD, EOS, temperature=temperature)
    found = np.array([np.pad(own, (0, tokens.shape[1] - len(own))) for own in output.logprobs])
    assert kept.sum() > len(tokens)
    np.testing.assert_allclose(found[kept], np.asarray(expected)[kept], atol=1e-4)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def rollout(model):
    return ours(model)


@pytest.fixture(scope="module")
def reference(model):
    return vanilla(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_that_join_and_leave_get_the_text_of_tunixs_sampler(family):
    model, letters = tiny_model(family), Letters()
    texts = ["the quick brown fox ran", "a", "jumps over it, and then", "lazy dogs"]
    engine = jax_mpk.Engine(step_model(model, context=CONTEXT), max_batch=3, batch_sizes=[])
    requests = []
    for text, count in zip(texts, [20, 6, 14, 17], strict=True):
        requests.append(engine.submit([BOS, *letters.encode(text)], max_tokens=count, logprobs=0))
        next(iter(requests[-1]))

    # Tunix would hide a pad token that was sampled, and Gemma 2 shifts its window by any padding.
    letters.pad_id = lambda: -1
    sampler = tunix.Sampler(model, letters, vanilla(model)._sampler.cache_config)
    for text, request in zip(texts, requests, strict=True):
        found = request.result()
        expected = sampler(text, 20, len(text) + 1, eos_tokens=[-2], return_logprobs=True)
        assert found.tokens == expected.tokens[0][: request.max_tokens].tolist()
        logprobs = [each.logprob for each in found.logprobs]
        np.testing.assert_allclose(logprobs, expected.logprobs[0][: request.max_tokens], atol=1e-4)
    assert len({token for request in requests for token in request.result().tokens}) > 4


def test_a_model_is_served_with_its_tokenizer():
    model, tokenizer = tiny_model(vocab_size=259), byte_tokenizer()
    served = step_model(model, context=CONTEXT, tokenizer=tokenizer)
    found = jax_mpk.generate(served, "Why?", max_tokens=6)
    text = jnp.array([tokenizer.encode("Why?").ids + found.tokens])
    logits, _ = model(text, jnp.arange(10)[None], None, jnp.tri(10, dtype=bool)[None])
    assert found.tokens == logits[0, 3:-1].argmax(-1).tolist() and found.text == tokenizer.decode(
        found.tokens
    )


def test_greedy_rollouts_are_tunixs(rollout, reference):
    expected = reference.generate(PROMPTS, GREEDY)
    assert_same(rollout.generate(PROMPTS, GREEDY), expected)
    for greedy in ({"top_p": 0.9, "temperature": 0}, {"top_p": None, "top_k": 3, "seed": 4}):
        assert_same(rollout.generate(PROMPTS, dataclasses.replace(GREEDY, **greedy)), expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"return_logprobs": False},
        {"max_prompt_length": 5},
        {"top_p": 1.0, "top_k": 1, "temperature": 0.5},
        {"top_p": 1e-6, "top_k": -1, "temperature": 2.0},
    ],
    ids=str,
)
def test_a_config_is_read_as_tunix_reads_it(rollout, reference, changes):
    config = dataclasses.replace(GREEDY, **changes)
    assert_same(rollout.generate(PROMPTS, config), reference.generate(PROMPTS, config))


def test_stop_tokens_end_a_text_and_are_left_out(rollout, model):
    tokens = rollout.generate(PROMPTS, GREEDY).tokens
    config = dataclasses.replace(GREEDY, eos_tokens=[int(tokens[0][0]), int(tokens[1][4])])
    found = rollout.generate(PROMPTS, config)
    assert_same(found, vanilla(model).generate(PROMPTS, config))  # which keeps its first stop tokens
    assert found.text[0] == "" and len(found.tokens[1]) <= 4


def test_a_pad_token_that_is_sampled_is_hidden_from_later_ones(rollout, model):
    letters, text = Letters(), PROMPTS[1]
    plain = rollout.generate([text], GREEDY)
    pad = next(int(token) for token in plain.tokens[0] if token not in [BOS, *letters.encode(text)])
    letters.pad_id = lambda: pad
    found = Rollout(model, letters, None, GREEDY).generate([text], GREEDY)
    assert_same(
        found, VanillaRollout(model, letters, CacheConfig(CONTEXT, 2, 2, 16)).generate([text], GREEDY)
    )
    assert not np.allclose(found.logprobs[0][:6], plain.logprobs[0][:6], atol=1e-2)


def test_samples_follow_the_seed_and_have_the_trainers_logprobs(rollout, model):
    def sample(**changes):
        return rollout.generate(["the quick fox"] * 2 + ["a"] * 2, dataclasses.replace(SAMPLED, **changes))

    assert len(set(sample().text)) == 4
    assert sample().text != sample().text
    assert sample(seed=0).text == sample(seed=0).text != sample(seed=5).text
    assert (
        sample(seed=5).text == sample(seed=jax.random.key(5)).text == sample(seed=jax.random.PRNGKey(5)).text
    )
    assert_logprobs_are_the_trainers(sample(), model, 0.7)
    assert_logprobs_are_the_trainers(sample(temperature=1.5, top_k=4, top_p=0.8), model, 1.5)


def test_the_old_policys_logprobs_are_tunixs(rollout, reference):
    prompts, completions = jnp.array([[PAD, BOS, 5], [BOS, 6, 7]]), jnp.array([[8, 9, PAD], [3, 4, 5]])
    found, expected = (each.get_per_token_logps(prompts, completions) for each in (rollout, reference))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_calls_from_many_threads_run_together_and_get_what_each_would_alone(model, monkeypatch):
    rollout, together, versions = ours(model, max_batch=4), threading.Barrier(4, timeout=120), []
    rollout.generate(PROMPTS * 2, SAMPLED)  # a larger call than any before would wait for the others to end
    configs = [dataclasses.replace(SAMPLED, seed=seed, temperature=1 + seed % 2) for seed in range(8)]
    calls = [[prompt] for prompt in PROMPTS * 2], configs
    alone, plain = list(map(rollout.generate, *calls)), jax_mpk.Engine.rollout

    def meeting(engine, *args, **options):
        versions.append(engine.model)
        together.wait()
        return plain(engine, *args, **options)

    monkeypatch.setattr(jax_mpk.Engine, "rollout", meeting)
    with ThreadPoolExecutor(8) as threads:
        for found, expected in zip(threads.map(rollout.generate, *calls), alone, strict=True):
            assert_same(found, expected)
    assert len(set(map(id, versions))) == 2  # one for each temperature: other weights would get other batches


@pytest.mark.parametrize("kind", [nnx.Param, nnx.LoRAParam])
def test_an_update_is_followed_without_compiling_and_leaves_the_trainer_alone(kind):
    model = with_lora(tiny_model()) if kind is nnx.LoRAParam else tiny_model(remat_config=RematConfig.BLOCK)
    rollout, before = ours(model), jax.tree.leaves(nnx.state(model))
    first = rollout.generate(PROMPTS, GREEDY)
    update = jax.tree.map(lambda new: new.astype(jnp.bfloat16), randomised(nnx.state(model, kind), seed=1))
    rollout.update_params(jax.tree.map(jnp.zeros_like, update), (kind,))  # the first compiles its casts
    with compilations() as compiled:
        rollout.update_params(update, (kind,))
        second = rollout.generate(PROMPTS, GREEDY)
        rollout.generate(["other", "lengths than", "any so far", "ab"], GREEDY)
    assert not compiled and second.text != first.text
    assert all(old is new for old, new in zip(before, jax.tree.leaves(nnx.state(model)), strict=True))
    model = model if kind is nnx.LoRAParam else tiny_model()  # Tunix's sampler fails on one with remat
    nnx.update(model, jax.tree.map(jnp.float32, update))
    assert_same(second, vanilla(model).generate(PROMPTS, GREEDY))


def test_nothing_is_held_between_rollouts():
    def live_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    model = tiny_model()
    rollout, old, before = ours(model), weakref.ref(model.embedder.input_embedding.get_value()), live_bytes()
    rollout.generate(PROMPTS, GREEDY)
    nnx.update(model, randomised(nnx.state(model), seed=1))
    assert live_bytes() - before < 1000 and old() is None


def test_samples_do_not_depend_on_how_many_devices_share_them(rollout, model):
    prompts = [prompt for prompt in PROMPTS[:3] for _ in range(2)]
    config = dataclasses.replace(SAMPLED, seed=0)
    with (mesh := mesh_of(2, 3)):
        found = ours(model, mesh).generate(prompts, config)
    assert_same(found, rollout.generate(prompts, config))


def test_the_model_is_traced_under_no_mesh():
    """On a GPU it would shard its activations over that mesh, and run its experts in a kernel for TPUs."""
    model, seen = tiny_model(), []

    class Watched(type(model)):
        def __call__(self, *args):
            seen.append(jax.interpreters.pxla.thread_resources.env.physical_mesh)
            return super().__call__(*args)

    model.__class__ = Watched
    with mesh_of(0, 1):
        ours(model, engine="xla").generate(["a"], GREEDY)
    assert seen and all(mesh.empty for mesh in seen)


def test_a_rollout_on_its_own_mesh_has_the_configs_data_type():
    config = dataclasses.replace(GREEDY, data_type=jnp.bfloat16)
    model = tiny_model(dtype=jnp.bfloat16)
    rollout = ours(model, mesh_of(1), config)
    rollout.update_params(nnx.state(model), (nnx.Param,))
    for weight in jax.tree.leaves(nnx.state(rollout.model())):
        assert weight.dtype == jnp.bfloat16 and weight.devices() == {jax.devices("cpu")[1]}
    assert np.isfinite(np.concatenate(rollout.generate(PROMPTS, config).logprobs)).all()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"tensor_parallel_size": 2}, "tensor_parallel_size"),
        ({"expert_parallel_size": 2}, "expert_parallel_size"),
        ({"data_parallel_size": 2}, "data_parallel_size"),
        ({"rollout_vllm_sampling_kwargs": {"min_p": 0.1}}, "rollout_vllm_sampling_kwargs"),
        ({"max_tokens_to_generate": 40}, "kv_cache_size"),
        ({"temperature": -1.0}, "temperature"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(model, changes, named):
    config = dataclasses.replace(SAMPLED, **changes)
    with pytest.raises(ValueError, match=named):
        ours(model, None, config).generate(PROMPTS, config)


def test_other_mistakes_are_named_and_spoil_nothing(model, rollout, reference):
    with pytest.raises(TypeError, match="no images"):
        rollout.generate(PROMPTS, GREEDY, images=[])
    with pytest.raises(TypeError, match="kv_cache_size"):
        ours(model, context=8)
    with pytest.raises(TypeError, match="max_rows"):
        ours(model, max_rows=8)
    with pytest.raises(TypeError, match="Linear is no Tunix model"):
        step_model(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), context=8)
    with pytest.raises(ValueError, match=r"no variable layers\.2"):
        rollout.update_params(nnx.state(tiny_model(num_layers=3, seed=1)))
    with pytest.raises(ValueError, match=r"input_embedding has the shape \(32, 32\)"):
        rollout.update_params(nnx.state(tiny_model(vocab_size=40)))
    with pytest.raises(ValueError, match="99"):
        rollout.generate(PROMPTS, dataclasses.replace(GREEDY, eos_tokens=[99]))
    assert_same(rollout.generate(PROMPTS, GREEDY), reference.generate(PROMPTS, GREEDY))


@pytest.mark.parametrize(
    ("is_lora", "trainer", "sampler", "offloads"),
    [
        (False, [0], [0], False),
        (True, [0], [0], False),
        (False, [0], [0], True),
        (False, [0, 1], [0, 1], False),
        (True, [0, 1], [0, 1], False),
        (False, [0, 1, 2, 3], [4], False),
        (True, [0, 1], [2, 3], False),
    ],
    ids=["full", "lora", "offloaded", "fsdp", "fsdp-lora", "apart", "apart-lora"],
)
def test_tunixs_learner_samples_from_the_weights_that_it_trains(is_lora, trainer, sampler, offloads):
    base, seen = tiny_model(), []

    class Watched(Rollout):
        def generate(self, prompts, rollout_config):
            weights = jax.device_get(nnx.state(cluster.actor_trainer.model))
            output = super().generate(prompts, rollout_config)
            seen.append((output, weights))
            return output

    actor = with_lora(base) if is_lora else tiny_model()
    cluster = cluster_of(actor, base, Watched, trainer, sampler, offloads)
    learner = tunix.GRPOLearner(
        rl_cluster=cluster,
        algo_config=tunix.GRPOConfig(num_generations=4),
        reward_fns=variety,
    )
    assert learner.should_sync_weights == (trainer != sampler)
    learner.train([{"prompts": np.array(PROMPTS[:2])} for _ in range(STEPS)])

    graph = nnx.graphdef(cluster.actor_trainer.model)
    assert len(seen) == cluster.actor_trainer.train_steps == STEPS
    for output, weights in seen:
        assert_logprobs_are_the_trainers(output, nnx.merge(graph, weights), SAMPLED.temperature)
    # So each step has changed what the next one sampled from.
    assert len({sum(map(sum, output.logprobs)) for output, _ in seen}) == STEPS
    embedding = cluster.actor_trainer.model.embedder.input_embedding.get_value()
    assert embedding.addressable_shards[0].data.size * len(trainer) == embedding.size


def test_tunixs_agentic_learner_gets_different_samples_of_a_prompt():
    outputs = []

    class Watched(Rollout):
        def generate(self, prompts, rollout_config):
            outputs.append(output := super().generate(prompts, rollout_config))
            return output

    cluster = cluster_of(tiny_model(), tiny_model(), Watched)
    config = tunix.AgenticGRPOConfig(num_generations=4, max_response_length=SAMPLED.max_tokens_to_generate)
    learner = tunix.AgenticGRPOLearner(
        rl_cluster=cluster, algo_config=config, reward_fns=variety, chat_parser=PlainChat()
    )
    learner.train([{"prompts": np.array(PROMPTS[:2])} for _ in range(STEPS)])
    assert cluster.actor_trainer.train_steps == STEPS
    assert len(outputs) == 8 * STEPS and len({output.text[0] for output in outputs}) > 6 * STEPS


def test_the_benchmark_runs_each_sampler(capsys):
    sizes = "--layers 1 --vocabulary 512 --prompts 2 --samples 2 --prompt-tokens 8 --tokens 6 --repeats 1"
    rollouts.main(["qwen3-0.6b", *sizes.split()])
    row = json.loads(capsys.readouterr().out)
    assert row["rollout_tokens"] == row["tunix_tokens"] == row["own_family_tokens"] == 24
    assert row["speedup_over_tunix"] == pytest.approx(row["tunix_seconds"] / row["rollout_seconds"], rel=0.05)


def test_jax_mpk_imports_no_tunix(run_python):
    script = "import sys, jax_mpk; jax_mpk.Engine, jax_mpk.StepModel; print('tunix' in sys.modules)"
    assert run_python(script) == "False"
