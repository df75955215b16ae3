"""Token ids equal transformers', whichever of a checkpoint's files declares them.

transformers 5 reads older files otherwise than the releases that saved them did. So it is the reference for
the files that it saves, and `make test-transformers-4` checks the older ones against 4.57.
"""

import pytest
from tiny_checkpoints import SMOLLM2, load_or_skip
from tokenizer_cases import byte_level, sentencepiece, with_flags, write_tokenizer

from jax_mpk.models import Tokenizer
from jax_mpk.models.loading.files import Files

transformers = pytest.importorskip("transformers", reason="the comparison needs the `reference` extra")

IS_VERSION_4 = transformers.__version__.startswith("4.")
TEXTS = ["", "ab a", " a  b\n", "é語", "<s>a</s> b <unk>", "a<x>b <x> a <y>a <y> b<z>", "<|endoftext|><eos>a"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }} {{ message.content }} {{ eos_token }} a"
    "{{ pad_token }}{{ image_token }}{% endfor %}{{ '<s>' }}b{{ suffix }}"
)
ROLES = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
LLAMA = ROLES | {"tokenizer_class": "LlamaTokenizer"}
PLAIN = ROLES | {"tokenizer_class": "PreTrainedTokenizerFast"}
STRIPS = {"lstrip": True, "rstrip": True, "normalized": False}


def declarations(first):
    """Files by name, for a tokenizer whose next free id is first."""
    x, y = str(first), str(first + 1)
    listed = {y: {"content": "<y>", "special": False, **STRIPS}, x: {"content": "<x>", "special": True}}
    older = {
        "special_tokens_map": {
            "eos_token": {"content": "<y>", **STRIPS},
            "additional_special_tokens": ["<z>", {"content": "<x>", "lstrip": True}],
        },
        "added_tokens": {"<y>": first + 1, "<x>": first},
    }
    configs = {
        "nothing": PLAIN,
        "llama's default start": LLAMA,
        "no start": LLAMA | {"add_bos_token": False},
        "start and end": LLAMA | {"add_bos_token": True, "add_eos_token": True},
        "another start": LLAMA | {"bos_token": "<x>", "add_bos_token": True},
        "start without a class": ROLES | {"add_bos_token": True},
        "start that the class ignores": PLAIN | {"add_bos_token": True, "add_eos_token": True},
        "no start that the class ignores": PLAIN | {"add_bos_token": False},
        "legacy alone": LLAMA | {"legacy": False},
        "llama's defaults": {"tokenizer_class": "LlamaTokenizerFast", "chat_template": TEMPLATE},
        "gemma's defaults": {"tokenizer_class": "GemmaTokenizer", "chat_template": TEMPLATE},
        "qwen's defaults": {"tokenizer_class": "Qwen2Tokenizer", "chat_template": TEMPLATE},
        "gpt2's defaults": {"tokenizer_class": "GPT2Tokenizer", "chat_template": TEMPLATE},
        "listed": LLAMA | {"added_tokens_decoder": listed, "eos_token": "<y>"},
        "roles": PLAIN | {"pad_token": "<x>", "eos_token": "<y>", "additional_special_tokens": ["<z>"]},
        "role as an object": PLAIN | {"pad_token": {"__type": "AddedToken", "content": "<x>", **STRIPS}},
        "extra": PLAIN
        | {"extra_special_tokens": {"image_token": "<x>"}, "additional_special_tokens": ["<y>"]},
        "prefix space": PLAIN | {"add_prefix_space": True},
        "split": PLAIN | {"split_special_tokens": True},
    }
    return {name: {"tokenizer_config": config} for name, config in configs.items()} | {
        "the map": {"tokenizer_config": PLAIN, "special_tokens_map": older["special_tokens_map"]},
        "older files": {"tokenizer_config": LLAMA | {"additional_special_tokens": ["<y>"]}, **older},
        "stale older files": {"tokenizer_config": LLAMA | {"added_tokens_decoder": listed}, **older},
        "class in config.json": {"tokenizer_config": ROLES, "config": {"tokenizer_class": "GemmaTokenizer"}},
    }


