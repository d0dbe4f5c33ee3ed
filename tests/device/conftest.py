import sys

import pytest

from aiops.device import cuda
from tests.device import late_gpu


@pytest.fixture
def simulated_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", late_gpu)
    cuda.cupy.cache_clear()
    late_gpu.waits_on_main_thread.clear()
    yield late_gpu
    cuda.cupy.cache_clear()
    assert not late_gpu.waits_on_main_thread


@pytest.fixture
def real_cupy():
    cupy = pytest.importorskip("cupy")
    if not cupy.is_available():
        pytest.skip("there is no GPU")
    return cupy


@pytest.fixture(params=["simulated_cupy", pytest.param("real_cupy", marks=pytest.mark.gpu)])
def cp(request):
    """CuPy, with a current stream that is not the default one."""
    cupy = request.getfixturevalue(request.param)
    with cupy.cuda.Stream(non_blocking=True):
        yield cupy
