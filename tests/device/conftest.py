import gc
import sys

import pytest

from aiops.device import cuda
from tests.device import late_gpu

real_driver = cuda._driver


def forget_cupy():
    for cached in (cuda.cupy, cuda._spare_events, cuda._log_refusal):
        cached.cache_clear()
    cuda._copy_streams.clear()


@pytest.fixture
def simulated_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", late_gpu)
    cuda._driver = lambda: late_gpu  # For good: buffers are unpinned after their test has ended.
    forget_cupy()
    late_gpu.contexts.clear()
    late_gpu.set_device(0)  # Or unpinning old buffers would leave this thread on their GPU.
    for record in (late_gpu.waits_on_main_thread, late_gpu.calls):
        record.clear()
    yield late_gpu
    forget_cupy()
    assert not late_gpu.waits_on_main_thread


@pytest.fixture
def real_cupy():
    cupy = pytest.importorskip("cupy")
    if not cupy.is_available():
        pytest.skip("there is no GPU")
    gc.collect()  # Unpinning what earlier tests have left may wait for a stream that is held.
    cuda._driver = real_driver  # Only now: the simulated GPU's buffers need the simulated one.
    return cupy


@pytest.fixture(params=["simulated_cupy", pytest.param("real_cupy", marks=pytest.mark.gpu)])
def cp(request):
    """CuPy, with a current stream that is not the default one."""
    cupy = request.getfixturevalue(request.param)
    with cupy.cuda.Stream(non_blocking=True):
        yield cupy
