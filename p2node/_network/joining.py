"""Finds the member that a node joins through."""

from collections.abc import Sequence

import trio

from elements.errors import Error
from p2node._network import log
from p2node._network.gate import Gate
from p2node._network.member import Member
from p2node._network.tcp import dial
from p2node._wire import ProtocolError, Rejected, describe

_MEMBER_PATIENCE_S = 0.75  # A restarted member has data to serve, whoever else is away.
_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 1.0


async def find_landmark(me: Member, gate: Gate, addresses: Sequence[str]) -> Member | None:
    """The first to answer. None if there is no other node to ask, or if a restarted member got no answer.

    Raises Error if every other node rejects this one.
    """
    found: list[Member] = []
    rejections: list[str] = []

    async def ask(address: str) -> None:
        try:
            if other := await _ask_until_answered(me, gate, address):
                found.append(other)
                nursery.cancel_scope.cancel()
        except Rejected as error:
            rejections.append(f"cannot join through {address}: {error}")

    async with trio.open_nursery() as nursery:
        if me.cluster_id:
            nursery.cancel_scope.deadline = trio.current_time() + _MEMBER_PATIENCE_S
        for address in dict.fromkeys(addresses):
            nursery.start_soon(ask, address)
    if rejections and not nursery.cancel_scope.cancelled_caught and not found:
        raise Error("\n".join(rejections))
    for rejection in rejections:
        log.say(rejection)
    if not found and nursery.cancel_scope.cancelled_caught:
        log.say("no --join address answered; starting with what is stored")
    return found[0] if found else None


async def await_answer(me: Member, gate: Gate, address: str) -> Member | None:
    """For a restarted member that has stopped waiting. None if the address is its own, or rejects it."""
    try:
        return await _ask_until_answered(me, gate, address)
    except Rejected as error:
        log.say(f"cannot join through {address}: {error}")
        return None


async def _ask_until_answered(me: Member, gate: Gate, address: str) -> Member | None:
    """None if the address turns out to be this node's own."""
    retry_s, said = _FIRST_RETRY_S, ""
    while address != me.address:
        try:
            wire, other = await dial(address, "probe", me, gate)
        except Rejected:
            raise
        except (OSError, ProtocolError) as error:
            cause = describe(error)
        else:
            wire.close()
            if other.node_id == me.node_id:
                break
            if other.cluster_id:
                return other
            cause = "it is waiting to join too"
        if cause != said:
            log.say(f"waiting to join through {address}: {cause}")
        said = cause
        await trio.sleep(retry_s)
        retry_s = min(2 * retry_s, _LAST_RETRY_S)
    return None
