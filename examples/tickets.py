"""A box office on SQLAlchemy's ORM. It sells no seat twice and loses no order, also while a node dies.

python examples/tickets.py --url 'p2node://127.0.0.1:10000?node=127.0.0.1:10001' --help
"""

import functools
import time
import uuid

import click
import sqlalchemy as sa
from sqlalchemy import orm

import p2node

PATIENCE_S = 60


class Base(orm.DeclarativeBase):
    pass


class Show(Base):
    __tablename__ = "show"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    title: orm.Mapped[str] = orm.mapped_column(unique=True)
    seats: orm.Mapped[int]
    sold: orm.Mapped[int] = orm.mapped_column(default=0)  # The triggers keep it.


class Order(Base):
    __tablename__ = "order"
    reference: orm.Mapped[str] = orm.mapped_column(primary_key=True)  # The buyer picks it, so buying can be repeated.
    customer: orm.Mapped[str]
    tickets: orm.Mapped[list["Ticket"]] = orm.relationship(cascade="all, delete", passive_deletes=True)


class Ticket(Base):
    __tablename__ = "ticket"
    show: orm.Mapped[int] = orm.mapped_column(sa.ForeignKey("show.id"), primary_key=True)
    seat: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    order: orm.Mapped[str] = orm.mapped_column(sa.ForeignKey("order.reference", ondelete="CASCADE"), index=True)


for trigger in (
    "sell AFTER INSERT ON ticket BEGIN UPDATE show SET sold = sold + 1 WHERE id = new.show; END",
    "refund AFTER DELETE ON ticket BEGIN UPDATE show SET sold = sold - 1 WHERE id = old.show; END",
):
    sa.event.listen(Ticket.__table__, "after_create", sa.DDL(f"CREATE TRIGGER {trigger}"))


class Refused(click.ClickException):
    pass


def transaction(work):
    """Runs `work(session, ...)` until it commits. It may have before an OutcomeUnknown, so it must bear repeating."""

    @functools.wraps(work)
    def run(engine, *arguments):
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                with orm.Session(engine) as session, session.begin():
                    return work(session, *arguments)
            except sa.exc.OperationalError as error:
                may_pass = isinstance(error.orig, p2node.Conflict | p2node.Unavailable | p2node.OutcomeUnknown)
                if not may_pass or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    return run


@transaction
def announce(session, title, seats):
    Base.metadata.create_all(session.connection())
    if not session.scalar(sa.select(Show).filter_by(title=title)):
        session.add(Show(title=title, seats=seats))


@transaction
def buy(session, reference, customer, title, count):
    """Returns the seats: the first that are free."""
    if not (order := session.get(Order, reference)):
        if not (show := session.scalar(sa.select(Show).filter_by(title=title))):
            raise Refused(f"there is no show called {title}")
        if show.sold + count > show.seats:
            raise Refused(f"{title} has only {show.seats - show.sold} seats left")
        taken = set(session.scalars(sa.select(Ticket.seat).filter_by(show=show.id)))
        free = [seat for seat in range(1, show.seats + 1) if seat not in taken]
        tickets = [Ticket(show=show.id, seat=seat) for seat in free[:count]]
        session.add(order := Order(reference=reference, customer=customer, tickets=tickets))
    return sorted(ticket.seat for ticket in order.tickets)


@transaction
def refund(session, reference):
    session.execute(sa.delete(Order).filter_by(reference=reference))


@transaction
def sales(session):
    return session.execute(sa.select(Show.title, Show.sold, Show.seats).order_by(Show.title)).all()


@click.group(help=__doc__.splitlines()[0])
@click.option("--url", default="p2node://", help="The database. By default that at $P2NODE, else 127.0.0.1:10000.")
@click.pass_context
def main(context, url):
    context.obj = sa.create_engine(url)


@main.command("announce")
@click.argument("title")
@click.argument("seats", type=click.IntRange(1, 100_000))
@click.pass_obj
def announce_command(engine, title, seats):
    announce(engine, title, seats)


@main.command("buy")
@click.argument("customer")
@click.argument("title")
@click.argument("count", type=click.IntRange(1))
@click.option("--reference", default=lambda: uuid.uuid4().hex)
@click.pass_obj
def buy_command(engine, customer, title, count, reference):
    print(f"order {reference}: seats", *buy(engine, reference, customer, title, count))


@main.command("refund")
@click.argument("reference")
@click.pass_obj
def refund_command(engine, reference):
    refund(engine, reference)


@main.command("sales")
@click.pass_obj
def sales_command(engine):
    for title, sold, seats in sales(engine):
        print(f"{title}: {sold} of {seats} sold")


if __name__ == "__main__":
    main()
