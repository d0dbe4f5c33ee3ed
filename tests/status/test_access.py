import json

from aiops import cli


def test_status_asks_through_tls_and_shows_a_refusal(special, capsys):
    folder = special.log.parent
    command = ["status", special.encrypted, "--json", "--interval", "0.01", "--timeout", "30"]
    command += ["--token-file", f"{folder}/token"]
    assert cli.main(command) == 1
    assert "uses TLS" in json.loads(capsys.readouterr().out)["unreachable"][0]["error"]
    command += ["--tls-ca", f"{folder}/ca.pem"]
    command += ["--tls-cert", f"{folder}/cert.pem", "--tls-key", f"{folder}/key.pem"]
    assert cli.main(command) == 0
    assert json.loads(capsys.readouterr().out)["shards"][0]["address"] == special.encrypted
