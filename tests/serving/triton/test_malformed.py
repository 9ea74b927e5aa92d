"""JSON that a caller got wrong is answered with status 400."""

import json
import urllib.error
import urllib.request

import pytest

TENSOR = {"name": "k", "datatype": "INT64", "shape": [1, 2], "data": [1, 2]}
GOOD = json.dumps({"inputs": [TENSOR]})
WRONG_VALUES = [None, True, 1.5, "text", {}, [None], ["text", "text"], [1], [1, 2, 3], [[], {}]]


def status_of(server, body):
    try:
        url = f"http://{server.address.url}/v2/models/m/infer"
        with urllib.request.urlopen(url, body.encode()) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        with error:
            assert json.load(error)["error"]
        return error.code


def cut_short():
    return [GOOD[:length] for length in range(1, len(GOOD))]


def with_a_wrong_value():
    tensors = [TENSOR | {key: value} for key in TENSOR for value in WRONG_VALUES]
    requests = [{"inputs": [tensor]} for tensor in tensors] + [{"inputs": v} for v in WRONG_VALUES]
    return list(map(json.dumps, requests))


def with_a_missing_key():
    tensors = [{key: TENSOR[key] for key in TENSOR if key != missing} for missing in TENSOR]
    return ["{}", "[]", *(json.dumps({"inputs": [tensor]}) for tensor in tensors)]


@pytest.mark.parametrize("bodies", [cut_short, with_a_wrong_value, with_a_missing_key])
def test_malformed_json_is_the_callers_fault(server, bodies):
    assert [body for body in bodies() if status_of(server, body) != 400] == []
    assert status_of(server, GOOD) == 200
