"""Random programs give the same tables in the naive evaluator, the fused engine and the unfused graph."""

import contextlib
from collections import Counter
from random import Random

import networkx
import pytest

from elements.state.indexes import ORDERED_FROM_ROWS
from tests.overlog.naive import Atom, Naive, Rule, TooBig, rank
from tests.overlog.random_programs import RandomProgram
from tests.support import rows, start, tables


@pytest.fixture(autouse=True)
def all_is_soon_busy(monkeypatch):
    monkeypatch.setattr("elements.state.table.BUSY_CHANGES", 3)
    monkeypatch.setattr("elements.runtime.wiring.BUSY_RUNS", 2)


def seeds(quick, soak):
    """Ranges of seeds: a few for every run, and many for the soak."""
    long = [pytest.param(range(n, n + 200), marks=pytest.mark.soak, id=str(n)) for n in range(1000, 1000 + soak, 200)]
    return pytest.mark.parametrize("seeds", [pytest.param(range(quick), id="quick"), *long])


either_spelling = pytest.mark.parametrize("is_declared", [False, True], ids=["positions", "declarations"])


@contextlib.contextmanager
def explained(seed, program):
    try:
        yield
    except TooBig:
        pass
    except BaseException as error:
        error.add_note(f"seed {seed}\n{program.text()}")
        raise


def table(sim, program, name):
    return [row for node in program.nodes for row in sim.table(node, name)]


def assert_same_tables(sim, naive, program):
    for name in program.tables:
        assert Counter(table(sim, program, name)) == Counter(naive.rows[name].values()), name
    assert not [error for error in sim.errors if "undone" in error.message and "runAway" not in error.message]


def random_change(program, naive):
    name = program.random.choice(program.inputs)
    if naive.rows.get(name) and program.chance(0.35):
        return "delete", name, program.random.choice(list(naive.rows[name].values()))
    return "send", name, program.row(name)


def follow_on_one_node(program, steps):
    naive = Naive(program.tables, program.strata, program.batched)
    sims = [start(program.text(), fused=fused) for fused in (True, False)]
    events = [name for name in program.columns if name not in program.tables]
    watches = [{name: sim.watch(name, check=False) for name in events} for sim in sims]
    if events:  # A watched event never runs in line.
        sims.append(start(program.text()))
    if not events and not any(name.startswith("effect") for name in program.tables):
        naive.chosen = lambda name: sims[0].table("a", name)
    for now in range(steps):
        action, name, row = random_change(program, naive)
        for sim in sims:
            getattr(sim, action)(name, *row)
            sim.run(1)
        getattr(naive, action)(now, name, row)
        naive.expire(now + 1)
        assert_same_tables(sims[0], naive, program)
        for name in program.tables:
            assert all(sim.table("a", name) == sims[1].table("a", name) for sim in sims), name
        fused, unfused = ([(name, each.fields) for name in events for each in seen[name]] for seen in watches)
        assert fused == unfused
        for place, (name, row) in enumerate(fused):
            if name in program.batched:
                fused[place] = name, (*row[:-1], tuple(sorted(row[-1], key=rank)))
        assert Counter(fused) == naive.events
    fused, *others = ([(each.runs, each.derived, each.failed) for each in sim.counters()] for sim in sims)
    assert all(other == fused for other in others)


@seeds(30, 1000)
@either_spelling
def test_views(seeds, is_declared):
    for seed in seeds:
        program = RandomProgram(seed, is_declared=is_declared)
        for _ in range(2):
            program.add_base()
        for _ in range(3):
            program.add_views(keys=["row", "row", "part", "none"])
        with explained(seed, program):
            follow_on_one_node(program, 40)


@seeds(40, 1000)
@either_spelling
def test_events_triggers_and_soft_state(seeds, is_declared):
    for seed in seeds:
        program = RandomProgram(seed, domain=3, is_declared=is_declared)
        program.add_base()
        program.add_base(lifetime=5.125, size=program.random.choice([2, 100]))
        program.inputs.append(program.relation("event"))
        for _ in range(5):
            program.add_views(keys=["row", "none"]) if program.chance(0.3) else program.add_reactions()
        if is_declared:
            program.add_later_steps()
        with explained(seed, program):
            follow_on_one_node(program, 30)


def disturb(sim, program, naive):
    random = program.random
    if program.chance(0.1):
        sim.partition(random.sample(program.nodes, 2))
    elif program.chance(0.15):
        sim.heal()
    elif program.chance(0.1):
        sim.loss = random.choice([0, 0.1, 0.4])
    elif program.chance(0.1):
        sim.send("runAway", random.choice(program.nodes))
    elif program.chance(0.1):
        host = sim._network.hosts[random.choice(program.nodes)]
        host.later(0, lambda node: node.load(sim.now, host.program))
    elif program.chance(0.1):
        node = random.choice(program.nodes)
        sim.crash(node)
        sim.run(random.choice([0, 0.5, 10]))
        sim.restart(node)
        for name in program.inputs[1:]:
            naive.write([(name, row) for row, _ in naive.direct[name].values() if row[0] == node], [])


