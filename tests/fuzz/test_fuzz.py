"""The fuzz targets on a few hundred inputs. `python -m tests.fuzz` gives them many more."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiops.server.requests.dispatch import REQUESTS
from tests.fuzz.conversations import CONVERSATIONS
from tests.fuzz.decoder import decode_frames
from tests.fuzz.handlers import EDIT_BYTES, serve_requests


def test_the_unedited_frames_are_valid():
    seen = decode_frames(b"\2")
    assert [each[0] for each in seen if type(each) is tuple] == [*"ababccd"]
    assert "refused" not in seen


@settings(max_examples=400)
@given(st.binary(min_size=4, max_size=40))
def test_the_decoder_takes_any_bytes(data):
    decode_frames(data)


@pytest.mark.parametrize("transport", [0, 128, 192, 248])
@pytest.mark.parametrize("number", range(len(CONVERSATIONS)))
def test_an_unedited_conversation_is_valid(number, transport):
    errors = serve_requests(bytes([transport + number]))
    assert [error.fields["code"] for error in errors] == ["job_deleted"]


def test_the_conversations_hold_every_request():
    assert {line.op for lines in CONVERSATIONS for line in lines} == set(REQUESTS)


@settings(max_examples=300)
@given(st.randoms(use_true_random=True), st.integers(1, 4))
def test_a_spoiled_conversation_harms_nobody_else(random, edits):
    serve_requests(random.randbytes(1 + EDIT_BYTES * edits))
