"""Tokenizers: text to token ids and back. Every method may be called from any thread."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

from msgspec import Struct

from pdmesh.config.schema import ModelConfig
from pdmesh.errors import ConfigError, InvalidRequest
from pdmesh.text.hub import LOADING, loading

LONGEST_TOKEN = 256  # characters: a text of more than this for each token that fits is refused untokenised


class TokenizerFiles(Struct, frozen=True):
    """The files and settings from which another process can rebuild a tokenizer."""

    definition: str = ""  # tokenizer.json; the sim engine has none
    chat_template: str | dict[str, str] | None = None
    special_tokens: dict[str, str] = {}
    split_special_tokens: bool = False


class Tokenizer(Protocol):
    """What nodes and routers need of a tokenizer and its chat template."""

    def encode(self, text: str, special: bool = True) -> list[int]:
        """A prompt; `special` adds the tokens that the model expects at its start."""
        ...

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """A conversation, up to where the assistant's answer begins."""
        ...

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """Special tokens are left out unless `special`, and bytes that are not UTF-8 become U+FFFD."""
        ...

    def token_text(self, id: int) -> str:
        """One token as it reads in the middle of a text. A special token gives its name."""
        ...

    def files(self) -> TokenizerFiles | None:
        """What `rebuild_tokenizer` needs; None if it has code of its own, which files cannot carry."""
        ...


def load_tokenizer(model: ModelConfig) -> Tokenizer:
    if model.engine == "sim":
        return ByteTokenizer()
    with loading(model.name, "tokenizer") as source:
        from transformers import AutoTokenizer

        return ModelTokenizer(AutoTokenizer.from_pretrained(source, trust_remote_code=False), model.name)


def rebuild_tokenizer(files: TokenizerFiles, name: str) -> Tokenizer:
    """The tokenizer that gave these files. Unlike loading one, this does not import torch."""
    if not files.definition:
        return ByteTokenizer()
    try:
        with LOADING:
            import tokenizers
            from transformers import PreTrainedTokenizerFast

            backend = tokenizers.Tokenizer.from_str(files.definition)
            inner = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
                tokenizer_object=backend,
                chat_template=files.chat_template,
                split_special_tokens=files.split_special_tokens,
                **{role: token for role, token in files.special_tokens.items() if role.endswith("_token")},
            )
            return ModelTokenizer(inner, name)
    except Exception as error:  # tokenizers raises no narrower class
        raise ConfigError(f"cannot rebuild the tokenizer of {name!r}: {error}") from error


async def tokenize(
    tokenizer: Tokenizer,
    prompt: str | list[int],
    messages: list[dict[str, str]] | None,
    max_length: int,
    *,
    special: bool = True,
) -> list[int]:
    """The ids of `messages` if there are any, else of `prompt`. The work is done off the loop."""
    if messages:
        if not all(turn.keys() >= {"role", "content"} for turn in messages):
            raise InvalidRequest("every message needs a role and a content")
        length = sum(len(text) for turn in messages for text in turn.values())
        encode = partial(tokenizer.encode_chat, messages)
    elif isinstance(prompt, str):
        length = len(prompt)
        encode = partial(tokenizer.encode, prompt, special)
    else:
        return prompt
    if length > LONGEST_TOKEN * max_length:
        raise InvalidRequest(
            f"a prompt of {length} characters exceeds the model's maximum length of {max_length} tokens"
        )
    return await asyncio.to_thread(encode)


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"the text has a lone surrogate at character {error.start}") from None


class ByteTokenizer:
    """The sim engine's tokenizer: a token is a byte of UTF-8, and one more ends a text."""

    EOS = 256

    def encode(self, text: str, special: bool = True) -> list[int]:
        return list(_utf8(text))

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        turns = "".join(f"{message['role']}: {message['content']}\n" for message in messages)
        return self.encode(f"{turns}assistant: ")

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        if special:
            return b"".join(
                b"<eos>" if id == self.EOS else bytes([id]) for id in ids if id <= self.EOS
            ).decode(errors="replace")
        return bytes(id for id in ids if id < self.EOS).decode(errors="replace")

    def token_text(self, id: int) -> str:
        return self.decode([id], special=True)

    def files(self) -> TokenizerFiles:
        return TokenizerFiles()


class ModelTokenizer:
    """A Hugging Face model's own tokenizer."""

    def __init__(self, inner: Any, name: str) -> None:
        self._inner = inner
        # The first call switches off any saved truncation and padding. Later ones change nothing,
        # which is what makes them safe in threads.
        self._anchor = self.encode("a", special=False)
        if not set(self._anchor) - set(inner.all_special_ids):
            raise ConfigError(f"the model {name!r} has no tokenizer files")
        self._anchor_length = len(self.decode(self._anchor, special=True))

    def encode(self, text: str, special: bool = True) -> list[int]:
        _utf8(text)  # refuses a lone surrogate
        return list(self._inner.encode(text, add_special_tokens=special, verbose=False))

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self._inner.chat_template:
            raise InvalidRequest("the model has no chat template: send it a plain prompt")
        try:
            text = self._inner.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is a program, and refuses by raising what it likes
            raise InvalidRequest(f"the model's chat template refused the messages: {error}") from None
        return self.encode(text, special=False)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return str(
            self._inner.decode(list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        )

    def token_text(self, id: int) -> str:
        # SentencePiece drops the space that starts a text, so put a token before this one.
        return self.decode([*self._anchor, id], special=True)[self._anchor_length :]

    def files(self) -> TokenizerFiles | None:
        with LOADING:
            from transformers import PreTrainedTokenizerFast

        inner = self._inner
        used = ("encode", "_encode_plus", "apply_chat_template", "decode", "_decode")
        if any(
            getattr(type(inner), name, None) is not getattr(PreTrainedTokenizerFast, name) for name in used
        ):
            return None
        special = {role: token for role, token in inner.special_tokens_map.items() if isinstance(token, str)}
        definition = inner.backend_tokenizer.to_str()
        return TokenizerFiles(definition, inner.chat_template, special, bool(inner.split_special_tokens))
