"""Applies to tokenizer.json what a checkpoint declares in the files beside it, as transformers does.

docs/models.md lists the cases in which transformers 4.57 and 5 differ, and which one is followed.
"""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from ..loading.files import Files
from ..settings import Settings

_SPACE = "▁"  # how SentencePiece spells one
_END_OF_TEXT = "<|endoftext|>"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# In the order in which those that the vocabulary lacks get their ids.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# What each of transformers' classes assumes for a role that no file gives.
_CLASS_TOKENS = {
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "CodeLlama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Gemma": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
}
_CLASS_BY_MODEL_PREFIX = {
    "llama": "Llama",
    "mistral": "Llama",
    "mixtral": "Llama",
    "gemma": "Gemma",
    "qwen": "Qwen2",
    "gpt2": "GPT2",
}
_CLASSES_THAT_READ_ADD_BOS_TOKEN = ("Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere")


class _Declared(NamedTuple):
    content: str
    flags: dict[str, bool]  # those of _FLAGS that the file gives


class TokenizerSettings:
    """tokenizer_config.json, with special_tokens_map.json, added_tokens.json and its class's defaults."""

    def __init__(self, files: Files, inner: tokenizers.Tokenizer) -> None:
        self._files, self._inner = files, inner
        self.config = files.settings("tokenizer_config.json")
        self._saved_by_5 = "backend" in self.config
        # The two older files count only where tokenizer_config.json does not list the added tokens itself.
        self._lists_added = "added_tokens_decoder" in self.config
        self._map = Settings({}) if self._lists_added else files.settings("special_tokens_map.json")

        model = files.settings("config.json").values
        named = self.config.values.get("tokenizer_class") or model.get("tokenizer_class")
        model_type = str(model.get("model_type"))
        usual = next((name for key, name in _CLASS_BY_MODEL_PREFIX.items() if model_type.startswith(key)), "")
        self._class_is_named = bool(named)
        self._class = str(named).removesuffix("Fast").removesuffix("Tokenizer") if named else usual
        self._roles, self._others = self._read_roles(), self._read_others()

    def template_variables(self) -> dict[str, Any]:
        """bos_token, eos_token and the like, as text."""
        declared = {**self.config.values, **self._map.values}
        texts = {
            key: value.get("content") if isinstance(value, dict) else value for key, value in declared.items()
        }
        variables: dict[str, Any] = {
            key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)
        }
        if self._others:
            variables["additional_special_tokens"] = list(dict(self._others))
        return variables | {role: token.content for role, token in self._roles.items()}

    def apply(self) -> None:
        self._inner.no_padding()  # which would pass for end tokens below
        self._inner.no_truncation()
        self._add_tokens()
        self._set_start_and_end()
        self._set_prefix_space()
        self._inner.encode_special_tokens = self.config.flag("split_special_tokens")

    def _read_roles(self) -> dict[str, _Declared]:
        roles: dict[str, _Declared] = {}
        for role in _ROLES:
            source = self._map if role in self._map.values else self.config
            usual = _CLASS_TOKENS.get(self._class, {}).get(role)
            if source.values.get(role):
                roles[role] = _declared(source, role, source.values[role])
            elif usual and role not in source.values and (self._class_is_named or self._knows(usual)):
                roles[role] = _Declared(usual, {})
        for source in (self.config, self._map):
            if isinstance(extra := source.values.get("extra_special_tokens"), dict):
                roles |= {role: _declared(source, "extra_special_tokens", extra[role]) for role in extra}
        return roles

    def _read_others(self) -> list[_Declared]:
        """The special tokens that have no role."""
        others = []
        for source in (self.config, self._map):
            for key in ("additional_special_tokens", "extra_special_tokens"):
                values = source.values.get(key) or []
                if isinstance(values, list):
                    others += [_declared(source, key, value) for value in values]
                elif key != "extra_special_tokens" or not isinstance(values, dict):
                    source.refuse(key, "a list of tokens")
        return others

    def _read_numbered(self) -> dict[int, _Declared]:
        """The tokens that are declared with an id, in its order."""
        if self._lists_added:
            listed = self.config.section("added_tokens_decoder")
            if not all(index.isdecimal() for index in listed.values):
                self.config.refuse("added_tokens_decoder", "a map from ids to tokens")
            numbered = {int(index): _declared(listed, index, value) for index, value in listed.values.items()}
        else:
            listed = self._files.settings("added_tokens.json")
            numbered = {listed.integer(text, least=0): _Declared(text, {}) for text in listed.values}
            numbered |= self._present()
        return dict(sorted(numbered.items()))

    def _present(self) -> dict[int, _Declared]:
        return {
            index: _Declared(token.content, {flag: getattr(token, flag) for flag in _FLAGS})
            for index, token in self._inner.get_added_tokens_decoder().items()
        }

    def _add_tokens(self) -> None:
        numbered, present = self._read_numbered(), dict(self._present().values())
        standard = [token for role, token in self._roles.items() if role in _ROLES]
        named: dict[str, dict[str, bool]] = {}
        for text, flags in (*standard, *self._others, *self._roles.values()):
            named.setdefault(text, flags)

        # New tokens get their ids in this order. A token's own entry has the last word on a role's flags.
        wanted = present | dict(numbered.values())
        settled = {text for text, flags in numbered.values() if flags} & {token.content for token in standard}
        for text, flags in named.items():
            earlier = wanted.get(text, {})
            wanted[text] = (earlier if text in settled else flags or earlier) | {"special": True}
        self._inner.add_tokens(
            [AddedToken(text, **flags) for text, flags in wanted.items() if flags != present.get(text)]
        )

        for index, (text, _) in numbered.items():
            if (given := self._inner.token_to_id(text)) != index:
                warnings.warn(
                    f"{self._files.name} declares {text!r} as token {index}, which does not follow "
                    f"from its tokenizer.json: it is token {given}, as in transformers.",
                    stacklevel=5,
                )
                break

    def _set_start_and_end(self) -> None:
        if self._class not in _CLASSES_THAT_READ_ADD_BOS_TOKEN:
            return
        config = self.config
        if self._class_is_named and not self._saved_by_5:
            usual_start = self._class != "GPTNeoX" and "bos_token" in self._roles
            config = config.over(add_bos_token=usual_start, add_eos_token=False)
        if "add_bos_token" not in config and "add_eos_token" not in config:
            return
        before, after = self._frame()
        before = self._asked_for(config, "bos_token") if "add_bos_token" in config else before
        after = self._asked_for(config, "eos_token") if "add_eos_token" in config else after
        # By stand-in names, since a template cannot spell a token that has a space or a colon in it.
        self._inner.post_processor = processors.TemplateProcessing(
            single=[*(f"id{token}" for token in before), "$A", *(f"id{token}" for token in after)],
            special_tokens=[
                {"id": f"id{token}", "ids": [token], "tokens": [self._inner.id_to_token(token)]}
                for token in {*before, *after}
            ],
        )

    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens that tokenizer.json puts before a text, and after it."""
        encoding = self._inner.encode("a")
        added = [*encoding.special_tokens_mask, 0]
        start = added.index(0)
        return encoding.ids[:start], encoding.ids[start + added[:-1].count(0) :]

    def _asked_for(self, config: Settings, role: str) -> list[int]:
        if not config.flag(f"add_{role}"):
            return []
        token = self._inner.token_to_id(self._roles[role].content) if role in self._roles else None
        if token is None:
            config.refuse(role, f"a token, since add_{role} is true")
        return [token]

    def _set_prefix_space(self) -> None:
        inner = self._inner
        config = self.config.over(add_prefix_space=False) if self._class == "GPT2" else self.config
        if "add_prefix_space" not in config or (self._saved_by_5 and self._class not in ("GPT2", "Llama")):
            return
        prefixed = config.flag("add_prefix_space")
        if isinstance(inner.pre_tokenizer, pre_tokenizers.ByteLevel):
            inner.pre_tokenizer.add_prefix_space = prefixed
        elif self._class == "Llama" and inner.model.token_to_id(_SPACE) is not None:
            _set_sentencepiece_spaces(inner, prefixed, config.flag("legacy", not self._saved_by_5))

    def _knows(self, text: str) -> bool:
        return self._inner.token_to_id(text) is not None


def _set_sentencepiece_spaces(inner: tokenizers.Tokenizer, prefixed: bool, legacy: bool) -> None:
    """A prefix space goes before the text, and in a legacy tokenizer after each added token too."""
    if legacy:
        prepend = [normalizers.Prepend(_SPACE)] if prefixed else []
        inner.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", _SPACE)])
        inner.pre_tokenizer = pre_tokenizers.Sequence([])
    else:
        inner.normalizer = normalizers.Sequence([])
        inner.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first" if prefixed else "never", split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefixed else steps)


def _declared(source: Settings, key: str, value: Any) -> _Declared:
    """A token from its text, or from an object with its content and its flags."""
    fields = value if isinstance(value, dict) else {"content": value}
    flags = {flag: fields[flag] for flag in _FLAGS if fields.get(flag) is not None}
    text = fields.get("content")
    if not (isinstance(text, str) and text and all(isinstance(flag, bool) for flag in flags.values())):
        source.refuse(key, "made of tokens: each is text, or an object with content and true or false flags")
    return _Declared(text, flags)
