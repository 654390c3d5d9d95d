// A program for the stock @libsql/client.
import { createHash } from "node:crypto";
import { connect, finish, outcome, retrying, step, victim } from "./harness.mjs";

const db = connect(0, { intMode: "bigint" });
const other = connect(1, { intMode: "bigint" });
const cells = (result) => result.rows.map((row) => Array.from(row));
const shown = (result) => [result.columns, result.columnTypes, cells(result)];
const rows = async (on, sql, args = []) => cells(await on.execute(sql.sql ? sql : { sql, args }));
const notes = (on = other) => rows(on, "SELECT id, body FROM note ORDER BY id");
const digest = (value) => createHash("sha256").update(value).digest("hex");

await step("executeMultiple", async () => {
  await db.executeMultiple(`
    CREATE TABLE note (id INTEGER PRIMARY KEY, body TEXT NOT NULL UNIQUE, stars INT CHECK (stars < 6)); -- a; comment
    CREATE TABLE tag (note INTEGER REFERENCES note ON DELETE CASCADE, name VARCHAR(20));
    CREATE TABLE kinds (k INTEGER PRIMARY KEY, i BIGINT, r REAL, t text, b BLOB, n DECIMAL(10,2), untyped);
    CREATE TABLE exact (k INTEGER PRIMARY KEY, n INTEGER) STRICT;
    CREATE VIEW starred AS SELECT body AS words, stars + 1 AS more FROM note;
    CREATE TRIGGER polite BEFORE INSERT ON note WHEN new.body = 'rude' BEGIN SELECT raise(ABORT, 'no; thanks'); END;
    INSERT INTO note (body) VALUES ('semi;colon'); SELECT * FROM note;;`);
  return notes();
});
await step("executeMultiple stops at an error", async () => [
  await outcome(db.executeMultiple("INSERT INTO exact VALUES (1, 1); SELECT * FROM absent; DELETE FROM exact")),
  await rows(other, "SELECT * FROM exact"),
]);
await step("executeMultiple drops an open transaction", async () => {
  await db.executeMultiple("BEGIN; DELETE FROM exact");
  return rows(db, "SELECT * FROM exact");
});

const values = {
  null: null, zero: 0n, largest: 2n ** 63n - 1n, smallest: -(2n ** 63n), "above a double": 2n ** 53n + 1n,
  "whole number": 3, fraction: 0.1, huge: 1e300, tiny: 1e-300, true: true, date: new Date(86400000),
  "empty text": "", digits: "007", unicode: "ü 日本 🙂 \u2028", quotes: `'"\\\n\t; --`, "empty blob": new Uint8Array(),
  "one byte": Uint8Array.of(255), "two bytes": Uint8Array.of(0, 251), "three bytes": Uint8Array.of(251, 255, 254),
};
for (const [name, value] of Object.entries(values)) {
  await step(`value ${name}`, async () => {
    await db.execute("REPLACE INTO kinds VALUES (1, ?, ?, ?, ?, ?, ?)", Array(6).fill(value));
    const stored = "SELECT *, typeof(i), typeof(r), typeof(t), typeof(n), typeof(untyped) FROM kinds";
    return [await rows(db, "SELECT ?, typeof(?)", [value, value]), await rows(other, stored)];
  });
}

