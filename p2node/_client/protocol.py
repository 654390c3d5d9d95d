"""The tuples that carry SQL between a client and its node.

p2Execute(Node, Client, Id, Text, PackedParameterSets, IsMany, TimeoutSeconds, Options)
    -> p2Columns(Client, Id, Names) and any number of p2Rows(Client, Id, PackedRows), if there is a result
    -> p2Done(Client, Id, Changed, LastKey, Missed, Warnings, State) or p2Failed(Client, Id, Kind, Message)
    -> or all in one, p2Result(Client, Id, Names or null, PackedRows or null, Changed, LastKey, State, Hint or null)
p2More(Node, Client, Id)    makes room for one more batch
p2Cancel(Node, Client, Id)  ends the statement

While it makes progress, it gets p2Busy(Client, Id, [Phase, Rows]) now and then. With the option ["patient", true], each
of those starts its timeout anew.

Options has a [Name, Value] for each option that is not at its default, and for each part of the connection's state
that a State has set (dbops/model/connection_state.py).

With the option ["hints", true], Hint says who leads the key, if that is another node (dbops/model/routes.py). With
["direct", true], a statement that would not end in a p2Result fails instead, without effect.

A program is a p2Execute whose Text is a list, and whose packed field has a [ParameterSets, IsMany] for each text. Its
result has a row for each: (Names or null, Rows, Changed, LastKey).

A burst of a script is a p2Execute or a p2Step with the option ["script", true], whose packed field has the texts that
follow Text. Changed is how many of them all have run. It ends, without an error, before one that would fail.

p2Step(Node, Client, T, Id, Text, PackedParameterSets, IsMany, TimeoutSeconds, Options, IsFirst)
    is a statement of the transaction T, which is numbered from the same counter as Id. One runs at a time.
    -> the replies above, with Id. Such a p2Failed leaves T open, and another p2Columns starts the result afresh.
    -> p2Failed(Client, T, Kind, Message) ends T. It may come at any time, and more than once.
p2More(Node, Client, T)    answers every p2Rows of a step
p2Cancel(Node, Client, T)  ends the whole transaction, as a broken connection does

Any statement can be the first step, so BEGIN is optional. The p2Done of COMMIT, END or ROLLBACK ends T. The first step
of a retry has the option ["again", PreviousT], so that the transaction keeps its age. A step with the option
["download", true] also has its timeout anew with each p2More. The p2Busy of a step has T for its Id.
No RELEASE ends T, so a client sends COMMIT in place of one that releases the savepoint with which T began.

p2Watch(Node, Client, Id, Text, PackedParameterSets, Initial, EverySeconds or null, TimeoutSeconds)
    has one set of parameters, and belongs to no transaction.
    -> any number of p2Changes(Client, Id, Names, Packed, IsLast, Missed)
    -> p2Failed(Client, Id, Kind, Message) ends it, at any time, as when it goes unconfirmed for the timeout
p2More(Node, Client, Id)    lets the node send the next p2Changes
p2Cancel(Node, Client, Id)  ends it, without a reply
p2Ping(Node, Client)        -> p2Pong(Client), which shows that the node still runs

Packed is a list of [Diff, PackedRow]. The messages up to one with IsLast make one consistent change, once netted by
PackedRow. The first change always comes: it is the current result, or empty if Initial is false. Missed lists the
members of a LOCAL table that are silent now.
"""

from elements.values import Row

REFUSED = "sys::refused"  # sys::refused(Client, Reason, Name): the node's answer to a tuple that it cannot take.
GOODBYE = "sys::goodbye"  # The node is stopping. It has not begun, and will not begin, what it has not answered.
PONG = "p2Pong"


def starts_statement(name: str, fields: Row) -> bool:
    return name in ("p2Execute", "p2Watch") or (name == "p2Step" and fields[-1:] == (True,))
