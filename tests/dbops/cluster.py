"""A cluster without its protocols: serves a statement's needs at once, from one SQLite connection for each node."""

from dataclasses import dataclass, field, replace
from functools import cache
from random import Random

import apsw

from dbops.cluster.changes import first_starts
from dbops.ddl import drafts
from dbops.executor import shares, tasks, updates
from dbops.executor.reflection import PIN
from dbops.gateway import statements, tuples
from dbops.model import needs
from dbops.model.catalog import OWN_ROWS, Catalog, Fragment, Member
from dbops.model.packing import pack, unpack
from dbops.model.schema import LOCAL
from dbops.storage import changes, layout, samples, scans
from elements.values import ID, to_value
from tests.support import one_sqlite


@dataclass
class Result:
    names: list | None = None
    rows: list = field(default_factory=list)
    done: needs.Done | None = None
    needs: list = field(default_factory=list)
    shipped: int = 0  # Rows that reached the node that was asked.
    exchanged: int = 0  # Rows that stages sent, to any node.

    def of_kind(self, kind):
        return [need for need in self.needs if isinstance(need, kind)]

    @property
    def reads(self):
        return [read for fetch in self.of_kind(needs.Fetch) for read in fetch.reads]


class Collision(Exception):
    pass


class Cluster:
    """Nodes are n0, n1, ... A fragment has one copy. `down` holds the nodes that do not answer a Survey."""

    def __init__(self, nodes=3, seed=1):
        self.addresses = [f"n{i}" for i in range(nodes)]
        self.stores = {address: apsw.Connection(":memory:") for address in self.addresses}
        self.catalog = Catalog(members={ID(i): Member(name, True, True) for i, name in enumerate(self.addresses)})
        self.stale = {}  # By address, a catalog that the node keeps until it refreshes.
        self.down, self.versions, self.random, self.now = set(), {}, Random(seed), 86400.0
        self._shared = {address: cache(lambda kind: kind()) for address in self.addresses}

    def sql(self, sql, parameters=(), at="n0", **options):
        return self.run(lambda attempt: statements.run(attempt, sql, [parameters], False), at, **options)

    def many(self, sql, parameter_sets, at="n0"):
        return self.run(lambda attempt: statements.run(attempt, sql, list(parameter_sets), True), at)

    def request(self, name, *fields, at="n0"):
        return self.run(lambda attempt: tuples.run(attempt, name, to_value(fields)), at)

    def attempt(self, at="n0", timeout_s=30, collisions=0, **options):
        catalog, txn = self.stale.get(at, self.catalog), (self.random.random(),)
        shared, options = self._shared[at], needs.Options(**options)
        clocks = [lambda: self.now] * 2
        return needs.Attempt(
            txn, catalog, at, self.now, *clocks, timeout_s, self.random, shared, collisions, options=options
        )

    def run(self, start, at="n0", timeout_s=30, **options):
        for collisions in range(10):
            attempt = self.attempt(at, timeout_s, collisions, **options)
            steps = start(attempt)
            try:
                return self._drive(attempt, steps)
            except Collision:
                steps.close()
        raise AssertionError("it keeps guessing wrong")

    def _drive(self, attempt, steps):
        result, resume, answer, holds_locks = Result(), steps.send, None, False
        while True:
            try:
                need = resume(answer)
            except StopIteration as stop:
                result.done = stop.value
                return result
            result.needs.append(need)
            if isinstance(need, needs.Fetch | needs.Commit):
                holds_locks = isinstance(need, needs.Fetch) and not need.is_last
            assert not (holds_locks and isinstance(need, needs.Columns)), "it shows what it has not confirmed"
            try:
                resume, answer = steps.send, getattr(self, "_" + type(need).__name__.lower())(need, attempt, result)
            except (Collision, AssertionError):
                raise
            except Exception as error:
                resume, answer = steps.throw, error

    def leader(self, group, at):
        return at if group == OWN_ROWS else self.addresses[group % len(self.addresses)]

    def _scan(self, address, group, scan):
        return list(scans.scan(self.stores[address], group, scan, address))

    @staticmethod
    def _deliver(batches, sink, result):
        for batch in batches:
            result.shipped += len(unpack(batch))
            sink(batch)

    def _fetch(self, need, attempt, result):
        found = {}
        for read in need.reads:
            address = self.leader(read.group, attempt.address)
            rows = sum(layout.count_rows(self.stores[address], read.group).values())
            found[read.group] = needs.Found(address, self.versions.get(read.group, 0), rows)
            if unpack(read.scan)[0] == updates.KIND:
                update = updates.Update(*unpack(read.scan))
                kept = self._shared[address](shares.Shares)[attempt.job(update.job)].changes
                read.sink(pack(list(updates.in_background(self.stores[address], read.group, update, address, 1, kept))))
            elif read.cached_version != found[read.group].version and unpack(read.scan)[0] != PIN:
                is_sample = unpack(read.scan)[0] == samples.KIND
                self._deliver(self._scan(address, read.group, read.scan), read.sink, Result() if is_sample else result)
        return found

    def _restart(self, *_):
        raise Collision

    def _enlist(self, *_):
        pass

    def _dismiss(self, need, attempt, _):
        for shared in self._shared.values():
            shared(shares.Shares).pop(attempt.job(need.job), None)

    def _routed(self, outputs, job, result):
        """Delivers the parcels, and returns the report."""
        *parcels, report = outputs
        for address, slot, site, origin, rows in parcels:
            self._shared[address](shares.Shares)[job].spool(slot, site).add(rows, origin)
            result.exchanged += len(unpack(rows))
        return report

    def _perform(self, need, attempt, result):
        job, reports = attempt.job(need.job), []
        for _, packed, assignments in need.stages:
            task = tasks.Task.read(packed)
            reports.append([])
            for assignment in assignments:
                held = self._shared[assignment.address](shares.Shares)
                assert held[job].has_input(task, assignment)
                held.settle_kept(held[job], task)
                outputs = shares.carry_out(held[job], task, assignment, self.stores[assignment.address])
                reports[-1].append(self._routed(outputs, job, result))
        return reports

    def _nested(self, need, attempt, _):
        return self.run(lambda part: drafts.run_part(part, *need.request), attempt.address).done

    def _survey(self, need, attempt, result):
        up = [address for address in self.addresses if address not in self.down]
        if unpack(need.scan)[0] == tasks.KIND:
            task = tasks.Task.read(need.scan)
            for origin, address in enumerate(up):
                sites = [tasks.Site(0, OWN_ROWS, origin)]
                outputs = tasks.perform(self.stores[address], task, sites, lambda each, _: each.carried, address)
                need.sink(pack(self._routed(outputs, attempt.job(task.snapshot), result)))
            return sorted(self.down)
        result = Result() if unpack(need.scan)[0] == samples.KIND else result
        answers = [self._scan(address, OWN_ROWS, need.scan) for address in up]
        batches = [batch for answer in answers for batch in answer]
        if need.merge:
            assert all(len(answer) <= 1 for answer in answers)
            while len(batches) > 1:
                batches = [*batches[2:], scans.merge(need.merge, batches[:2])]
        self._deliver(batches, need.sink, result)
        return sorted(self.down)

    def _share(self, need, attempt, result):
        for group in need.groups:
            if self.leader(group, attempt.address) == attempt.address:
                self._deliver(self._scan(attempt.address, group, need.scan), need.sink, result)

    def _commit(self, need, attempt, _):
        parts = [(self.stores[self.leader(part.group, attempt.address)], part) for part in need.parts]
        checked = [self._checked(store, part, attempt) for store, part in parts]
        if None in checked:
            raise Collision
        for (store, part), data in zip(parts, checked, strict=True):
            changes.apply(store, part.group, data)
            self.versions[part.group] = self.versions.get(part.group, 0) + 1

    def _checked(self, store, part, attempt):
        guesses, data = part.guesses, part.changes
        if guesses == changes.STAGED:
            held = self._shared[self.leader(part.group, attempt.address)](shares.Shares)
            guesses, data = held[attempt.job(unpack(data))].changes[part.group] or (None, None)
        elif guesses == changes.COMPUTED:
            guesses, data = None, updates.at_once(store, part.group, data, "", self.random, self._shared["n0"])
        return data and changes.checked(store, part.group, guesses, data)

    def _refresh(self, _, attempt, __):
        self.stale.pop(attempt.address, None)
        attempt.catalog = self.catalog
        return True

    def _define(self, need, attempt, _):
        schema = replace(need.schema, version=self.catalog.schema.version + 1)
        spread = [table for table in schema.tables if table.placement != LOCAL]
        families = {table.family for table in spread}
        fragments = {number: one for number, one in self.catalog.fragments.items() if one.family in families}
        number = self.catalog.next_fragment
        for table in spread:
            if all(fragment.family != table.family for fragment in fragments.values()):
                for start in first_starts(table, len(self.addresses)):
                    fragments[number] = Fragment(table.family, start, (), ())
                    number += 1
        packed = pack(schema.to_plain())
        self.catalog = replace(self.catalog, fragments=fragments, next_fragment=number, packed_schema=packed)
        attempt.catalog = self.catalog

    def _inspect(self, need, *_):
        nodes = [(address, f"{i:040x}", "live", 1, "0", None) for i, address in enumerate(self.addresses)]
        return {"p2_cluster": [(len(nodes), len(nodes), 1)], "p2_nodes": nodes}.get(need.table, [])

    def _work(self, need, *_):
        return need.call()

    def _columns(self, need, _, result):
        result.names = list(need.names)

    def _rows(self, need, _, result):
        assert result.names is not None
        result.rows += map(tuple, need.rows)


