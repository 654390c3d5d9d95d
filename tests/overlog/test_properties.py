"""never, sometimes and finally never, as the simulator checks them."""

from random import Random

import pytest
from click.testing import CliRunner

import p2node
from overlog import Source
from p2node._cli.sim import sim as sim_command
from tests.support import compile_text, start

LEADERS = """
table leader(@Node, Term: integer) key(Node).
event resign(@Node).
delete leader{@N} :- resign(@N).
"""
SPLIT = "never split :- leader(@A, T), leader{@B, Term: T}, A < B.\n"


def play(sim, *tuples):
    for each in tuples:
        sim.send(*each)
        sim.run(0.1)


def broken_by(sim, *tuples):
    with pytest.raises(p2node.PropertyBroken) as caught:
        play(sim, *tuples)
    return caught.value


@pytest.mark.parametrize("fused", [True, False])
def test_a_never_sees_through_a_partition_and_gives_its_rows(fused):
    sim = start(LEADERS + SPLIT, "abc", fused=fused)
    sim.partition("a")
    play(sim, ("leader", "a", 1), ("leader", "b", 2))
    error = broken_by(sim, ("leader", "c", 1))
    assert (error.name, error.kind, error.bindings) == ("split", "never", {"A": "a", "T": 1, "B": "c"})
    assert [row[:3] for row in error.rows] == [("a", "leader", ("a", 1)), ("c", "leader", ("c", 1))]
    assert 'leader{@"c", Term: 1}' in str(error) and sim.now == error.time and not sim.messages
    sim.run(1)  # It is raised once.


def test_ever_remembers_rows_that_have_gone():
    moves = ("leader", "a", 1), ("resign", "a"), ("leader", "b", 1)
    play(start(LEADERS + SPLIT, "ab"), *moves)
    assert broken_by(start(LEADERS + SPLIT.replace("leader", "ever leader"), "ab"), *moves).rows[0].ever


def test_an_event_or_a_change_holds_for_its_step_alone():
    text = LEADERS + "never back :- leader#delete(@A, Old), leader(@A, New), New < Old."
    sim = start(text)
    play(sim, ("leader", "a", 2), ("leader", "a", 3), ("resign", "a"), ("leader", "a", 1))
    assert 'leader#delete{@"a", Term: 1}' in str(broken_by(sim, ("leader", "a", 0)))
    sim = start(LEADERS + "never idle :- resign(@A), notin ever leader(@A, _).", "ab")
    play(sim, ("leader", "a", 1), ("resign", "a"))
    assert broken_by(sim, ("resign", "b")).rows[0].node == "b"


def test_half_a_step_raises_no_alarm_but_one_step_of_a_turn_does():
    text = """
        table left(@Node, X). table right(@Node, X).
        event later(@Node, Xs: list) batched.
        left(@N, X) :- both(@N, X).
        right(@N, X) :- left#insert(@N, X), X < 5.
        later(@N, [X]) :- left#insert(@N, X).
        right(@N, X) :- later(@N, Xs), for X in Xs.
        never lopsided :- left(@A, X), notin right(@A, X).
    """
    sim = start(text)
    play(sim, ("both", "a", 1))
    assert broken_by(sim, ("both", "a", 7)).bindings["X"] == 7


def test_a_crash_keeps_durable_rows_and_a_wipe_takes_them():
    sim = start("""
        table kept(@Node) durable. table lost(@Node).
        kept(@Me). lost(@Me).
        sometimes onDisk :- kept(@A), notin lost(@A), notin sys::up(@A).
        sometimes wiped :- ever kept(@A), notin kept(@A).
    """)
    sim.run(1)
    assert sim.unmet == ["onDisk", "wiped"]
    sim.restart("a")
    sim.run(1)
    sim.crash("a")
    assert sim.unmet == ["wiped"]
    sim.wipe("a")
    assert sim.unmet == []


@pytest.mark.parametrize("option", ["durable", "deferred"])
def test_a_change_that_a_crash_takes_back_does_not_stay(option):
    sim = start(
        f"""
        table voted(@Node, For) key(Node) {option}.
        event hint(@Node) early.
        voted(@N, X), hint(@"b") :- ask(@N, X), notin voted(@N, _).
        finally never remembered :- voted(@_, _).
        sometimes counted :- ever voted(@_, _).
        """,
        "ab",
    )
    sim.run(1)
    sim.send("ask", "a", 1)
    assert sim.run(1, until=lambda: sim.table("a", "voted"))
    sim.crash("a")
    sim.check_finally()
    assert sim.unmet == (["counted"] if option == "durable" else [])
    sim.restart("a")
    sim.run(1)
    assert not sim.table("a", "voted")


