"""Tokens to text, one at a time, up to a stop string."""

from pdmesh.request import Sampling, Token
from pdmesh.text.tokenizer import Tokenizer

BROKEN = "\ufffd"  # what the start of a character decodes to, until the rest of it comes
CHARACTER = 4  # a character spans at most this many tokens
WINDOW = 32  # never decode more tokens than this at once


class Detokenizer:
    """The text of one choice. A token's text depends on those before it, so a few are kept as context."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], sampling: Sampling) -> None:
        self._decode = tokenizer.decode
        self._stops = sampling.stop
        self._too_early = sampling.min_tokens  # tokens to go before a stop string counts
        self._held = ""  # it may turn out to be the start of a stop string
        self._window: list[int] = []
        for length in range(1, 2 * CHARACTER + 1):
            if (text := self._decode(prompt[-length:])) and BROKEN not in text:
                self._window = prompt[-length:]
                break
        self._context = len(self._window)  # tokens of the window whose text is all taken
        self._taken = len(self._decode(self._window))  # characters

    def push(self, token: Token) -> tuple[str, bool]:
        """The text that is now safe to send, and whether a stop string has ended the choice."""
        if token.finish_reason != "stop":  # EOS and stop ids are not part of the answer
            self._window.append(token.id)
        last = token.finish_reason is not None
        text = self._held + self._take(last)
        self._too_early -= 1
        if self._too_early < 0:
            found = (text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops)
            if starts := [start for start in found if start >= 0]:
                self._held = ""
                return text[: min(starts)], True
        safe = len(text) if last else min((_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe], False

    def _take(self, last: bool) -> str:
        """The characters that the window has gained. It then slides, if it can or must."""
        text = self._decode(self._window)
        whole = text if last else text.rstrip(BROKEN)
        if whole == text and len(text) > self._taken:
            keep, unfinished = self._window[self._context :], 0
        elif len(self._window) >= WINDOW:  # only the very last character can still be completed
            keep, unfinished = self._window[-CHARACTER:], int(whole != text)
        else:
            new = whole[self._taken :]
            self._taken += len(new)
            return new
        new = text[self._taken : len(text) - unfinished]
        self._window, self._context = keep, 0 if unfinished else len(keep)
        self._taken = max(0, len(self._decode(keep)) - unfinished)
        return new


def _overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