def canonical(rows, ordered=False):
    """Rows in a form that tells 1 from 1.0, and ignores only the last bits of floats."""
    texts = [repr([float(f"{v:.9g}") + 0.0 if isinstance(v, float) else v for v in row]) for row in rows]
    return texts if ordered else sorted(texts)


class Twin:
    """A cluster beside one SQLite database that holds the same rows."""

    def __init__(self, nodes=3, seed=1):
        self.cluster, self.oracle = Cluster(nodes, seed), one_sqlite()

    def create(self, definition, placement="", rows=()):
        self.cluster.sql(f"CREATE TABLE {definition} {placement}")
        self.oracle.execute(f"CREATE TABLE {definition}")
        addresses, rows = self.cluster.addresses, list(rows)
        for i, address in enumerate(addresses):
            if share := rows[i :: len(addresses)]:
                insert = f"INSERT INTO {definition.split()[0]} VALUES ({', '.join('?' * len(share[0]))})"
                self.cluster.many(insert, share, at=address)
                self.oracle.executemany(insert, share)

    def both(self, sql):
        self.cluster.sql(sql)
        self.oracle.execute(sql)

    def check(self, sql, parameters=(), ordered=False, **options):
        result, cursor = self.cluster.sql(sql, parameters, **options), self.oracle.execute(sql, parameters)
        assert canonical(result.rows, ordered) == canonical(cursor, ordered), (sql, parameters)
        assert result.names == [column[0] for column in cursor.description], sql
        return result