const queries = {
  "positional arguments": ["SELECT ?, ? + 1", ["a", 2n]],
  "numbered arguments": ["SELECT ?2, ?1, ?2", ["a", "b"]],
  "named arguments": ["SELECT :a, @b, $c, :a", { a: 1n, b: "two", c: null }],
  "named arguments with prefixes": ["SELECT :a, @b, $c", { ":a": 1n, "@b": 2n, $c: 3n }],
  "marks in text": ["SELECT '?', ':a', ? /* ? */", [1n]],
  "declared types": ["SELECT * FROM kinds"],
  "declared types of no rows": ["SELECT * FROM kinds WHERE k = ?", [9n]],
  "declared types of a join": ["SELECT n.id, t.name AS label, n.id + 1 FROM note n LEFT JOIN tag t ON t.note = n.id"],
  "declared types of a view": ["SELECT * FROM starred"],
  "declared types of a subquery": ["SELECT body, (SELECT max(k) FROM kinds) AS top FROM (SELECT * FROM note)"],
  "declared types of groups": ["SELECT body, count(*), max(id) FROM note GROUP BY body ORDER BY 1"],
  "repeated names": ["SELECT id, id, body AS id FROM note"],
  "final semicolon": ["  SELECT 1 AS one ; -- the end"],
  recursion: ["WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 4) SELECT i FROM n"],
  json: ["SELECT value FROM json_each(?)", ['[1, "a", null, 0.5]']],
  "extreme reals": ["SELECT ?, ?, ?", [Number.MAX_VALUE, Number.MIN_VALUE, 0.1 + 0.2]],
  "the schema": ["SELECT name, sql FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY name"],
  table_info: ["PRAGMA table_info(note)"],
};
for (const [name, query] of Object.entries(queries)) {
  await step(`query ${name}`, async () => shown(await db.execute(...query)));
}
await step("query integers as text", () => rows(connect(2, { intMode: "string" }), "SELECT 9223372036854775807"));
await step("query infinity", () => rows(db, "SELECT 1e999, -1e999"));

const inserts = {
  "one row": "INSERT INTO note (body) VALUES ('a')",
  "several rows": "INSERT INTO note (body) VALUES ('b'), ('c'), ('d')",
  "a large key": "INSERT INTO kinds (k) VALUES (1099511627777)",
  "no key": "INSERT INTO tag VALUES (2, 'red')",
  "a query's rows": "INSERT INTO note (body) SELECT body || '!' FROM note WHERE id < 3 ORDER BY id",
};
for (const [name, sql] of Object.entries(inserts)) {
  await step(`insert ${name}`, async () => {
    const result = await db.execute(sql);
    return [result.rowsAffected, result.lastInsertRowid, result.columns];
  });
}
const changes = {
  update: "UPDATE note SET stars = 3 WHERE id > 2",
  "update of nothing": "UPDATE note SET stars = 3 WHERE id < 0",
  "ignored insert": "INSERT OR IGNORE INTO note (id, body) VALUES (1, 'a')",
  upsert: "INSERT INTO note (id, body) VALUES (1, 'z') ON CONFLICT (id) DO UPDATE SET stars = 1",
  "cascading delete": "DELETE FROM note WHERE id = 2",
};
for (const [name, sql] of Object.entries(changes)) {
  await step(`count ${name}`, async () => [(await db.execute(sql)).rowsAffected, await notes()]);
}
for (const sql of [
  "INSERT INTO note (id, body) VALUES (20, 'r') RETURNING *",
  "UPDATE note SET stars = 5 WHERE id = 20 RETURNING stars, stars * 2 AS twice",
  "DELETE FROM note WHERE id = 20 RETURNING body",
  "DELETE FROM note WHERE id = 20 RETURNING id",
]) {
  await step(`returning ${sql}`, async () => shown(await db.execute(sql)));
}

