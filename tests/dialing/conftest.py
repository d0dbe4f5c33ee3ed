from tests.device.conftest import simulated_cupy  # noqa: F401
