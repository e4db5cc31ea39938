"""A process that runs a release's code and one that runs today's, for the tests of mixed versions."""

import contextlib
import functools
import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest

from tests.releases import HERE, RELEASES, ROOT
from tests.releases.checkout import environment, extract


class RemoteError(Exception):
    """An exception in a puppet. Its text begins with the class's name."""


class Remote:
    """Each of its methods is the Puppet's of that name, in another process."""

    def __init__(self, connection):
        self._connection = connection

    def __getattr__(self, method):
        return functools.partial(self._call, method)

    def _call(self, method, /, *arguments, **options):
        self._connection.send((method, arguments, options))
        error, result = self._connection.recv()
        if error:
            raise RemoteError(f"{error}: {result}")
        return result


@contextlib.contextmanager
def running(tree):
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-P", HERE / "puppet.py", str(theirs.fileno())]
    with ours, subprocess.Popen(command, env=environment(tree), pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        try:
            yield Remote(ours)
        finally:
            process.kill()


@pytest.fixture(scope="module", params=RELEASES)
def puppets(request, tmp_path_factory):
    trees = {"old": extract(request.param, tmp_path_factory.mktemp(request.param)), "new": ROOT}
    with contextlib.ExitStack() as stack:
        yield {name: (stack.enter_context(running(tree)), tree) for name, tree in trees.items()}


@pytest.fixture
def versions(puppets):
    """The puppets "old" and "new". Neither may have imported a module from elsewhere, as from an install."""
    yield {name: puppet for name, (puppet, _) in puppets.items()}
    for puppet, tree in puppets.values():
        puppet.reset()
        assert {Path(file).is_relative_to(tree / "pdmesh") for file in puppet.sources()} == {True}
