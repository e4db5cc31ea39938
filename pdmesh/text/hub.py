"""A guard around loads from a folder or the Hugging Face hub, with errors that name the cause."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pdmesh.errors import ConfigError

# While transformers imports or loads, it changes the whole process (torch's default dtype and
# initialisers, its own lazy modules). This lock guards that state, so it too is one for the process.
LOADING = threading.RLock()


@contextmanager
def loading(name: str, part: str) -> Iterator[str]:
    """Yield what to give `from_pretrained`, and turn its many kinds of failure into ConfigError."""
    try:
        folder = Path(name).expanduser()
        if not name.strip():
            raise ConfigError("model.name is empty")
        if folder.is_dir():
            if not (folder / "config.json").is_file():
                raise ConfigError(f"the model folder {name!r} has no config.json")
        elif folder.exists():
            raise ConfigError(f"the model {name!r} is a file: give the folder that holds its config.json")
        elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise ConfigError(f"the model folder {name!r} does not exist")
        with LOADING:
            yield str(folder) if folder.is_dir() else name
    except ConfigError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split("\n\n")[0].split()) or type(error).__name__
        raise ConfigError(f"cannot load the {part} of {name!r}: {cause}") from error
