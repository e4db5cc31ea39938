"""The two promises, as tests: programs written against a release keep working, and what it stored opens.

Each release has a folder here, which its own code wrote and which is never edited afterwards. `test_surface`
and `test_stored` check today's code against those folders. The `test_mixed_*` system tests take each release
from git and run it beside today's code. All reach pdmesh only as a user does, so that no move or renaming of
internals touches them. A failure means that the change breaks a promise: mend the change.

To add a release, append its commit to RELEASES, run this (it needs redis-server), and commit the new folder:

    python -m tests.releases.record COMMIT

Names, flags, keys, metrics and wire messages are discovered. Routes, vLLM's options and the objects that
calls return are found by trying them, so first add the release's new ones to the lists in `surface/`.
"""

from pathlib import Path

RELEASES = ["bc05fd8"]

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
