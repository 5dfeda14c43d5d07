"""A made-up corpus of spoken digits, in which each letter is a sound of two tones."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.command import progress, replacing

RATE = 16000
WORDS = "ZERO ONE TWO THREE FOUR FIVE SIX SEVEN EIGHT NINE".split()
LETTERS = sorted(set("".join(WORDS)))
SIZES = {"train": 240, "valid": 60}


def _speak(words: list[str], rng: np.random.Generator) -> NDArray[np.float64]:
    """Each utterance has its own voice, pace, loudness and noise."""
    voice, pace = rng.uniform(0.94, 1.06), rng.uniform(0.85, 1.2)
    sounds = [np.zeros(round(rng.uniform(0.1, 0.2) * RATE))]
    for word in words:
        for letter in word:
            time = np.arange(round(rng.uniform(0.07, 0.11) * pace * RATE)) / RATE
            low, high = divmod(LETTERS.index(letter), 4)
            tones = voice * np.array([[300 * 1.4**low], [1400 * 1.4**high]])
            sounds.append(np.hanning(len(time)) * np.sin(2 * np.pi * tones * time).sum(0))
        sounds.append(np.zeros(round(rng.uniform(0.08, 0.2) * RATE)))
    speech = np.concatenate(sounds)
    return rng.uniform(0.05, 0.25) * (speech + rng.normal(0, rng.uniform(0.03, 0.2), len(speech)))


def make_corpus(folder: Path) -> tuple[Path, Path]:
    """The manifests of the training and the validation cuts, which share no sentence."""
    import soundfile
    from lhotse import CutSet, Recording, SupervisionSegment

    rng, said = np.random.default_rng(0), set()
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    for part, size in SIZES.items():
        cuts = []
        for number in progress(range(size), f"making the {part} set"):
            while (text := " ".join(rng.choice(WORDS, rng.integers(2, 6)))) in said:
                pass
            said.add(text)
            path = folder.resolve() / "audio" / f"{part}-{number:03}.wav"
            with replacing(path) as scratch:
                soundfile.write(scratch, _speak(text.split(), rng), RATE)
            cut = Recording.from_file(path).to_cut()
            cut.supervisions = [SupervisionSegment(cut.id, cut.id, 0.0, cut.duration, text=text)]
            cuts.append(cut)
        with replacing(folder / f"{part}.jsonl.gz") as scratch:
            CutSet.from_cuts(cuts).to_file(scratch)
    return folder / "train.jsonl.gz", folder / "valid.jsonl.gz"
