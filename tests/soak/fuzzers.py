"""What is fuzzed. `python -m tests.soak.fuzzers TARGET CORPUS [libFuzzer options]` runs one.

With a file in place of the folder CORPUS, it replays that input.
"""

import json
import re
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random

import atheris
import msgspec

with atheris.instrument_imports(include=["elements", "overlog", "p2node"]):
    from elements.codec import Encoder
    from elements.errors import CodecError
    from elements.fusion import fuse
    from elements.values import ID, Fact
    from overlog import Source, compile_sources
    from overlog.errors import RuleError
    from overlog.sources import decode
    from p2node._client.sockets import read_tuple, read_welcome
    from p2node._libsql import requests
    from p2node._libsql.values import written
    from p2node._network.member import Member
    from p2node._wire import Frames, ProtocolError, Tunnel, frame, greeting, parse_greeting

ROOT = Path(__file__).parents[2]
ME = Member("127.0.0.1:1", ID(1), 1, "cluster", "0.1.0", (("db", 2, 1), ("ring", 2, 2)))
VALUES = b'_ X @X null true infinity 0 -1 0.5 1e999 0x1I "" [] [X] t(X) count<*> min<X> 1/0 1<<9999 f_now()'
RULE_TOKENS = [  # How to find each kind, and some more of that kind.
    (rb"\b[A-Z_]\w*", VALUES),
    (rb'\b\d+(\.\d+)?|"[^"]*"|\binfinity', VALUES),
    (rb"\b[a-z][\w:#]*(?=\()", b"periodic sys::ready sys::linkReset materialize watch keys f_size t#insert t#delete"),
    (rb":=|[=!<>]=|[-+*<>]", b":= == != < + - * / % << && ||"),
    (rb"(?<=,) |(?<=:-) |(?m:^)", b"notin\t delete\t durable\t X,"),
    (rb", *[\w@]+(?=[,)])", b",X,X ,_"),
    (rb"\b[a-z]\w*\([^()]*\)", b"periodic(@N,_,1) t(@N) t(@X,N) X:=1 X==X"),
]
JSON_VALUES = (
    rb'null true 0 -1 1e999 -0.0 9223372036854775808 "9223372036854775808" "" "=" "\ud800" "\u0000" [] {} [[]]'
)
JSON_TOKENS = [
    (rb'(?<=: )(?:"[^"]*"|[-\w.]+)|\{[^{}]*\}|\[[^][]*\]', JSON_VALUES),
    (rb'(?<="type": )"\w+"', b'"and" "not" "error" "float" "integer" "blob" "batch"'),
    (rb'"\w+"(?=:)', b'"cond" "conds" "step" "value" "base64" "sql" "sql_id"'),
]


def _cut(data, size):
    """The values that arrive, encoded again so that NaN equals itself, and then the refusal if there is one."""
    frames, found = Frames(Tunnel()), []
    try:
        for start in range(0, len(data), size):
            frames.feed(data[start : start + size])
            for value in frames:
                _interpret(value)
                with suppress(CodecError):
                    found.append(frame(Encoder(), value))
    except ProtocolError as error:
        found.append(str(error))
    return found


def _interpret(value):
    for read in read_tuple, read_welcome:
        with suppress(ProtocolError):
            read(value)
    with suppress(ProtocolError):
        _, fields = parse_greeting(value)
        is_nested = fields and type(fields[0]) is tuple  # A caller's is, and the answer's is not.
        ME.check(Member.parse(fields[0] if is_nested else fields))


def frames(data):
    assert _cut(data, len(data) or 1) == _cut(data, 7), "the result depends on how the bytes arrive"


def frame_examples():
    other = ME._replace(address="[::1]:2", node_id=ID(2))
    values = None, True, -1, 2**70, 0.5, "é\ud800", b"\0", ID(3), Fact("f", ((1, ()),))
    tuples = frame(Encoder(), ("ping", values)) + frame(Encoder(), Fact("sys::dump", ("t",)))
    for kind, *fields in [
        ("client",),
        ("welcome", ME.address, f"{ME.address}/client", "cluster"),
        ("peer", tuple(other), ME.address),
        ("member", *other),
        ("rejected", "no"),
        ("busy", "later"),
    ]:
        yield from (greeting(kind, *fields), greeting(kind, *fields) + tuples)


