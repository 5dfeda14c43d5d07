"""Decodes and aligns saved log-probs from Python, with k2grad.decoding. It needs no extra."""

from pathlib import Path

import numpy as np

from k2grad.decoding import Aligner, Decoder, Tokens

DATA = Path(__file__).parent / "data"
tokens = Tokens.read(DATA / "tokens.txt")
clips = np.load(DATA / "log_probs.npz")  # each is (frames, tokens)
batch = [clips["cards-002"], clips["cards-005"]]

print("greedy:  ", [heard.text for heard in Decoder(tokens).decode(batch)])
decoder = Decoder(tokens, hotwords=["clubs"])  # or arpa="lm.arpa", or words=[...]
print("hotwords:", [heard.text for heard in decoder.decode(batch)])

stream = decoder.stream()
for chunk in np.array_split(batch[1], 4):
    print("so far:  ", stream.feed(chunk).text)
print("in all:  ", stream.finish().text)

(alignment,) = Aligner(tokens).align(batch[1:], ["Four of clubs, 7 of hearts."])
for word in alignment.words:
    print(f"{word.start:.2f}-{word.end:.2f} s  {word.text:8} {word.confidence:.2f}")
print("untranscribed:", alignment.untranscribed)
