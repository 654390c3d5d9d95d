import json

import pytest

from p2node._libsql.requests import Malformed, PipelineBody, parse_body, parse_events_query


def with_value(text):
    return f'{{"requests": [{{"type": "execute", "stmt": {{"sql": "", "args": [{text}]}}}}]}}'


def with_condition(text):
    step = f'{{"stmt": {{"sql": ""}}, "condition": {text}}}'
    return f'{{"requests": [{{"type": "batch", "batch": {{"steps": [{step}]}}}}]}}'


def nested(depth):
    return '{"type": "not", "cond": ' * depth + '{"type": "is_autocommit"}' + "}" * depth


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('{"type": "float", "value": 3}', 3.0),
        ('{"value": -1e999, "type": "float"}', float("-inf")),
        ('{"type": "integer", "value": "-9223372036854775808"}', -(2**63)),
        ('{"type": "blob", "base64": "AP8"}', b"\0\xff"),
        ('{"type": "blob", "base64": "AP8="}', b"\0\xff"),
        ('{"type": "null", "value": null, "later": 1}', None),
    ],
)
def test_values_as_clients_write_them(text, value):
    assert repr(parse_body(PipelineBody, with_value(text).encode()).requests[0].stmt.args[0].value) == repr(value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "truncated"),
        ('{"requests": [{"type": "open"}]}', r"requests\[0\].type"),
        ('{"requests": [{"type": "sequence", "sql": "", "sql_id": 1}]}', "either sql or sql_id"),
        (json.dumps({"requests": [{"type": "close"}] * 10_001}), "limit of 10,000"),
        (with_value('{"type": "integer", "value": "9223372036854775808"}'), "64 bits"),
        (with_value('{"type": "integer", "value": "1_0"}'), "64 bits"),
        (with_value('{"type": "float", "value": null}'), "must be a number"),
        (with_value('{"type": "text", "value": "\\udc00"}'), "surrogate|escape"),
        (with_value('{"type": "blob", "base64": "A!AA"}'), "base64"),
        (with_condition('{"type": "ok", "step": 0}'), "earlier step"),
        (with_condition(nested(200)), "limit of 200"),
        (with_condition(nested(100_000)), "nested too deeply"),
    ],
    ids=range(12),
)
def test_a_malformed_body_names_its_fault(text, cause):
    with pytest.raises(Malformed, match=cause):
        parse_body(PipelineBody, text.encode())


def test_a_body_may_start_with_a_byte_order_mark():
    assert parse_body(PipelineBody, '{"requests": []}'.encode("utf-8-sig")).requests == []


def test_a_query_string_has_the_fields_of_a_body():
    body = parse_events_query(b'sql=SELECT+%3F&args=[{"type":"text","value":"%C3%BC"}]&initial=false&every=0.5')
    assert (body.sql, body.args[0].value, body.initial, body.every) == ("SELECT ?", "ü", False, 0.5)
    for query in b"", b"sql=%FF", b"sql=x&every=0", b"sql=x&inital=false":
        with pytest.raises(Malformed):
            parse_events_query(query)