def rules(data):
    """No bundled file can be included: compiling the database would take the time of a thousand inputs."""
    try:
        program = compile_sources([Source("fuzz.olg", decode(data))], {}, ())
    except RuleError as error:
        assert str(error)
        return
    for strand in program.strands:
        fuse(((strand,),), is_timed=False)


def rule_examples():
    """Whole, and also by paragraph, since short inputs run faster."""
    for path in sorted((ROOT / "examples").glob("*.olg")):
        lines = [
            line for line in path.read_bytes().splitlines(keepends=True) if not line.startswith((b"#include", b"//"))
        ]
        yield b"".join(lines)
        yield from b"".join(lines).split(b"\n\n")
    for path in sorted((ROOT / "docs").glob("*.md")):
        yield from (block.partition(b"```")[0] for block in path.read_bytes().split(b"```prolog\n")[1:])


def mutate_tokens(tokens, data, most_bytes, seed):
    """Few changes of bytes get past the parser. So mostly, swap a token for one of its own kind."""
    rng = Random(seed)
    pattern, others = rng.choice(tokens)
    if rng.random() < 0.25 or not (found := list(re.finditer(pattern, data))):
        return atheris.Mutate(data, most_bytes)
    old, new = rng.choice(found), rng.choice([rng.choice(found)[0], rng.choice(others.split(b" "))])
    return (data[: old.start()] + new + data[old.end() :])[:most_bytes]


def libsql(data):
    """Whatever is accepted can be used: its conditions have a truth, and its values can be sent back."""
    with suppress(requests.Malformed):
        _use(requests.parse_events_query(data))
    for kind in requests.PipelineBody, requests.CursorBody, requests.EventsBody:
        with suppress(requests.Malformed):
            _use(requests.parse_body(kind, data))


def _use(part):
    if isinstance(part, requests.Batch):
        for number, step in enumerate(part.steps):
            assert not step.condition or step.condition.holds(["ok"] * number, True) in (True, False)
    if isinstance(part, requests.Value):
        stmt = b'{"sql": "", "args": %b}' % msgspec.json.encode(written([part.value]))
        assert requests.parse_body(requests.EventsBody, stmt).args[0].value == part.value
    elif isinstance(part, list | msgspec.Struct):
        for each in part if isinstance(part, list) else msgspec.structs.astuple(part):
            _use(each)


def libsql_examples():
    values = [{"type": "null"}, {"type": "integer", "value": "-1"}, {"type": "float", "value": 0.5}]
    values += [{"type": "text", "value": "é"}, {"type": "blob", "base64": "AP8"}]
    stmt = {"sql": "SELECT :a", "args": values, "named_args": [{"name": "a", "value": values[1]}]}
    either = {"type": "or", "conds": [{"type": "ok", "step": 0}, {"type": "not", "cond": {"type": "is_autocommit"}}]}
    batch = {"steps": [{"stmt": stmt}, {"stmt": {"sql_id": 1, "want_rows": False}, "condition": either}]}
    each_kind = [{"type": "execute", "stmt": stmt}, {"type": "batch", "batch": batch}, {"type": "close"}]
    each_kind += [{"type": "store_sql", "sql_id": 1, "sql": ""}, {"type": "close_sql", "sql_id": 1}]
    each_kind += [{"type": "sequence", "sql": ";"}, {"type": "describe", "sql_id": 1}, {"type": "get_autocommit"}]
    bodies = [{"baton": "b", "requests": [request]} for request in each_kind]
    yield from (
        json.dumps(body).encode() for body in [*bodies, {"batch": batch}, stmt | {"every": 1, "initial": False}]
    )
    yield b'sql=SELECT+%3F&args=[{"type":"float","value":1e999}]&every=0.5'


TARGETS = {
    "frames": (frames, frame_examples, None),
    "rules": (rules, rule_examples, partial(mutate_tokens, RULE_TOKENS)),
    "libsql": (libsql, libsql_examples, partial(mutate_tokens, JSON_TOKENS)),
}

if __name__ == "__main__":
    (target, examples, mutate), corpus = TARGETS[sys.argv.pop(1)], Path(sys.argv[1])
    if not corpus.is_file():
        corpus.mkdir(exist_ok=True)
        for number, example in enumerate(examples()):
            (corpus / f"example{number}").write_bytes(example)
    atheris.Setup(sys.argv, target, **({"custom_mutator": mutate} if mutate else {}))
    atheris.Fuzz()
