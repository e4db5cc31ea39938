"""One of the rig's engines, driven over a pipe, around whichever pdmesh is first on the path."""

import sys
from multiprocessing.connection import Connection

from tests.vllm import rig


class EnginePuppet:
    def start(self, model, **options):
        self._engine = rig.Engine(model, **options)

    def prefill(self, prompt):
        return self._engine.prefill(prompt)

    def decode(self, prompt, params):
        return self._engine.decode(prompt, params)

    def stop(self):
        """Returns the connector's statistics, once nothing is held."""
        with self._engine:
            rig.settle(self._engine)
        return self._engine.seen

    def sources(self):
        return [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "pdmesh"]


if __name__ == "__main__":
    puppet, connection = EnginePuppet(), Connection(int(sys.argv[1]))
    while True:
        method, arguments, options = connection.recv()
        try:
            connection.send((None, getattr(puppet, method)(*arguments, **options)))
        except Exception as error:
            connection.send((type(error).__name__, str(error)))
