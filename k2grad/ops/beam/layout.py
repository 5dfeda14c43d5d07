"""What the search reads and writes, as arrays of records.

A *unit* is what the tree spells words in: a byte of text, or a phone. A token stands for any
number of units, so a word can be reached by every way of cutting it into tokens.

A pickled `Decoder` or stream holds the fields' names.
"""

from typing import Any, NamedTuple

import numpy as np

from k2grad.runtime.arrays import Array

# The roles that a token may have in a word. Each is 31 bits, of which a unit has one in both, so
# that one test rejects a token for its role or because no child of a node can have its first unit.
CONTINUES = (1 << 31) - 1
OPENS = CONTINUES << 32
NO_WORD, UNKNOWN = -1, -2  # what a step closes, if not a word of the vocabulary
ROOT = 0
BINS = 256
uint64: Any = np.uint64  # an index that needs no check for counting from the end

PIECE = np.dtype(
    [
        ("bits", np.int64),  # those of its first unit, in its roles
        ("first", np.int32),  # of its units
        ("end", np.int32),
    ]
)
NODE = np.dtype(
    [
        ("unit", np.int32),
        ("child", np.int32),  # its first, as the next node's ends them
        ("entry", np.int32),  # likewise, of the words that end here
        ("can_end", np.int32),  # as one of those, as an unknown word, or as the root
        ("bits", np.int64),  # those of its children's units
        ("spelled", np.float64),  # the score of its units and an end, as an unknown word
        ("outlook", np.float64),  # the language model's look-ahead, only for pruning
    ]
)
ENTRY = np.dtype([("word", np.int32), ("gram", np.int32), ("hot", np.int32)])
HYPOTHESIS = np.dtype(
    [
        ("score", np.float64),  # with its node's look-ahead
        ("lm_score", np.float64),
        ("sentence", np.int64),  # a hash of the closed words
        ("spelling", np.int64),  # a hash of the units since then
        ("history", np.int32),
        ("phrase", np.int32),
        ("node", np.int32),
        ("token", np.int32),  # on the last frame
        ("step", np.int32),  # its last, or -1
        ("closed", np.int32),  # on the last frame
        ("bucket", np.int32),
        ("link", np.int32),  # the next in that bucket, or -1
    ]
)
# A frame that is not blank. Its token comes after the word that it closes.
STEP = np.dtype(
    [
        ("before", np.int32),
        ("frame", np.int32),
        ("token", np.int32),
        ("closed", np.int32),
        ("log_prob", np.float32),
    ]
)

RANKED = np.dtype([("log_prob", np.float32), ("token", np.int32), ("bits", np.int64)])
TALLY = np.dtype(
    [
        ("time", np.int64),  # the frames begun
        ("size", np.int64),  # of the hypotheses found on this one
        ("floor", np.float64),  # the score that one must pass
        ("mask", np.int64),  # of the buckets in use
        ("sorted", np.int64),  # how many of the ranked tokens are in order
    ]
)


def bits_of(units: Array) -> Array:
    bits: Array = np.int64((1 << 32) + 1) << units % 31
    return bits


class Network(NamedTuple):
    """Nothing in it is composed: the search walks the tree and the two tables side by side."""

    pieces: Array  # one for each token
    units: Array
    nodes: Array  # the tree's; then one for all that left the tree; then one that ends that
    entries: Array
    grams: Array  # the language model
    phrases: Array  # the favoured phrases, as a table of the same kind
    blank: int
    start: int  # the language model's first history
    end: int  # its word </s>
    unknown: int  # its word <unk>
    is_open: bool  # whether words may leave the tree
    is_spaced: bool  # whether tokens mark where words end. If not, an unknown word is one token.
    lm_scale: float
    unit_score: float  # for each unit of an unknown word


class Workspace(NamedTuple):
    """One search's memory. The kernels rely on the sizes that `allocate` gives."""

    live: Array  # the hypotheses after the last frame
    found: Array  # those of the frame at hand
    buckets: Array  # a hash table of their states; each holds an index plus 1
    leaders: Array  # some of those that closed a word, with the time in place of their step
    ranked: Array  # the frame's tokens, the best first
    indexes: Array  # of each token among those
    bins: Array
    tally: Array
    beam: float
    keep: int

    @classmethod
    def allocate(cls, most: int, num_tokens: int, beam: float, keep: int) -> "Workspace":
        return cls(
            live=np.empty(most + 2, HYPOTHESIS),
            found=np.empty(2 * most + 16, HYPOTHESIS),
            buckets=np.zeros(1 << (2 * most).bit_length(), np.int32),
            leaders=np.zeros(BINS, HYPOTHESIS),
            ranked=np.empty(num_tokens, RANKED),
            indexes=np.empty(num_tokens, np.int64),
            bins=np.empty(BINS + 1, np.int64),
            tally=np.zeros(1, TALLY),
            beam=float(beam),
            keep=keep,
        )
