// A program for Drizzle, with its migrator.
import { mkdirSync, writeFileSync } from "node:fs";
import { count, desc, eq, inArray, relations, sql, sum } from "drizzle-orm";
import { drizzle } from "drizzle-orm/libsql";
import { migrate } from "drizzle-orm/libsql/migrator";
import { blob, integer, real, sqliteTable, text } from "drizzle-orm/sqlite-core";
import { connect, finish, outcome, step } from "./harness.mjs";

const author = sqliteTable("author", {
  id: integer().primaryKey({ autoIncrement: true }),
  name: text().notNull().unique(),
  active: integer({ mode: "boolean" }).default(true),
  born: integer({ mode: "timestamp_ms" }),
  extra: text({ mode: "json" }),
  photo: blob({ mode: "buffer" }),
});
const book = sqliteTable("book", { id: integer().primaryKey(), author: integer(), title: text(), price: real() });
const schema = {
  author,
  book,
  wrote: relations(author, ({ many }) => ({ books: many(book) })),
  writtenBy: relations(book, ({ one }) => ({ by: one(author, { fields: [book.author], references: [author.id] }) })),
};
const db = drizzle(connect(0), { schema });
const other = drizzle(connect(1), { schema });
const books = () => other.select().from(book).orderBy(book.id);

// Migrations are laid out, and tables rebuilt, as drizzle-kit does it.
const entries = [];
async function migrateWith(...statements) {
  const tag = `step${entries.length}`;
  entries.push({ idx: entries.length, when: 1700000000000 + entries.length, tag, breakpoints: true });
  mkdirSync("migrations/meta", { recursive: true });
  writeFileSync("migrations/meta/_journal.json", JSON.stringify({ entries }));
  writeFileSync(`migrations/${tag}.sql`, statements.join(";--> statement-breakpoint\n") + ";\n");
  await migrate(db, { migrationsFolder: "migrations" });
}
const applied = () => other.all(sql`SELECT * FROM __drizzle_migrations ORDER BY created_at`);
const createAuthor = (name, more = "") =>
  `CREATE TABLE \`${name}\` (\`id\` integer PRIMARY KEY AUTOINCREMENT NOT NULL, \`name\` text NOT NULL,
    \`active\` integer DEFAULT true, \`born\` integer, \`extra\` text, \`photo\` blob${more})`;
const uniqueName = "CREATE UNIQUE INDEX `author_name_unique` ON `author` (`name`)";

await step("first migration", async () => {
  await migrateWith(
    createAuthor("author"),
    uniqueName,
    `CREATE TABLE book (id integer PRIMARY KEY NOT NULL, author integer, title text, price real,
      FOREIGN KEY (author) REFERENCES author(id) ON UPDATE no action ON DELETE cascade)`,
  );
  await migrate(other, { migrationsFolder: "migrations" });
  return applied();
});
await step("insert", async () => {
  const ann = { name: "Ann", born: new Date(1e12), extra: { tags: ["ü", 1] }, photo: Buffer.from([0, 255]) };
  const added = await db.insert(author).values([ann, { name: "Bob", active: false }]).returning();
  const titles = ["Tea", "Jam", "Figs"].map((title, at) => ({ author: 1 + (at % 2), title, price: at + 0.5 }));
  return [added, (await db.insert(book).values(titles)).rowsAffected, await books()];
});
await step("upsert", () =>
  db.insert(author).values({ name: "Bob" }).onConflictDoUpdate({ target: author.name, set: { active: true } })
    .returning());
await step("join and group", () =>
  other.select({ name: author.name, books: count(book.id), total: sum(book.price) }).from(author)
    .leftJoin(book, eq(book.author, author.id)).groupBy(author.name).orderBy(author.name));
await step("relations", async () => [
  await other.query.author.findMany({ with: { books: { orderBy: desc(book.price), limit: 5 } }, orderBy: author.id }),
  await other.query.book.findFirst({ with: { by: { columns: { name: true } } }, where: eq(book.title, "Jam") }),
]);
await step("prepared", async () => {
  const byId = other.select().from(book).where(eq(book.id, sql.placeholder("id"))).prepare();
  return [await byId.get({ id: 2 }), await byId.get({ id: 99 })];
});
await step("batch", () =>
  db.batch([
    db.update(book).set({ price: sql`${book.price} * 2` }).where(eq(book.id, 1)).returning(),
    db.select().from(book).where(inArray(book.id, [1, 3])).orderBy(book.id),
  ]));
await step("nested transactions", async () => {
  const inner = await db.transaction(async (tx) => {
    await tx.insert(book).values({ id: 10, author: 2, title: "Kept" });
    return outcome(tx.transaction(async (nested) => {
      await nested.insert(book).values({ id: 11, author: 2, title: "Undone" });
      await nested.insert(author).values({ name: "Ann" });
    }));
  });
  return [inner, await books()];
});
await step("rollback", async () => [
  await outcome(db.transaction((tx) => tx.delete(book).then(() => tx.rollback()))),
  await books(),
]);
await step("a migration that rebuilds a parent", async () => {
  const columns = '"id", "name", "active", "born", "extra", "photo"';
  await migrateWith(
    "PRAGMA foreign_keys=OFF",
    createAuthor("__new_author", `, CONSTRAINT "named" CHECK("__new_author"."name" <> '')`),
    `INSERT INTO \`__new_author\`(${columns}) SELECT ${columns} FROM \`author\``,
    "DROP TABLE `author`",
    "ALTER TABLE `__new_author` RENAME TO `author`",
    "PRAGMA foreign_keys=ON",
    uniqueName,
  );
  return [await applied(), await books(), await outcome(db.insert(author).values({ name: "" }).run())];
});
await step("a migration that fails", async () => [
  await outcome(migrateWith("ALTER TABLE book ADD pages integer", "CREATE UNIQUE INDEX one_each ON book (author)")),
  await applied(),
  await other.all(sql`SELECT * FROM book ORDER BY id`),
]);
await step("cascade", async () => [(await db.delete(author).where(eq(author.id, 1))).rowsAffected, await books()]);
finish();
