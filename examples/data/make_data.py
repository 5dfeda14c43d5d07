"""Makes log_probs.npz, text and tokens.txt from pocketsphinx's test data."""

import argparse
import re
import wave
from pathlib import Path

import numpy as np
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

MODEL = "facebook/wav2vec2-base-960h"
TRANSCRIPTS = {"librivox": "transcription", "cards": "cards.transcription"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder that holds librivox/ and cards/")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    processor, model = (
        Wav2Vec2Processor.from_pretrained(MODEL),
        Wav2Vec2ForCTC.from_pretrained(MODEL, use_safetensors=True),
    )

    arrays, lines = {}, []
    for corpus, listing in TRANSCRIPTS.items():
        entries = re.findall(r"<s>(.*)</s> *\((.*)\)", (args.source / corpus / listing).read_text())
        for words, stem in entries:
            with wave.open(str(args.source / corpus / f"{stem}.wav")) as audio:
                samples = np.frombuffer(audio.readframes(audio.getnframes()), np.int16) / 32768
            inputs = processor(samples, sampling_rate=16000, return_tensors="pt").input_values
            name = f"{corpus}-{stem.rpartition('-')[2]}"
            with torch.no_grad():
                arrays[name] = model(inputs).logits[0].log_softmax(-1).numpy()
            lines.append(" ".join([name, *words.upper().split()]) + "\n")

    args.output.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(args.output / "log_probs.npz", **arrays)
    (args.output / "text").write_text("".join(lines))
    tokens = sorted(processor.tokenizer.get_vocab().items(), key=lambda item: item[1])
    (args.output / "tokens.txt").write_text("".join(f"{token} {i}\n" for token, i in tokens))


if __name__ == "__main__":
    main()
