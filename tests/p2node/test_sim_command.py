import pytest

from tests.p2node.commands import rule_file, run
from tests.p2node.processes import cli
from tests.support import tables

PROGRAM = (
    tables("heard 2,3")
    + """
    call  ping(@LANDMARK, N, f_now()) :- periodic(@N, _, 1), N != LANDMARK.
    note  heard(@N, From, At) :- ping(@N, From, At).
    tell  answer(@Client, count<*>, 6 / X) :- ask(@N, Client, X), heard(@N, _, _).
    """
)


@pytest.fixture
def sim(tmp_path):
    def sim(*options, extra="", status=0):
        return run("sim", "--rules", rule_file(tmp_path, PROGRAM + extra), "--latency=0.25", *options, status=status)

    return sim


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def heard(*pairs):
    return [f'heard("n1", "n{node}", {time}.0)' for node, time in pairs]


def test_watch_then_dump_on_stdout_and_the_summary_on_stderr(sim):
    result = sim("-n2", "--until=1.5", "--watch=ping", "--dump=heard")
    assert lines(result.stdout) == ['1.250 n1 event ping("n1", "n2", 1.0) from n2', *heard((2, 1))]
    assert lines(result.stderr) == [
        "2 nodes, 1.5 s: 1 message, 26 bytes, 0 errors",
        "relation messages bytes",
        "ping 1 26",
    ]


def test_trace_gives_time_sender_rule_and_tuple(sim):
    trace = ['1.000 n2 call ping("n1", "n2", 1.0) -> "n1"', '1.250 n1 receive ping("n1", "n2", 1.0) from n2']
    trace.append('1.250 n1 note heard("n1", "n2", 1.0)')
    assert lines(sim("-n2", "--until=1.5", "--trace").stdout) == trace
    assert lines(sim("-n2", "--until=1.5", "--trace-only=heard").stdout) == trace[2:]


def test_trace_gives_faults_and_drops_after_their_derivations(sim):
    result = sim("-n2", "--until=2.5", "--trace", "--at=1.1 partition n2", "--at=2.2 heal", "--at=2.3 crash n1")
    assert lines(result.stdout)[1:] == [
        "1.100 - fault partition n2",
        '1.250 n2 drop ping("n1", "n2", 1.0) -> "n1": it was in flight when the connection to "n1" broke',
        '2.000 n2 call ping("n1", "n2", 2.0) -> "n1"',
        '2.000 n2 drop ping("n1", "n2", 2.0) -> "n1": "n1" cannot be reached',
        "2.200 - fault heal",
        "2.300 n1 fault crash n1",
    ]
    assert "2 messages, 52 bytes, 2 errors" in result.stderr


@pytest.mark.parametrize(
    ("statement", "kinds"),
    [("watch(ping).", ["event"]), ('watchmod(ping, "s").', ["send"]), ('watchmod(heard, "d").', [])],
)
def test_the_program_watches_too(sim, statement, kinds):
    assert [line.split()[2] for line in lines(sim("-n2", "--until=1.5", extra=statement).stdout)] == kinds


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (["1.5 crash n2 n3"], [(2, 1), (3, 1)]),
        (["2 restart n2", "0.5 crash n2,n3"], [(2, 3)]),
        (["0 partition n1,n2 n3", "2.5 heal"], [(2, 1), (2, 2), (2, 3), (3, 3)]),
        (["0 partition n1 n3 | n2"], [(3, 1), (3, 2), (3, 3)]),
        (["0 partition n1, n3"], [(3, 1), (3, 2), (3, 3)]),
        (["0 loss 1", '1 send heard(@Node, "n9", 1.0)'], [(9, 1)]),
        (["1.5 loss 1", '3.5 delete heard("n1", "n2", 1.0)'], [(3, 1)]),
    ],
)
def test_actions(sim, script, expected):
    result = sim("--until=3.5", "--dump=heard", *(f"--at={action}" for action in script))
    assert lines(result.stdout) == heard(*expected)


def test_replies_to_the_client_are_printed_and_the_run_outlasts_its_script(sim):
    result = sim("--at=100.5 send ask(@Node, Client, 2)")
    assert lines(result.stdout) == ['100.500 n1 reply answer("n1/client", 200, 3)']
    assert "160.5 s" in result.stderr


def test_network_options_and_defines(sim):
    assert sim("--until=5", "--loss=1", "--dump=heard").stdout == ""
    assert sim("-n2", "--until=2.5", "--bandwidth=26", "--watch=ping").stdout.split()[0] == "2.250"
    assert '"n1", "x", 5)' in sim("--until=0", "-DX=5", "--dump=heard", extra='heard(@Me, "x", X).').stdout


def test_errors_are_summed_up_with_expressions_before_drops(sim):
    summary = lines(sim("--until=5", "--at=1.5 partition n1", "--at=2 send ask(@Node, null, 0)").stderr)
    assert summary[-2].endswith("2.000 n1 test.olg:5: tell: division by zero")
    assert summary[-1].startswith("8 2.000 n2 test.olg:3: call: dropped ping")


def test_counters(sim):
    rows = {line.split()[0]: line.split()[2:] for line in lines(sim("--until=2.5", "--counters").stdout)}
    assert rows["call"][:3] == ["6", "4", "0"] and float(rows["call"][3]) > 0 and rows["tell"] == ["0", "0", "0"]
    assert "call 6 4 Select N != LANDMARK" in lines(sim("--until=2.5", "--elements").stdout)


@pytest.mark.parametrize(
    ("option", "mention"),
    [
        ("--at=crash n1", "not a time"),
        ("--at=nan heal", "not a time"),
        ("--at=", "not a time"),
        ("--at=1", "must be one of"),
        ("--at=1 crush n1", "Did you mean crash?"),
        ("--at=1 crash", "10 crash n3"),
        ("--at=1 crash n4", "n1 to n3"),
        ("--at=1 heal n1", "10 heal"),
        ("--at=1 partition n1,n2 n2", "two groups"),
        ("--at=1 loss 2", "chance"),
        ("--at=11 heal", "after the end"),
        ("--at=1 send ask(@Node", "error"),
        ("--at=1 send ask(@Node, 1)", "3 fields"),
        ("--at=1 send aks(@Node, 1, 1)", "no relation aks"),
        ('--at=1 send ask("n7", 1, 1)', 'no node "n7"'),
        ("--at=1 delete ask(@Node, 1, 1)", "is an event"),
        ("--dump=herd", "Did you mean heard?"),
        ("--dump=ping", "is an event"),
        ("--latency=2,1", "range"),
        ("--bandwidth=0", "above 0"),
        ("--loss=nan", "chance"),
        ("--until=inf", "number"),
        ("-n0", "range"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(sim, option, mention):
    result = sim("--until=10", "--trace", option, status=2)
    assert mention in result.stderr and not result.stdout


def test_rules_from_a_pipe_are_read_once():
    result = cli("sim", "--rules=/dev/stdin", "-n2", "--until=1.5", "--dump=heard", input=PROGRAM)
    assert lines(result.stdout) == heard((2, 1))


def test_watching_an_unknown_relation_warns(sim):
    assert "Did you mean ping?" in sim("--until=0", "--watch=pings").stderr