const mistakes = {
  syntax: "SELEC 1",
  "no table": "SELECT * FROM absent",
  "no column": "SELECT absent FROM note",
  "table exists": "CREATE TABLE note (k)",
  "primary key": "INSERT INTO note (id, body) VALUES (1, 'new')",
  unique: "INSERT INTO note (body) VALUES ('b')",
  "not null": "INSERT INTO note (body) VALUES (NULL)",
  check: "UPDATE note SET stars = 9",
  "foreign key": "INSERT INTO tag VALUES (999, 'x')",
  trigger: "INSERT INTO note (body) VALUES ('rude')",
  strict: "INSERT INTO exact VALUES (2, 'text')",
  mismatch: "INSERT INTO note (id, body) VALUES ('text', 'm')",
  overflow: "SELECT abs(-9223372036854775807 - 1)",
  "bad json": "SELECT json('{')",
  "too big": "SELECT zeroblob(2000000000)",
  "commit of nothing": "COMMIT",
  "no savepoint": "RELEASE absent",
};
for (const [name, sql] of Object.entries(mistakes)) {
  await step(`error ${name}`, () => outcome(rows(db, sql)));
}
await step("error messages", async () => {
  const message = (sql) => db.execute(sql).catch((error) => error.message.replace(/^(SQLITE_\w+: )+/, ""));
  return Promise.all(["no table", "unique", "not null", "trigger"].map((name) => message(mistakes[name])));
});

const add = (id) => ({ sql: "INSERT INTO note (id, body) VALUES (?, ?)", args: [id, `note ${id}`] });
for (const [id, mode] of [[30n, "write"], [40n, "deferred"]]) {
  await step(`batch ${mode}`, async () => {
    const [first, second, query] = await db.batch([add(id), add(id + 1n), "SELECT max(id) FROM note"], mode);
    return [first.lastInsertRowid, second.lastInsertRowid, second.rowsAffected, shown(query), await notes()];
  });
}
await step("batch read", async () => (await db.batch(["SELECT 1", "SELECT count(*) FROM note"], "read")).map(shown));
await step("batch empty", () => db.batch([], "write"));
await step("batch undone", async () => [
  await db.batch([add(50n), add(30n), add(51n)], "write").catch((error) => error.statementIndex),
  await notes(),
]);
await step("batch with a change of the schema", async () => {
  const statements = ["CREATE TABLE made (k INTEGER PRIMARY KEY, v TEXT)", "INSERT INTO made VALUES (1, 'v')"];
  return shown((await db.batch([...statements, "SELECT * FROM made"], "write"))[2]);
});

async function inTransaction(on, mode, work) {
  const transaction = await on.transaction(mode);
  try {
    const result = await work(transaction);
    if (!transaction.closed) await transaction.commit();
    return result;
  } finally {
    transaction.close();
  }
}
for (const [id, ending] of [[60n, "rollback"], [61n, "close"], [62n, "commit"]]) {
  await step(`transaction ${ending}`, async () => [
    await inTransaction(db, "write", async (tx) => {
      await tx.execute(add(id));
      const seen = [await notes(tx), await notes()];
      await tx[ending]();
      return seen;
    }),
    await notes(),
  ]);
}
const transactions = {
  "goes on after an error": [add(70n), add(70n), "SELEC", add(71n)],
  savepoints: ["SAVEPOINT a", add(72n), "SAVEPOINT b", add(73n), "ROLLBACK TO b", add(74n), "RELEASE a"],
  "deferred key": ["PRAGMA defer_foreign_keys = ON", "INSERT INTO tag VALUES (75, 'early')", add(75n)],
  "nested begin": [add(76n), "BEGIN"],
};
for (const [name, statements] of Object.entries(transactions)) {
  await step(`transaction ${name}`, async () => {
    const seen = [];
    await inTransaction(db, "write", async (tx) => {
      for (const statement of statements) seen.push(await outcome(rows(tx, statement)));
    });
    return [seen, await notes()];
  });
}
await step("transaction with a batch and a script", async () => {
  await inTransaction(db, "deferred", async (tx) => {
    await tx.batch([add(80n), add(81n)]);
    await tx.executeMultiple("DELETE FROM note WHERE id = 80; UPDATE note SET body = 'script' WHERE id = 81");
  });
  return notes();
});
await step("transaction that its statement rolls back", async () => {
  const tx = await db.transaction("write");
  await tx.execute(add(82n));
  const clash = await outcome(tx.execute("INSERT OR ROLLBACK INTO note (id, body) VALUES (1, 'x')"));
  const refused = await tx.execute(add(83n)).then(() => false, () => true);
  tx.close();
  return [clash, refused, await notes()];
});
await step("transaction that reads", () => inTransaction(db, "read", notes));

