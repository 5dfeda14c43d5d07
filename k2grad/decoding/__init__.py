"""From a CTC model's log-probabilities to words, with their times and confidences."""

from k2grad.decoding.aligner import Aligner
from k2grad.decoding.decoder import Decoder
from k2grad.decoding.tokens import Tokens

__all__ = ["Aligner", "Decoder", "Tokens"]
