from tests.engine.conftest import one_thread  # noqa: F401 - a fixture
