"""Protocols written the way that P2's users wrote them: its spellings, labels and habits."""

import hashlib

from tests.support import compile_text, start

CHORD = """
#define FIX_PERIOD 1
materialize(node, infinity, 1, keys(1)).
materialize(landmark, infinity, 1, keys(1)).
materialize(succ, 30, 100, keys(1, 2:id)).
materialize(bestSucc, infinity, 1, keys(1)).
materialize(pred, infinity, 1, keys(1)).
materialize(finger, 60, 160, keys(2:int32)).
materialize(fFix, 10, 160, keys(2)).
materialize(nextFingerFix, infinity, 1, keys(1)).
materialize(join, 10, 5, keys(1)).
watchmod(bestSucc, "id").

node(LOCALADDRESS, f_sha1(LOCALADDRESS)).
landmark(LOCALADDRESS, LANDMARK).
pred(LOCALADDRESS, "NIL", "NIL").
nextFingerFix(LOCALADDRESS, 159).

/** Lookups */
l1 lookupResults(@R,K,S,SI,E) :- node(@NI,N), lookup(@NI,K,R,E), bestSucc(@NI,S,SI), K in (N,S].
l2 bestLookupDist(@NI,K,R,E,a_MIN<D>) :- node(@NI,N), lookup(@NI,K,R,E), finger(@NI,I,B,BI),
    D:=K - B - 1, B in (N,K).
l3 forwardLookup(@NI,a_MIN<BI>,K,R,E) :- node(@NI,N), bestLookupDist(@NI,K,R,E,D), finger(@NI,I,B,BI),
    D == K - B - 1, B in (N,K).
l4 lookup(@BI,K,R,E) :- forwardLookup(@NI,BI,K,R,E), BI != null.

/** Neighbour selection */
n1 newSuccEvent(@NI) :- succ(@NI,S,SI).
n2 bestSuccDist(@NI,a_MIN<D>) :- newSuccEvent(@NI), node(@NI,N), succ(@NI,S,SI), D := S - N - 1.
n3 bestSucc(@NI,S,SI) :- succ(@NI,S,SI), bestSuccDist(@NI,D), node(@NI,N), D == S - N - 1.
n4 finger(@NI,0,S,SI) :- bestSucc(@NI,S,SI).
n5 finger(@NI,0,S,SI) :- periodic(@NI,E,10), bestSucc(@NI,S,SI).

/** Successor eviction */
s1 succCount(@NI,a_COUNT<*>) :- succ(@NI,S,SI).
s2 evictSucc(@NI) :- succCount(@NI,C), C > 4.
s3 maxSuccDist(@NI,a_MAX<D>) :- succ(@NI,S,SI), node(@NI,N), evictSucc(@NI), D:=S - N - 1.
s4 delete succ(@NI,S,SI) :- node(@NI,N), succ(@NI,S,SI), maxSuccDist(@NI,D), D == S - N - 1.

/** Finger fixing */
f1 fFix(@NI,E,I) :- periodic(@NI,E,FIX_PERIOD), nextFingerFix(@NI,I).
f2 lookup(@NI,K,NI,E) :- fFix(@NI,E,I), node(@NI,N), K:=(0x1I << I) + N.
f3 finger(@NI,I,B,BI) :- fFix(@NI,E,I), lookupResults(@NI,K,B,BI,E).
f4 nextFingerFix(@NI,J) :- fFix(@NI,E,I), J := (I > 155) ? I - 1 : 159.

/** Joining */
c1 joinEvent(@NI,E) :- periodic(@NI,E,1,2).
c2 join(@NI,E) :- joinEvent(@NI,E).
c3 joinReq(@LI,N,NI,E) :- joinEvent(@NI,E), node(@NI,N), landmark(@NI,LI), LI != NI.
c4 succ(@NI,N,NI) :- landmark(@NI,LI), joinEvent(@NI,E), node(@NI,N), LI == NI.
c5 lookup@LI(LI,N,NI,E) :- joinReq@LI(LI,N,NI,E).
c6 succ(@NI,S,SI) :- join(@NI,E), lookupResults(@NI,K,S,SI,E).

/** Stabilization */
sb0 stabilize(@NI) :- periodic(@NI,E,2).
sb1 succ(@NI,P,PI) :- stabilize(@NI), node(@NI,N), bestSucc(@NI,S,SI), pred(@SI,P,PI), PI != "NIL", P in (N,S).
sb2 succ(@NI,S1,SI1) :- stabilize(@NI), succ(@NI,S,SI), succ(@SI,S1,SI1).
sb3 succ(@NI,S,SI) :- stabilize(@NI), bestSucc(@NI,S,SI).
sb4 pred(@SI,N,NI) :- stabilize(@NI), node(@NI,N), succ(@NI,S,SI), pred(@SI,P,PI), node(@SI,N1),
    ((PI == "NIL") || (N in (P,N1))) && (NI != SI).
"""

