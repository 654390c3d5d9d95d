"""The overlay: Chord, in ring.olg and its parts. Importing this adds the one function that they need."""

from elements.registry import function

# Of the tuples that nodes exchange: this one, and the oldest that it works with. Nodes compare them as they connect.
REVISIONS = 2, 2


@function
def f_bits(number: int) -> int:
    """How many bits a number has, so that the distances from 2^(I-1) up to 2^I share finger I."""
    return int.bit_length(number)
