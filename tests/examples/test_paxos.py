from random import Random

import pytest

import p2node
from tests.examples.test_examples import EXAMPLES, start
from tests.p2node.commands import rule_file, run
from tests.p2node.processes import Nodes, cli, eventually

NODES = ["n1", "n2", "n3"]


def decisions(sim, nodes=NODES):
    return [[value for _, value in sim.table(address, "decided")] for address in nodes]


@pytest.mark.parametrize("seed", range(10))
def test_all_decide_one_proposed_value_through_restarts_and_loss(seed):
    sim, random = start("paxos.olg", nodes=NODES, seed=seed, latency=(0.001, 0.05)), Random(seed)
    sim.loss = 0.2
    for address in NODES:
        sim.send("propose", address, f"from {address}")
    for _ in range(20):
        sim.run(random.uniform(0.01, 0.2))
        sim.restart(random.choice(NODES))
    sim.loss = 0
    sim.run(20)
    assert decisions(sim) in [[[f"from {address}"]] * 3 for address in NODES]


def test_a_minority_decides_nothing_and_later_learns_what_the_majority_chose():
    sim = start("paxos.olg", nodes=NODES)
    sim.partition(["n1"])
    sim.send("propose", "n1", "tea")
    sim.run(5)
    assert decisions(sim) == [[], [], []]
    sim.send("propose", "n2", "jam")
    sim.run(5)
    sim.crash("n2")
    sim.heal()
    sim.run(5)
    assert decisions(sim, ["n1", "n3"]) == [["jam"], ["jam"]]


@pytest.mark.soak
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("", ""),
        ("Latest == null ? Mine : Latest.Value", "Latest == null ? Mine : Mine"),
        ("Vote: vote) key(Node) durable", "Vote: vote) key(Node)"),
        (", Vote.Ballot >= Floor", ", Floor != null"),
    ],
    ids=["as it is", "ignores votes", "forgets votes", "breaks promises"],
)
def test_exploring_passes_the_protocol_and_finds_each_slip(tmp_path, right, wrong):
    text = (EXAMPLES / "paxos.olg").read_text()
    assert right in text
    proposals = [f'--at=0 send propose("{address}", "from {address}")' for address in NODES]
    path = rule_file(tmp_path, text.replace(right, wrong))
    result = run(
        "explore", path, *proposals, "--until=10", f"--runs={20_000 if wrong else 500}", status=int(bool(wrong))
    )
    assert ("never disagreement" if wrong else "No failure") in result.stdout


def test_processes_agree_while_one_acceptor_is_away(tmp_path):
    with Nodes(tmp_path) as nodes:
        sockets, addresses = zip(*(nodes.reserve() for _ in range(3)), strict=True)
        acceptors = ", ".join(f'"{address}"' for address in addresses)
        for reserved, address in zip(sockets[:2], addresses, strict=False):
            reserved.close()
            nodes.start("--rules", EXAMPLES / "paxos.olg", "-D", f"ACCEPTORS=[{acceptors}]", listen=address)
        for address, value in zip(addresses, ("tea", "jam"), strict=False):
            with p2node.connect(address) as client:
                client.send("propose", client.node, value)
        first, second = (eventually(lambda at=at: cli("dump", "decided", "--node", at).stdout) for at in addresses[:2])
        assert first.partition("Value")[2] == second.partition("Value")[2] in (': "tea"}\n', ': "jam"}\n')
