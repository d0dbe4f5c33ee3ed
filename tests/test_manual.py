"""The manual's scripts and commands run as they are printed, and its links lead somewhere.

A Python block that begins with `# NAME.py` is a file. The `sh` blocks of a page are one shell
session, except that those which begin with `# on HOST` run side by side.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from aiops.spawn import child_environment
from tests.support import free_port

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "bench/README.md"]
OUTPUTS = {
    "tutorial": [r"1 trainer\(s\), 192 steps, 9\d%", r"(?s)(2 trainer\(s\), 96 steps, 9\d%.*){2}"],
    "guides/from-ddp": [r"mean loss 0\.0000", r"(?s)ends with (\S+)\n.*ends with \1"],
    "guides/from-torchrec": [r"loss 0\.0\d, 1000 users"],
    "guides/slow-links": [
        r"(?s)hide: loss 0\.0.* 27 MB.*shrink: loss 0\.0.* 7 MB.*seldom: .* 2 MB"
    ],
    "guides/failures": [r"rank 1 starts at step 50", r"(?s)ends with (\S+)\n.*ends with \1"],
    "guides/replicas": [r"after 100 steps, all weights are \{100\.0\}", r"It would survive"],
    "guides/deploying": [r"rank 0 of 2 has \[0\.5 0\.5\]", r"Job hello: Sync, step 30"],
    "guides/frameworks": [r"final loss 0\.\d\d"],
    "guides/serving": [
        r"loaded: \['head.bias', 'user', 'item'\] new: \['head.weight', 'city'\]",
        r"step 600: \d+ items changed, 100% right",
        r"deleted job 'monday'",
    ],
}
MARKS = {"guides/frameworks": pytest.mark.frameworks}


def session_of(page):
    script, hosts = "", ""
    for block in [*re.findall(r"```sh\n(.*?)```", page, re.DOTALL), ""]:
        if block.startswith("# on "):
            script, hosts = (
                f"{script}({block}) &\nhosts+=($!)\n",
                'for h in "${hosts[@]}"; do wait $h; done\n',
            )
        else:
            script, hosts = script + hosts + block, ""
    for port in ("7164", "29500"):
        script = script.replace(port, str(free_port()))
    return script.replace("10.0.0.1", "127.0.0.1")


@pytest.mark.timeout(200)
@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in OUTPUTS])
def test_a_page_runs(name, tmp_path):
    page = (ROOT / f"docs/{name}.md").read_text()
    for source, file in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", page, re.DOTALL):
        (tmp_path / file).write_text(source)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with (
        (tmp_path / "output").open("a") as output,
        subprocess.Popen(
            ["bash", "-ec", session_of(page)],
            cwd=tmp_path,
            env=child_environment() | {"PATH": path, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            start_new_session=True,
        ) as shell,
    ):
        try:
            assert shell.wait(190) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    printed = (tmp_path / "output").read_text()
    assert all(re.search(pattern, printed) for pattern in OUTPUTS[name]), printed


def test_every_link_leads_somewhere():
    def prose(page):
        return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings}

    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {file}#{anchor}")
    assert not broken
