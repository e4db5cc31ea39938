"""The parts of the suite. Each is a line of the report, and runs in a process of its own."""

from typing import NamedTuple

REHEARSAL = "lazy"  # as the device, it runs the whole suite on the lazy GPU


class Part(NamedTuple):
    """Of these files, only the tests that take the `gpu` fixture run."""

    title: str
    paths: tuple[str, ...]
    twice: bool = False  # on an idle GPU and then on a busy one: see `RealGpu`


# The most basic come first, since they explain the failures of the others.
PARTS = {
    "memory": Part(
        "pools and pinned memory",
        ("tests/data/test_memory.py", "tests/data/test_addresses.py", "tests/bench/link/test_workload.py"),
        twice=True,
    ),
    "staging": Part(
        "three staging modes, and after= events",
        (
            "tests/connector/test_gpu.py",
            "tests/connector/test_gathering.py",
            "tests/integrations/vllm/test_steps.py",
            "tests/integrations/sglang/test_transfers.py",
        ),
        twice=True,
    ),
    "graphs": Part(
        "attention kernels and CUDA graphs", ("tests/data/test_device.py", "tests/gpu/test_kernels.py")
    ),
    "answers": Part("exact answers, whole and split", ("tests/gpu/test_answers.py",)),
    "tiers": Part(
        "host and disk tiers", ("tests/cache/tiers/test_gpu.py", "tests/engine/test_gpu.py"), twice=True
    ),
    "speeds": Part("bench transfer, and GPUDirect", ("tests/gpu/test_speeds.py",)),
    "ipc": Part("ipc between two processes, and doctor", ("tests/ipc",)),
}
