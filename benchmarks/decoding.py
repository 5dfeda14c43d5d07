"""The workloads of k2grad.decoding: the ten clips, through a trigram from other text.

The peers run if they are installed: kaldi-decoder with kaldifst, and pyctcdecode with kenlm.
"""

import functools
import importlib.util
import tempfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trigram
from measure import OURS, Step, Workload
from torch import Tensor

from k2grad.decoding import Aligner, Decoder, Tokens
from k2grad.decoding.arpa import read_arpa
from k2grad.decoding.hlg import compile_hlg

SPEECH = Path(__file__).parents[1] / "examples" / "data"
WORDS, BEAM, STATES, LM_SCALE = 5000, 20.0, 10_000, 0.5
TOKENS = Tokens.read(SPEECH / "tokens.txt")
SAID = {x[0]: x[1:] for x in map(str.split, (SPEECH / "text").read_text().splitlines())}
CLIPS = [np.load(SPEECH / "log_probs.npz")[name] for name in SAID]
_folder = tempfile.TemporaryDirectory()


def has(*modules: str) -> bool:
    return all(map(importlib.util.find_spec, modules))


@functools.cache
def arpa(scale: float) -> Path:
    corpus, path = trigram.sentences(), Path(_folder.name, f"{scale}.arpa")
    path.write_text(trigram.arpa_text(corpus[: round(len(corpus) * scale)], round(WORDS * scale)))
    return path


def digests(texts: Iterable[str]) -> Tensor:
    return torch.tensor([zlib.crc32(text.encode()) % 1000 for text in texts])


def share_heard(texts: Iterable[str]) -> Tensor:
    """Of the transcripts' words. Searches prune in their own ways, so other words may differ."""
    pairs = zip(SAID.values(), texts, strict=True)
    found = [word in text.split() for said, text in pairs for word in said]
    return torch.tensor(sum(found) / len(found))


def faster_decoder(path: Path) -> Step:
    """On the graph that --save-hlg would write."""
    import kaldi_decoder
    import kaldifst

    model = read_arpa(path)
    arcs, fst = compile_hlg(model, TOKENS.letters, TOKENS.blank), kaldifst.StdVectorFst()
    for _ in range(arcs.dests.max() + 1):
        fst.add_state()
    fst.start = 0
    for source, dest, label, word, score in zip(*(x.tolist() for x in arcs), strict=True):
        if label < 0:
            fst.set_final(source, -LM_SCALE * score)
        else:
            fst.add_arc(source, kaldifst.StdArc(label + 1, word, -LM_SCALE * score, dest))
    fst = kaldifst.StdConstFst(fst)
    options = kaldi_decoder.FasterDecoderOptions(beam=BEAM, max_active=STATES)
    decoder = kaldi_decoder.FasterDecoder(fst, options)

    def decode(clip: Any) -> str:
        decoder.decode(kaldi_decoder.DecodableCtc(clip))
        words = kaldifst.get_linear_symbol_sequence(decoder.get_best_path()[1])[2]
        return " ".join(model.words[word - 1] for word in words)

    return lambda keep=fst: share_heard(map(decode, CLIPS))  # the decoder does not hold its graph


def pyctcdecode(path: Path) -> Any:
    from pyctcdecode import build_ctcdecoder

    return build_ctcdecoder(TOKENS.symbols, str(path), alpha=LM_SCALE)


def closed_vocabulary(scale: float) -> Workload:
    decoder = Decoder(TOKENS, arpa=arpa(scale), open_vocabulary=False, beam=BEAM)
    steps = {OURS: lambda: share_heard(heard.text for heard in decoder.decode(CLIPS))}
    if has("kaldi_decoder", "kaldifst"):
        steps["FasterDecoder"] = faster_decoder(arpa(scale))
    return Workload(steps, {"FasterDecoder": 0.02})


def open_vocabulary(scale: float) -> Workload:
    decoder = Decoder(TOKENS, arpa=arpa(scale), beam=BEAM)
    steps = {OURS: lambda: share_heard(heard.text for heard in decoder.decode(CLIPS))}
    if has("pyctcdecode", "kenlm"):
        peer = pyctcdecode(arpa(scale))
        steps["pyctcdecode"] = lambda: share_heard(map(peer.decode, CLIPS))
    return Workload(steps, {"pyctcdecode": 0.05})


def building(scale: float) -> Workload:
    """Each step ends by decoding the shortest clip."""
    path, clip = arpa(scale), min(CLIPS, key=len)
    steps = {OURS: lambda: digests([Decoder(TOKENS, arpa=path).decode([clip])[0].text])}
    if has("pyctcdecode", "kenlm"):
        steps["pyctcdecode"] = lambda: digests([pyctcdecode(path).decode(clip)])
    return Workload(steps)


def saved_graph(scale: float) -> Workload:
    def build() -> Tensor:
        return torch.tensor(len(compile_hlg(read_arpa(arpa(scale)), TOKENS.letters, 0).labels))

    return Workload({OURS: build})


def repeated(frames: float) -> tuple[Any, list[str]]:
    times = max(round(frames / sum(map(len, CLIPS))), 1)
    return np.concatenate(CLIPS * times), [word for said in SAID.values() for word in said] * times


def streaming(scale: float) -> Workload:
    """An hour, whole and in chunks of half a second."""
    decoder, frames = Decoder(TOKENS, arpa=arpa(scale)), repeated(180_000 * scale)[0]

    def in_chunks() -> Tensor:
        stream = decoder.stream()
        for start in range(0, len(frames), 25):
            stream.feed(frames[start : start + 25])
        return digests([stream.finish().text])

    whole = {OURS: lambda: digests([decoder.decode([frames])[0].text])}
    return Workload({**whole, f"{OURS}, in chunks": in_chunks})


def aligning(scale: float) -> Workload:
    aligner, (frames, words) = Aligner(TOKENS), repeated(180_000 * scale)
    return Workload({OURS: lambda: torch.tensor(aligner.align([frames], [words])[0].words[-1].end)})


WORKLOADS: dict[str, Callable[[float], Workload]] = {
    "decode-closed": closed_vocabulary,
    "decode-open": open_vocabulary,
    "decode-build": building,
    "decode-graph": saved_graph,
    "decode-hour": streaming,
    "align-words-hour": aligning,
}