NARADA = """
materialize(member, infinity, infinity, keys(2)).
materialize(sequence, infinity, 1, keys(1)).
materialize(neighbor, infinity, infinity, keys(2)).

E0 neighbor(@X,Y) :- periodic(@X,E,0,1), Y := LANDMARK, Y <> X.
S0 sequence(@X,Seq) :- periodic(@X,E,0,1), Seq := 0.

R1 refreshEvent(@X) :- periodic(@X,E,3).
R2 refreshSeq(@X,NewSeq) :- refreshEvent(@X), sequence(@X,Seq), NewSeq := Seq + 1.
R3 sequence(@X,NewSeq) :- refreshSeq(@X,NewSeq).
R4 refresh(@Y,X,NewSeq,Addr,ASeq,ALive) :- refreshSeq(@X,NewSeq), member(@X,Addr,ASeq,Time,ALive), neighbor(@X,Y).
R4 refresh(@Y,X,NewSeq,X,NewSeq,true) :- refreshSeq(@X,NewSeq), neighbor(@X,Y).
R5 membersFound(@X,Addr,ASeq,ALive,count<*>) :- refresh(@X,Y,YSeq,Addr,ASeq,ALive),
    member(@X,Addr,MySeq,MyTime,MyLive), X != Addr.
R6 member(@X,Addr,ASeq,T,ALive) :- membersFound(@X,Addr,ASeq,ALive,C), C == 0, T := f_now().
R7 member(@X,Addr,ASeq,T,ALive) :- membersFound(@X,Addr,ASeq,ALive,C), C > 0, T := f_now(),
    member(@X,Addr,MySeq,MyT,MyLive), MySeq < ASeq.
N1 neighbor(@X,Y) :- refresh(@X,Y,YS,A,AS,L).

L1 neighborProbe(@X) :- periodic(@X,E,1).
L2 deadNeighbor(@X,Y) :- neighborProbe(@X), T := f_now(), neighbor(@X,Y), member(@X,Y,YS,YT,L), T - YT > 20.
L3 delete neighbor(@X,Y) :- deadNeighbor(@X,Y).
L4 member(@X,Y,DeadSeq,T,Live) :- deadNeighbor(@X,Y), member(@X,Y,S,T1,L), Live := false, DeadSeq := S + 1, T:=f_now().
"""

SHORTEST_PATHS = """
materialize(link, infinity, infinity, keys(1,2)).
materialize(path, infinity, infinity, keys(4:list)).
materialize(spCost, infinity, infinity, keys(1,2)).
materialize(shortestPath, infinity, infinity, keys(1,2)).

sp1 path(@S,D,C,P) :- link(@S,D,C), P = f_concat(f_append(S), f_append(D)).
sp2 path(@S,D,C,P) :- link(@S,Z,C1), path(@Z,D,C2,P2), C = C1 + C2, f_member(P2,S) == 0, P = f_cons(S,P2).
sp3 spCost(@S,D,min<C>) :- path(@S,D,C,P).
sp4 shortestPath(@S,D,P,C) :- spCost(@S,D,C), path(@S,D,C,P).
"""


def sha1(text):
    return int(hashlib.sha1(text.encode()).hexdigest(), 16)


def test_chord_forms_a_ring_and_finds_owners():
    nodes = [f"n{number}" for number in range(8)]
    sim = start(CHORD, nodes)
    sim.run(60)
    ring = sorted(nodes, key=sha1)
    assert [sim.table(node, "bestSucc")[0][2] for node in ring] == ring[1:] + ring[:1]
    seen = sim.watch("lookupResults")
    for node in nodes:
        sim.send("lookup", "n0", sha1(node) - 1, "n0", node)
    sim.run(1)
    assert {(each.fields[4], each.fields[3]) for each in seen if each.fields[4] in nodes} == {(n, n) for n in nodes}
    assert not sim.errors


def test_narada_spreads_members_and_their_deaths():
    sim = start(NARADA, "abcd")
    sim.run(20)
    sim.crash("d")
    sim.run(40)
    assert {row[1]: row[4] for row in sim.table("b", "member")} == {"a": True, "c": True, "d": False}


def test_shortest_paths_follow_a_lost_link():
    sim = start(SHORTEST_PATHS, "abcd")
    for one, other, cost in ("a", "b", 1), ("b", "c", 1), ("c", "d", 1), ("a", "d", 9):
        sim.send("link", one, other, cost)
        sim.send("link", other, one, cost)
    sim.run(5)
    assert ("a", "d", tuple("abcd"), 3) in sim.table("a", "shortestPath")
    sim.delete("link", "b", "c", 1)
    sim.run(5)
    assert ("a", "c", tuple("adc"), 10) in sim.table("a", "shortestPath")


def test_they_draw_no_warnings_but_for_variables_that_they_use_once():
    warnings = [each for text in (CHORD, NARADA, SHORTEST_PATHS) for each in compile_text(text).warnings]
    assert [each for each in warnings if "is used only once" not in each] == []