await step("migrate", async () => {
  await db.migrate([
    "CREATE TABLE rebuilt (id INTEGER PRIMARY KEY, body TEXT NOT NULL UNIQUE, seen INTEGER DEFAULT 0)",
    "INSERT INTO rebuilt (id, body) SELECT id, body FROM note",
    "DROP VIEW starred",
    "DROP TABLE note",
    "ALTER TABLE rebuilt RENAME TO note",
  ]);
  return [shown(await connect(1).execute("SELECT * FROM note ORDER BY id")), await rows(other, "SELECT * FROM tag")];
});
await step("migrate undone", async () => [
  await outcome(db.migrate(["ALTER TABLE made ADD COLUMN w", "INSERT INTO made (k) VALUES (1)"])),
  shown(await other.execute("SELECT * FROM made")),
]);

await step("large batch", async () => {
  await db.execute("CREATE TABLE many (k INTEGER PRIMARY KEY, v TEXT)");
  const statements = Array.from({ length: 1000 }, (_, k) => ["INSERT INTO many VALUES (?, ?)", [k, `row ${k}`]]);
  return (await db.batch(statements, "write")).reduce((sum, result) => sum + result.rowsAffected, 0);
});
await step("large result", async () => {
  const found = await rows(other, "SELECT a.k, b.v FROM many a, many b WHERE b.k < 50 ORDER BY a.k, b.k");
  return [found.length, digest(found.join("\n"))];
});
await step("large blob", async () => {
  await db.execute("REPLACE INTO kinds (k, b) VALUES (2, ?)", [Uint8Array.from({ length: 3e6 }, (_, at) => at % 251)]);
  return digest(new Uint8Array((await rows(other, "SELECT b FROM kinds WHERE k = 2"))[0][0]));
});

const balances = () => rows(db, "SELECT * FROM account ORDER BY id");
async function pay(tx, id, amount) {
  const [[balance]] = await rows(tx, "SELECT balance FROM account WHERE id = ?", [id]);
  await rows(tx, "UPDATE account SET balance = ? WHERE id = ?", [balance + amount, id]);
}
// A file's client that has met SQLITE_BUSY cannot commit again, so each try has a new one.
async function transact(node, work) {
  await retrying(async () => {
    const client = connect(node, { intMode: "bigint" });
    await inTransaction(client, "write", work).finally(() => client.close());
  });
}
await step("contention", async () => {
  await db.execute("CREATE TABLE account (id INTEGER PRIMARY KEY, balance INTEGER)");
  await db.execute("INSERT INTO account VALUES (0, 1000), (1, 1000), (2, 1000), (3, 1000)");
  const worker = async (_, number) => {
    for (let turn = 1; turn <= 10; turn++) {
      await transact(number % 3, async (tx) => {
        await pay(tx, (number + turn) % 4, BigInt(-turn));
        await pay(tx, (number * turn) % 4, BigInt(turn));
      });
    }
  };
  await Promise.all(Array.from({ length: 6 }, worker));
  return balances();
});

await step("a node dies under two transactions", async () => {
  const doomed = await connect(2, { intMode: "bigint" }).transaction("write");
  await pay(doomed, 3, 500n);
  if (!victim) doomed.close(); // A file has no node to lose, and only one writer at a time.
  let isAlive = Boolean(victim);
  await transact(0, async (tx) => {
    await pay(tx, 0, -7n);
    if (isAlive) process.kill(victim, "SIGKILL");
    isAlive = false;
    await pay(tx, 1, 7n);
  });
  const isLost = await doomed.commit().then(() => false, (error) => error.code !== "SQLITE_BUSY");
  await transact(1, (tx) => pay(tx, 3, 1n)); // The dead node's locks are free.
  return [isLost, await balances(), await notes()];
});
finish();