def test_a_property_covers_nodes_that_run_other_files_and_started_earlier():
    sim = start(LEADERS, "a")
    play(sim, ("leader", "a", 1))
    sim.add("b", Source("other.olg", LEADERS + SPLIT))
    sim.add("c", Source("third.olg", "table leader(@Node: string)."))
    play(sim, ("leader", "c"))
    assert broken_by(sim, ("leader", "b", 1)).name == "split"


def test_modules_records_and_aggregates():
    sim = start(
        """
        module bank. export pay.
        record entry(Who, Sum: integer).
        table book(@Node, Entry: entry) keyless.
        book(@N, entry(W, S)) :- pay(@N, W, S).
        never overdrawn :- Total := sum<E.Sum> of (book(@_, E)), Total > 10.
        """,
        "ab",
    )
    play(sim, ("pay", "a", "x", 4), ("pay", "b", "x", 4))
    assert broken_by(sim, ("pay", "a", "x", 4)).bindings == {"Total": 12}


@pytest.mark.parametrize("seed", range(5))
def test_the_observer_agrees_with_the_tables(seed):
    text = """
        table has(@Node, Key, Value) key(Key) lifetime(2). table saved(@Node, Key) size(2) durable.
        finally never odd :- has(@A, K, V), notin saved(@_, K), C := count<*> of (has(@_, _, V)), C > 1.
    """
    random, sim, disks = Random(seed), start(text, "abc"), {}
    for _ in range(100):
        node, key, draw = random.choice("abc"), random.randrange(8), random.random()
        if draw < 0.1:
            sim.crash(node)
        elif draw < 0.3:
            sim.restart(node)
        else:
            sim.send(*(("saved", node, key) if draw < 0.45 else ("has", node, key, random.randrange(2))))
        sim.run(0.2)
        disks |= {each: sim.table(each, "saved") or disks.get(each, []) for each in "abc"}
        rows = [row for each in "abc" for row in sim.table(each, "has")]
        saved = [row for disk in disks.values() for row in disk]
        shared = [row for row in rows if sum(other[2] == row[2] for other in rows) > 1]
        try:
            sim.check_finally()
            found = set()
        except p2node.PropertyBroken as error:
            found = {match[0].fields for match in error.matches}
        assert found == {row for row in shared if all(row[1] != key for _, key in saved)}


@pytest.mark.parametrize("kind", ["never", "sometimes"])
def test_an_expression_that_fails_is_raised_once(kind):
    sim = start(LEADERS + f"{kind} odd :- leader(@_, T), 1 / T > 1.", "ab")
    error = broken_by(sim, ("leader", "a", 0))
    assert error.name == "odd" and "zero" in error.obstacle and not error.matches
    play(sim, ("leader", "b", 0))


def test_an_expression_counts_only_on_rows_that_its_property_is_about():
    rules = """
    never crowded :- Up := count<*> of (sys::up(@_)), 10 / Up < 1.
    finally never odd :- leader(@_, T), 1 / T > 1.
    """
    sim = start(LEADERS + rules, "ab")
    play(sim, ("leader", "a", 0))
    with pytest.raises(p2node.PropertyBroken, match=r"odd .* cannot be checked"):
        sim.check_finally()
    play(sim, ("leader", "a", 2))
    sim.check_finally()


def test_a_condition_guards_those_that_follow_it():
    play(start(LEADERS + "never odd :- leader(@_, T), T != 0, 1 / T > 1."), ("leader", "a", 0))


def test_the_words_are_not_reserved():
    program = compile_text("""
        table ever(@Node: string). table never(@Node).
        never sometimes(@N) :- finally(@N), notin ever(@N).
        finally never(@N) :- ever(@N).
        ever ever(@Me).
        sometimes delete never(@N) :- finally(@N).
        never never :- never(@A), notin ever ever(@A).
    """)
    assert [rule.label for rule in program.rules] == ["never", "finally", "ever", "sometimes"]
    assert [each.name for each in program.properties.checks] == ["never"]


