"""Log records as lines. A record is always one line, so no text that a client sends can forge another."""

import json
import logging
import re
from datetime import UTC, datetime

LIBRARIES = ("transformers", "huggingface_hub", "ray")  # each prints its records itself, in its own format
_WORD = re.compile(r"[\w.:/@+=-]+", re.A)


def one_line(text: str) -> str:
    """Escape line breaks, and whatever else would drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class TextLines(logging.Formatter):
    """A formatter of records as lines of text, each naming the node and the request."""

    def __init__(self, node: str) -> None:
        super().__init__()
        self._node = node

    def format(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record, "%X"), self._node, record.levelname]
        if request := str(getattr(record, "request_id", "")):
            words.append(f"[{request if _WORD.fullmatch(request) else json.dumps(request)}]")
        line = " ".join([*words, record.getMessage()])
        if record.exc_info:
            line += f"\n{self.formatException(record.exc_info)}"
        return one_line(line)


class JsonLines(logging.Formatter):
    """A formatter of records as JSON objects, one a line."""

    def __init__(self, node: str) -> None:
        super().__init__()
        self._node = node

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "node": getattr(record, "node", self._node),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if request := str(getattr(record, "request_id", "")):
            fields["request_id"] = request
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields)  # in ASCII, since some readers also split lines at U+2028


FORMATS = {"text": TextLines, "json": JsonLines}


def adopt_libraries() -> None:
    """Send the records of the LIBRARIES imported so far through the process's own handler."""
    for logger in map(logging.getLogger, LIBRARIES):
        logger.handlers, logger.propagate = [], True
