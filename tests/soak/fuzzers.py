"""What is fuzzed. `python -m tests.soak.fuzzers TARGET CORPUS [libFuzzer options]` runs one.

With a file in place of the folder CORPUS, it replays that input.
"""

import sys
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["elements", "overlog", "p2node._wire", "p2node._addresses"]):
    from elements.codec import Encoder
    from elements.errors import CodecError
    from elements.fusion import fuse
    from elements.values import ID, Fact
    from overlog import Source, compile_sources
    from overlog.errors import RuleError
    from overlog.sources import decode
    from p2node._client.sockets import read_tuple, read_welcome
    from p2node._wire import Frames, Member, ProtocolError, Tunnel, frame, greeting, parse_greeting

ROOT = Path(__file__).parents[2]
ME = Member("127.0.0.1:1", ID(1), 1, "cluster", "0.1.0", (("db", 2, 1), ("ring", 1, 1)))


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
        ("welcome", ME.address, f"{ME.address}/client"),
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
        fuse([strand], is_timed=False)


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


TARGETS = {"frames": (frames, frame_examples), "rules": (rules, rule_examples)}

if __name__ == "__main__":
    (target, examples), corpus = TARGETS[sys.argv.pop(1)], Path(sys.argv[1])
    if not corpus.is_file():
        corpus.mkdir(exist_ok=True)
        for number, example in enumerate(examples()):
            (corpus / f"example{number}").write_bytes(example)
    atheris.Setup(sys.argv, target)
    atheris.Fuzz()
