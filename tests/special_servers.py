import contextlib
import ssl
import types

import pytest
import trustme

from aiops.spawn import ServerProcess

TOKEN = "correct horse battery staple"


@pytest.fixture(scope="session")
def special(tmp_path_factory):
    """Servers with settings of their own, which start side by side: `guarded` has a token,
    `encrypted` has TLS and client certificates too, and `small` has low limits and --insecure."""
    folder, authority = tmp_path_factory.mktemp("special"), trustme.CA()
    (folder / "token").write_text(TOKEN + "\n")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")

    def tls(trusting=authority, certified_by=authority):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.configure_trust(context)
        if certified_by is not None:
            certified_by.issue_cert("trainer").configure_cert(context)
        return context

    token = ["--token-file", f"{folder}/token"]
    flags = {
        "guarded": token,
        "encrypted": [
            *token,
            *("--tls-cert", f"{folder}/cert.pem", "--tls-key", f"{folder}/key.pem"),
            *("--tls-client-ca", f"{folder}/ca.pem"),
        ],
        "small": ["--max-memory", "8M", "--max-connections", "3", "--grace", "0.1", "--insecure"],
    }
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("ab"))
        processes = {
            name: stack.enter_context(ServerProcess([*args, "--log-level", "debug"], stderr=log))
            for name, args in flags.items()
        }
        yield types.SimpleNamespace(
            **{name: process.wait_until_ready() for name, process in processes.items()},
            processes=processes,
            token=TOKEN,
            tls=tls,
            log=folder / "log",
        )
    assert "Traceback" not in (folder / "log").read_text()
    assert TOKEN not in (folder / "log").read_text()
