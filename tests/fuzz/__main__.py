"""Coverage-guided fuzzing of the targets: `python -m tests.fuzz -max_total_time=120`, or a crash's file."""

import asyncio
import contextlib
import inspect
import logging
import sys

import atheris

import pdmesh.launch.embed  # noqa: F401
from tests.fuzz import targets

WATCHED = ("pdmesh.control", "pdmesh.connector", "pdmesh.mesh", "pdmesh.data.tcp", "pdmesh.layout")


def instrument():
    """After the imports, so that torch's stay as fast as they are."""
    for name, module in list(sys.modules.items()):
        if name.startswith(WATCHED):
            owners = [module, *(each for each in vars(module).values() if isinstance(each, type))]
            for function in {
                each for owner in owners for each in vars(owner).values() if inspect.isfunction(each)
            }:
                if function.__module__ == name:
                    atheris.instrument_func(function)


def main():
    logging.getLogger("pdmesh").setLevel(logging.ERROR)
    instrument()
    runner, stack = asyncio.Runner(), contextlib.AsyncExitStack()
    mesh, port = (
        runner.run(stack.enter_async_context(each.running())) for each in (targets.Mesh, targets.DataPort)
    )
    checks = [mesh.call, mesh.call, mesh.call, mesh.frames, port.requests, port.admission]

    def one(data):
        targets.replies(data)
        runner.run(checks[data[0] % len(checks) if data else 0](data[1:]))

    atheris.Setup([sys.argv[0], "-max_len=400", "-len_control=0", "-timeout=60", *sys.argv[1:]], one)
    atheris.Fuzz()


main()
