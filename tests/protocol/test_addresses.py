import pytest

import aiops
from aiops.protocol.addresses import parse_address, split_addresses


def parsed(text):
    return [parse_address(each.strip()) for each in split_addresses(text)]


@pytest.mark.parametrize("between", [",", ", ", "\n", "\r\n", ",\n"])
def test_a_list_of_addresses(between):
    text = between.join(["ps-1.example", "10.0.0.2:80", "[::1]:81"])
    assert parsed(text) == [("ps-1.example", 7164), ("10.0.0.2", 80), ("::1", 81)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("head,node[01,03-05]", r"'node\[01,03-05\]' is a range of hosts"),
        ("node[1-2]:7164", r"'node\[1-2\]:7164' is a range of hosts"),
        ("node:7164,7165", "'7165' is not a server's address"),
        ("node 7164", "'node 7164' is not a server's address"),
    ],
)
def test_what_is_no_address_is_quoted_whole(text, words):
    with pytest.raises(aiops.InvalidArgument, match=words):
        parsed(text)
