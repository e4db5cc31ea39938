"""Whether this Python and its torch have a GPU that the suite can use.

    python -m tests.gpu.machine DEVICE

That prints why not, or nothing. It works on Python 3.9 and later, with nothing installed.
"""

import sys
import warnings

from tests.gpu.parts import REHEARSAL

LEAST_PYTHON, LEAST_TORCH = (3, 11), "2.11"
ANOTHER = "name another Python, as in PYTHON=.venv/bin/python"


def obstacle(device):
    if device == REHEARSAL:
        return ""
    try:
        import torch
    except (ImportError, OSError) as error:
        return f"found no GPU: {sys.executable} cannot import torch ({error}); {ANOTHER}"
    with warnings.catch_warnings(record=True) as complaints:  # such as that the driver is too old
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available and not (torch.version.cuda or torch.version.hip):
        return f"found no GPU: torch {torch.__version__} is built without CUDA; {ANOTHER}"
    if not available:
        why = complaints[0].message if complaints else "check nvidia-smi and CUDA_VISIBLE_DEVICES"
        return f"found no GPU: torch {torch.__version__} sees none; {why}"
    if sys.version_info < LEAST_PYTHON or torch.__version__ < LEAST_TORCH:
        have = f"{sys.executable} is {sys.version.split()[0]} with torch {torch.__version__}"
        return f"the suite needs Python 3.11 and torch {LEAST_TORCH} or later, and {have}"
    try:
        works = torch.ones(2, device=device).add(1).is_cuda
    except RuntimeError as error:
        return f"found no GPU that works as {device}: {str(error).splitlines()[0]}"
    return "" if works else f"found no GPU: {device} is not one"


def describe(device):
    if device == REHEARSAL:
        return "the lazy GPU, a stand-in that is no evidence about hardware"
    import torch

    name, count = torch.cuda.get_device_name(device), torch.cuda.device_count()
    return f"{name} ({device}, of {count}), CUDA {torch.version.cuda}, torch {torch.__version__}"


if __name__ == "__main__":
    print(obstacle(sys.argv[1]))
