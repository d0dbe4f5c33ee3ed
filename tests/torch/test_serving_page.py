"""The commands of docs/serving.md, as they are printed."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from aiops.spawn import child_environment
from tests.support import free_port

PAGE = (Path(__file__).parents[2] / "docs/serving.md").read_text()


def test_the_whole_cycle(tmp_path):
    for source, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(source)
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", "-ec", script.replace("7164", str(free_port()))],
        cwd=tmp_path,
        env=child_environment() | {"PATH": path},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            status = shell.wait(80)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        output = shell.stdout.read()
    assert status == 0
    assert "loaded: ['head.bias', 'user', 'item'] new: ['head.weight', 'city']" in output
    assert re.search(r"step 600: \d+ items changed, 100% right", output)
    assert "deleted job 'monday'" in output