def test_a_table_that_only_a_property_reads_gets_no_warning():
    text = "table tally(@Node, X). tallys(@N) :- ask(@N). tally(@N, 1) :- ask(@N). "
    assert compile_text(text).warnings
    assert not compile_text(text + "sometimes both :- tally(@_, _), tallys(@_).").warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("never :- leader(@_, _).", "a property needs a name"),
        ("always fine :- leader(@_, _).", "unknown property always"),
        ("finally gone :- leader(@_, _).", "unknown property finally"),
        ("never x :- leeder(@_, _).", "Did you mean leader"),
        ("never x :- leader(@_).", "leader has 1 fields here, but 2"),
        ("never x :- leader(_, @_).", "needs @ at its location"),
        ("never x :- leader(_, _).", "has no location"),
        ('never x :- leader(@_, "one").', "integer"),
        ("never x :- leader(@_, T), T > U.", "the variable U is not bound"),
        ("never x :- leader(@_, T), T > f_now().", "f_now cannot be used in a property"),
        ("never x :- leader(@LOCALADDRESS, _).", "LOCALADDRESS cannot be used in a property"),
        ("never x :- leader#expire(@_, _).", "cannot read leader#expire"),
        ("never x :- resign(@A), resign(@B), A != B.", "lasts for one step of one node"),
        ("never x :- 2 := count<*> of (resign(@_)).", "Write ever resign"),
        ("finally never x :- resign(@_).", "write ever resign"),
        ("out(@N) :- ever leader(@N, _).", "only a property can use ever"),
        ("out(@N) :- resign(@N), sys::up(@N).", "only a property can read sys::up"),
    ],
)
def test_errors(text, message):
    with pytest.raises(p2node.RuleError, match=message):
        compile_text(LEADERS + text)


@pytest.mark.parametrize(
    ("text", "actions", "status", "stdout", "stderr"),
    [
        (SPLIT, ['1 send leader("n1", 1)', '2 send leader("n2", 1)'], 1, "never split", "3 nodes, 2 s"),
        ("sometimes led :- leader(@_, _).", [], 0, "", "sometimes led never held"),
        ("finally never unled :- notin leader(@_, _).", ["1 crash n2"], 1, "finally never unled", ""),
        ("finally never unled :- notin leader(@_, _).", ['1 send leader("n1", 1)'], 0, "", ""),
        ("finally never unled :- notin leader(@_, _).", ["1 partition n1"], 1, "ends during a partition", ""),
        ("never odd :- leader(@_, T), 1 / T > 1.", ['1 send leader("n1", 0)'], 1, "cannot be checked at 1.000", ""),
        ('sys::fail(@N, "tired") :- resign(@N).', ['1 send resign("n2")'], 1, "", "n2 stopped at 1.000 s: tired"),
        ("sys::stop(@N) :- resign(@N).", ['1 send resign("n2")'], 0, "", ""),
    ],
)
def test_the_status_of_sim(tmp_path, text, actions, status, stdout, stderr):
    (tmp_path / "rules.olg").write_text(LEADERS + text)
    result = CliRunner().invoke(sim_command, [str(tmp_path / "rules.olg"), *(f"--at={each}" for each in actions)])
    assert result.exit_code == status and stdout in result.stdout and stderr in result.stderr


@pytest.mark.parametrize("durable", ["", "durable(link)."])
def test_nodes_that_are_added_together_start_together(durable):
    rules = f"""
    table link(@A, B) key(B). {durable}
    link(@"a", "b"). link(@"b", "a").
    never oneWay :- link(@A, B), notin link(@B, A).
    never alone :- Up := count<*> of (sys::up(@_)), Up < 2.
    """
    sim = start(rules, "ab")
    sim.run(1)
    assert broken_by(sim, ("link", "a", "c")).name == "oneWay"


def test_a_node_that_never_starts_does_not_hide_the_facts_of_the_others():
    sim = p2node.Simulation()
    for name in "ab":
        sim.add(name, Source("t.olg", 'table mark(@A: string). mark(@"a"). never marked :- mark(@_).'))
    sim.pause("b")
    with pytest.raises(p2node.PropertyBroken):
        sim.run(1)


def test_a_property_is_told_how_to_read_the_runtimes_events():
    with pytest.raises(p2node.RuleError, match="a property cannot read sys::linkReset"):
        compile_text("never reset :- sys::linkReset(@_, _).")


def test_a_property_with_fields_is_told_that_it_takes_none():
    with pytest.raises(p2node.RuleError, match="A property takes no fields"):
        compile_text(LEADERS + "never led(T) :- leader(@_, T).")


def test_a_property_reads_an_event_that_only_a_timer_delivers():
    sim = start('sys::after(@N, "t", 0.05, ring(@N, 7)) :- go(@N). never rang :- ring(@_, X).')
    assert broken_by(sim, ("go", "a")).bindings == {"X": 7}
