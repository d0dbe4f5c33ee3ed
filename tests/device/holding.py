import threading

HOLD_SECONDS = 20


def hold(cp):
    """Stalls the current stream until the result is set. CUDA may wait for it when it allocates,
    so it also ends by itself."""
    gate = threading.Event()
    cp.cuda.get_current_stream().launch_host_func(gate.wait, HOLD_SECONDS)
    return gate
