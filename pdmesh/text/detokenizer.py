"""The incremental detokenizer: tokens to text, one at a time, up to a stop string."""

from pdmesh.request import Sampling, Token
from pdmesh.text.tokenizer import Tokenizer

REPLACEMENT = "\ufffd"  # what the start of a character decodes to, until the rest of it comes
MAX_CHARACTER_TOKENS = 4
WINDOW = 32  # never decode more tokens than this at once


class Detokenizer:
    """The text of one choice. A token's text depends on those before it, so a few are kept as context."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], sampling: Sampling) -> None:
        self._decode = tokenizer.decode
        self._stops = sampling.stop
        self._min_tokens_left = sampling.min_tokens  # tokens to go before a stop string counts
        self._held = ""  # it may turn out to be the start of a stop string
        self._window: list[int] = []
        # Start from the shortest end of the prompt that is whole characters.
        for length in range(1, 2 * MAX_CHARACTER_TOKENS + 1):
            text = self._decode(prompt[-length:])
            if text and REPLACEMENT not in text:
                self._window = prompt[-length:]
                break
        self._context = len(self._window)  # tokens of the window whose text is all taken
        self._read_offset = len(self._decode(self._window))  # characters

    def push(self, token: Token) -> tuple[str, bool]:
        """The text that is now safe to send, and whether a stop string has ended the choice."""
        if token.finish_reason != "stop":  # EOS and stop ids are not part of the answer
            self._window.append(token.id)
        last = token.finish_reason is not None
        text = self._held + self._read_new_text(last)
        self._min_tokens_left -= 1
        if self._min_tokens_left < 0:
            found = (text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops)
            if starts := [start for start in found if start >= 0]:
                self._held = ""
                return text[: min(starts)], True
        safe = len(text) if last else min((_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe], False

    def _read_new_text(self, last: bool) -> str:
        """The characters that the window has gained. It then slides, if it can or must."""
        text = self._decode(self._window)
        whole = text if last else text.rstrip(REPLACEMENT)
        if whole == text and len(text) > self._read_offset:
            keep = self._window[self._context :]
            unfinished = 0  # characters
        elif len(self._window) >= WINDOW:  # only the very last character can still be completed
            keep = self._window[-MAX_CHARACTER_TOKENS:]
            unfinished = 0 if whole == text else 1
        else:
            new = whole[self._read_offset :]
            self._read_offset += len(new)
            return new
        new = text[self._read_offset : len(text) - unfinished]
        self._window = keep
        self._context = 0 if unfinished else len(keep)
        self._read_offset = max(0, len(self._decode(keep)) - unfinished)
        return new


def _overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
