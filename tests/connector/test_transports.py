import sys

import pytest

from tests.connector.conformance import Conformance, StagedConformance

linux = pytest.mark.skipif(sys.platform != "linux", reason="process_vm_readv is Linux's")


class TestTcp(Conformance):
    transport = "tcp"


class TestStagedTcp(StagedConformance):
    transport = "tcp"


@linux
class TestShm(Conformance):
    transport = "shm"


@linux
class TestStagedShm(StagedConformance):
    transport = "shm"
