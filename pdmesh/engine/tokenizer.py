"""Text to token ids and back. Every method may be called from any thread."""

from collections.abc import Sequence
from typing import Any, Protocol

from pdmesh.config.schema import ModelConfig
from pdmesh.engine.hub import loading
from pdmesh.errors import ConfigError, InvalidRequest


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]:
        """A prompt, with the special tokens that the model expects at its start."""
        ...

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """A conversation, up to where the assistant's answer begins."""
        ...

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are left out, and bytes that are not UTF-8 become U+FFFD."""
        ...

    def token_text(self, id: int) -> str:
        """One token as it reads in the middle of a text. A special token gives its name."""
        ...


def load_tokenizer(model: ModelConfig) -> Tokenizer:
    return ByteTokenizer() if model.engine == "sim" else ModelTokenizer(model.name)


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"the text has a lone surrogate at character {error.start}") from None


class ByteTokenizer:
    """The sim engine's: a token is a byte of UTF-8, and one more ends a text."""

    EOS = 256

    def encode(self, text: str) -> list[int]:
        return list(_utf8(text))

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        turns = "".join(f"{message['role']}: {message['content']}\n" for message in messages)
        return self.encode(f"{turns}assistant: ")

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(id for id in ids if id < self.EOS).decode(errors="replace")

    def token_text(self, id: int) -> str:
        return "<eos>" if id == self.EOS else self.decode([id])


class ModelTokenizer:
    """A Hugging Face model's own."""

    def __init__(self, name: str) -> None:
        with loading(name, "tokenizer") as source:
            from transformers import AutoTokenizer

            self._inner: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            # The first call switches off any saved truncation and padding. Later ones change nothing,
            # which is what makes them safe in threads.
            self._anchor = self._encode("a", special=False)
            if not set(self._anchor) - set(self._inner.all_special_ids):
                raise ConfigError(f"the model {name!r} has no tokenizer files")
            self._anchor_length = len(self._decode(self._anchor, special=True))

    def encode(self, text: str) -> list[int]:
        return self._encode(text, special=True)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self._inner.chat_template:
            raise InvalidRequest("the model has no chat template: send it a plain prompt")
        try:
            text = self._inner.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is a program, and refuses by raising what it likes
            raise InvalidRequest(f"the model's chat template refused the messages: {error}") from None
        return self._encode(text, special=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self._decode(ids, special=False)

    def token_text(self, id: int) -> str:
        # SentencePiece drops the space that starts a text, so put a token before this one.
        return self._decode([*self._anchor, id], special=True)[self._anchor_length :]

    def _encode(self, text: str, special: bool) -> list[int]:
        _utf8(text)
        return list(self._inner.encode(text, add_special_tokens=special, verbose=False))

    def _decode(self, ids: Sequence[int], special: bool) -> str:
        return str(
            self._inner.decode(list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        )