@seeds(30, 1000)
@either_spelling
def test_views_across_nodes_under_faults(seeds, is_declared):
    for seed in seeds:
        program = RandomProgram(seed, nodes=("a", "b", "c", "d"), domain=3, is_declared=is_declared)
        for _ in range(2):
            program.add_base()
        for _ in range(3):
            program.add_views(keys=["row", "row", "row", "part"])
        naive = Naive(program.tables, program.strata)
        with explained(seed, program):
            text = f"{program.text()} durable({program.inputs[0]}). runAway(@N) :- runAway(@N)."
            sim = start(text, program.nodes, seed=seed, fused=seed % 3 > 0, defines={"MAX_DERIVATIONS": 5000})
            naive.chosen = lambda name, sim=sim, program=program: table(sim, program, name)
            for _ in range(3):
                for _ in range(15):
                    action, name, row = random_change(program, naive)
                    getattr(sim, action)(name, *row)
                    naive.write(*(([(name, row)], []) if action == "delete" else ([], [(name, row)])))
                    sim.run(program.random.choice([0, 0.002, 0.05, 1]))
                    disturb(sim, program, naive)
                sim.heal()
                sim.loss = 0
                sim.run(30)
                messages = sim.messages
                sim.run(30)
                assert sim.messages == messages
                naive.recompute()
                assert_same_tables(sim, naive, program)


@seeds(4, 200)
def test_range_conditions_on_large_tables(seeds):
    here, x, y, low, high = (("var", name) for name in ("N", "X", "Y", "Low", "High"))
    for seed in seeds:
        program = RandomProgram(seed, domain=200)
        random = program.random
        program.add_base(keys=["row", "none"])
        program.columns = {"base0": "nvv", "ask": "nvv"}
        program.tables["base0"] = type(program.tables["base0"])(random.choice([(), (1, 2)]))
        orderings = [
            (symbol, *random.sample([y, bound], 2)) for symbol in ("<", "<=", ">", ">=") for bound in (low, high)
        ]
        for number in range(6):
            tests = random.sample(orderings, random.randint(1, 2))
            if number < 2:
                tests = [("in", y, ("%", low, ("const", 200)), ("%", random.choice([low, high]), ("const", 200)))]
            group = random.choice([x, ("const", 0)])
            body = Atom("ask", (here, low, high)), Atom("base0", (here, group, y)), *(("if", test) for test in tests)
            program.strata.append([Rule(Atom(f"found{number}", (here, ("aggregate", "list", y))), body)])
        with explained(seed, program):
            check_ranges(program)


def check_ranges(program):
    naive, names = Naive(program.tables, program.strata), [rule.head.name for (rule,) in program.strata]
    sims = [start(program.text(), fused=fused) for fused in (True, False)]
    watches = [{name: sim.watch(name, check=False) for name in names} for sim in sims]
    for now in range(2 * ORDERED_FROM_ROWS + 50):
        change = "send", "base0", ("a", int(program.chance(0.1)), program.value())
        if now > ORDERED_FROM_ROWS and program.chance(0.4):
            held = program.random.choice(list(naive.rows["base0"].values()))
            bounds = program.random.sample([held[2], program.value()], 2)
            change = ("delete", "base0", held) if program.chance(0.2) else ("send", "ask", ("a", *bounds))
        action, name, row = change
        getattr(naive, action)(now, name, row)
        for sim in sims:
            getattr(sim, action)(name, *row)
    for sim, seen in zip(sims, watches, strict=True):
        sim.run(1)
        expected = Counter({event: count for event, count in naive.events.items() if event[0] != "ask"})
        assert Counter((name, each.fields) for name in names for each in seen[name]) == expected


def test_a_closure_that_grows_in_many_batches():
    graph = networkx.gnm_random_graph(60, 400, seed=1, directed=True)
    sim = start(
        tables("edge 2,3", "path 2,3")
        + """edge(@N, A, B) :- add(@N, Edges), for [A, B] in Edges.
        delete edge(@N, A, B) :- cut(@N, Edges), for [A, B] in Edges.
        path(@N, A, B) :- edge(@N, A, B). path(@N, A, C) :- path(@N, A, B), edge(@N, B, C)."""
    )
    cut = list(graph.edges)[:300]
    for name, edges, left in ("add", list(graph.edges), graph), ("cut", cut, networkx.restricted_view(graph, [], cut)):
        sim.send(name, "a", edges)
        assert rows(sim, "path") == sorted(networkx.transitive_closure(networkx.DiGraph(left)).edges)


def test_retraction_in_a_dense_cyclic_graph_costs_no_more_than_a_few_builds():
    graph = networkx.random_regular_graph(6, 25, seed=1)
    nodes = [str(node) for node in graph]
    sim = start(
        tables("link 1,2", "reach 1,2") + "reach(@A, B) :- link(@A, B). reach(@A, C) :- link(@A, B), reach(@B, C).",
        nodes,
    )
    for a, b in graph.to_directed().edges:
        sim.send("link", str(a), str(b))
    sim.run(10)
    build = sim.bytes
    for victim in Random(1).sample(list(graph), 3):
        before = sim.bytes
        for neighbour in list(graph[victim]):
            sim.delete("link", str(victim), str(neighbour))
            sim.delete("link", str(neighbour), str(victim))
        graph.remove_node(victim)
        sim.run(10)
        assert all({row[1] for row in sim.table(str(a), "reach")} == set(map(str, graph)) for a in graph)
        assert sim.bytes - before < 2 * build
