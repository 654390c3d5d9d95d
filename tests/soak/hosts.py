"""A node on each host of a network, and the faults that befall them."""

import signal
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import permutations, product

import p2node
from p2node._local_cluster import NodeProcess
from tests.p2node.commands import run

_PORT = 10000
_SETTLE_S = 180
_FAULT_S, _CALM_S = (2, 14), (4, 12)
_LONG_FAULT_S = 80  # Past the grace period, so that the copies are made again elsewhere.


class Hosts(ExitStack):
    """Use it from inside the network's hub. Host K writes `folder`/K.log."""

    def __init__(self, network, folder):
        super().__init__()
        self.network, self.folder = network, folder
        self.addresses = [f"{address}:{_PORT}" for address in network.addresses]
        self.nodes = {}
        run("keygen", folder / "keys")

    def connect(self, numbers, **options):
        addresses = [self.addresses[number] for number in numbers]
        return p2node.connect(addresses, tls=self.folder / "keys" / "admin", **options)

    def start(self):
        for number in range(len(self.addresses)):
            self.launch(number)
            self.nodes[number].wait_until_ready()

    def launch(self, number):
        arguments = ["--listen", self.addresses[number], "--data", self.folder / f"data{number}"]
        arguments += ["--tls", self.folder / "keys" / "node", *(["--join", self.addresses[0]] if number else [])]
        log = self.enter_context((self.folder / f"{number}.log").open("a", buffering=1))
        with self.network.inside(self.network.hosts[number]):
            node = self.nodes[number] = NodeProcess(list(map(str, arguments)), lambda line: print(line, file=log))
        self.callback(node.wait, 0)

    def settle(self):
        deadline, state = time.monotonic() + _SETTLE_S, None
        while state != [(len(self.nodes), 1)]:
            assert time.monotonic() < deadline, f"not settled within {_SETTLE_S} s: (live, settled) is {state}"
            time.sleep(0.5)
            with suppress(p2node.OperationalError), self.connect(self.nodes, timeout=10) as db:
                state = db.execute("SELECT live, settled FROM p2_cluster").fetchall()

    def check_running(self):
        for number, node in self.nodes.items():
            assert node.process.poll() is None, f"host {number} stopped by itself: {list(node.log)[-20:]}"

    def check_logs(self):
        for log in self.folder.glob("*.log"):
            assert "Traceback" not in log.read_text(), f"there is a traceback in {log}"


class Nemesis:
    """The seed fixes the faults, their victims and their lengths. They are noted in `folder`/faults.log."""

    def __init__(self, hosts, rng):
        self.counts = Counter()
        self._hosts, self._rng = hosts, rng

    def run(self, seconds):
        """Every kind of fault comes once before any comes again. It ends with all of them undone."""
        deadline, rng, waiting = time.monotonic() + seconds, self._rng, []
        while time.monotonic() < deadline:
            waiting = waiting or self._round()
            with ExitStack() as faults:
                for fault in waiting.pop(0):
                    faults.enter_context(fault())
                is_long = not waiting and deadline - time.monotonic() > 2 * _LONG_FAULT_S
                length_s = rng.uniform(*_FAULT_S)
                time.sleep(_LONG_FAULT_S if is_long else length_s)
            self._note("undone")
            for node in self._hosts.nodes.values():
                node.wait_until_ready()
            self._note("all are ready")
            time.sleep(rng.uniform(*_CALM_S))
            self._hosts.check_running()

    def _round(self):
        """Each item is faults that strike together. The last is sometimes long, and spares a majority."""
        single = [[self._kill], [self._pause], [self._split]]
        harder = [[self._kill_all], [self._cut_one_way], [self._bridge], [self._split, self._kill]]
        shuffled = [each for part in (single, harder) for each in self._rng.sample(part, len(part))]
        return [*shuffled, [lambda: self._rng.choice([self._kill, self._pause, self._split])(1)]]

    def _note(self, text):
        with (self._hosts.folder / "faults.log").open("a") as log:
            print(time.strftime("%T"), f"{time.monotonic():.1f}", text, file=log)

    def _divide(self, count=None):
        """A minority, and the rest."""
        numbers, count = (
            self._rng.sample(list(self._hosts.nodes), len(self._hosts.nodes)),
            count or self._rng.randint(1, 2),
        )
        return numbers[:count], numbers[count:]

    @contextmanager
    def _kill(self, count=None):
        victims, _ = self._divide(count)
        self._note(f"kill {victims}")
        self.counts["kills"] += len(victims)
        for number in victims:
            self._hosts.nodes[number].process.kill()
        for number in victims:
            self._hosts.nodes[number].wait()
        yield
        for number in victims:
            self._hosts.launch(number)

    def _kill_all(self):
        return self._kill(len(self._hosts.nodes))

    @contextmanager
    def _pause(self, count=None):
        victims, _ = self._divide(count)
        self._note(f"pause {victims}")
        self.counts["pauses"] += len(victims)
        for number in victims:
            self._hosts.nodes[number].process.send_signal(signal.SIGSTOP)
        yield
        for number in victims:
            self._hosts.nodes[number].process.send_signal(signal.SIGCONT)

    def _split(self, count=None):
        few, rest = self._divide(count)
        return self._cut(f"split {few} from {rest}", [*product(few, rest), *product(rest, few)])

    def _cut_one_way(self):
        senders, receivers = self._rng.sample(self._divide(), 2)
        return self._cut(f"drop from {senders} to {receivers}", list(product(senders, receivers)))

    def _bridge(self):
        """Two sides that cannot talk, and one host that talks to both."""
        side, (middle, *other) = self._divide(2)
        links = [link for ends in product(side, other) for link in permutations(ends)]
        return self._cut(f"only {middle} links {side} and {other}", links)

    @contextmanager
    def _cut(self, text, links):
        self._note(text)
        self.counts["partitions"] += 1
        self._hosts.network.cut(links)
        yield
        self._hosts.network.cut([])