KINDS = {
    "byte-level": byte_level,
    "legacy": sentencepiece,
    "metaspace": lambda: sentencepiece("first", start=True),
}


def both_tokenizers(folder):
    if not IS_VERSION_4:
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder / "resaved")
        folder /= "resaved"
    return Tokenizer.read(Files(folder)), transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_tokens(ours, theirs, **variables):
    assert ours.end_token == theirs.eos_token_id
    for text in TEXTS:
        tokens = theirs.encode(text)
        assert ours.encode(text) == tokens, text
        assert ours.decode(tokens, keep_special=True) == theirs.decode(tokens)
    if theirs.chat_template:
        messages = [{"role": "user", "content": " ab"}, {"role": "assistant", "content": "a b "}]
        expected = theirs.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **variables
        )
        assert ours.encode_chat(messages, variables) == expected


@pytest.mark.parametrize("case", declarations(0))
@pytest.mark.parametrize("kind", KINDS)
def test_declarations(kind, case, tmp_path):
    is_gemma = case in ("gemma's defaults", "class in config.json")
    if not IS_VERSION_4 and (case == "the map" or (is_gemma and kind == "byte-level")):
        pytest.skip("transformers 5 itself fails on these files")
    inner = KINDS[kind]()
    write_tokenizer(tmp_path, inner, **declarations(inner.get_vocab_size())[case])
    assert_same_tokens(*both_tokenizers(tmp_path), suffix=" a")


def test_flags_in_the_config_replace_those_of_tokenizer_json(tmp_path):
    listed = {"2": {"content": "</s>", "special": True, **STRIPS}}
    write_tokenizer(tmp_path, sentencepiece(), tokenizer_config=LLAMA | {"added_tokens_decoder": listed})
    assert_same_tokens(*both_tokenizers(tmp_path))


@pytest.mark.skipif(not IS_VERSION_4, reason="only transformers 4 converts tokenizer.model so")
@pytest.mark.parametrize("legacy", [None, False, True])
@pytest.mark.parametrize("prefixed", [False, True])
def test_a_prefix_space_for_a_real_sentencepiece_model(prefixed, legacy, tmp_path):
    """transformers rebuilds such a tokenizer from tokenizer.model, where we edit tokenizer.json."""
    trainer = pytest.importorskip("sentencepiece").SentencePieceTrainer
    pytest.importorskip("google.protobuf")
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 270, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    trainer.train(
        sentence_iterator=iter(["ab a b aab ba user"]), model_prefix=tmp_path / "tokenizer", **options
    )
    original = transformers.LlamaTokenizerFast(str(tmp_path / "tokenizer.model"), legacy=not legacy)
    config = LLAMA | {"add_prefix_space": prefixed} | ({} if legacy is None else {"legacy": legacy})
    write_tokenizer(tmp_path, original.backend_tokenizer, tokenizer_config=config)
    assert_same_tokens(*both_tokenizers(tmp_path))


@pytest.mark.parametrize("flags", [{}, STRIPS, {"normalized": True}, {"single_word": True}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_spelled_control_token_is_what_transformers_makes_of_plain_text(kind, flags, tmp_path):
    """The reference has no such token, so it reads the spelling as text and the template as usual."""
    inner = with_flags(KINDS[kind](), **flags)
    theirs = transformers.AutoTokenizer.from_pretrained(
        write_tokenizer(tmp_path / "without", inner, tokenizer_config=PLAIN)
    )
    config = PLAIN | {"additional_special_tokens": ["<x>", "§"]}
    ours = Tokenizer.read(Files(write_tokenizer(tmp_path / "with", inner, tokenizer_config=config)))
    for content in ("<x>", "a <x>a é<x><x> ", "§ab"):
        messages = [{"role": "system", "content": content}, {"role": "user", "content": "ab" + content}]
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert ours.encode_chat(messages) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM2, "openai-community/gpt2"])
def test_real_tokenizers(name):
    model, theirs = load_or_skip(name, "float32"), transformers.AutoTokenizer.from_pretrained(name)
    assert_same_tokens(model.tokenizer, theirs)
    assert model.stop_tokens == (transformers.GenerationConfig.from_pretrained(name).eos_token_id,)
