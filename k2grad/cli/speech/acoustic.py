"""A Hugging Face CTC model, for audio of any length."""

import pickle

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from k2grad.cli.speech.audio import Audio
from k2grad.decoding.blanks import is_fairseq
from k2grad.decoding.saved import safe_torch_load
from k2grad.decoding.spelling import WORD_START
from k2grad.decoding.token_files import Tokenizer

# Attention takes memory by the square of the length, so long audio goes in overlapping pieces.
PIECE_SECONDS, CONTEXT_SECONDS, SHORTEST_SECONDS = 30, 3, 0.1
# A model scales its input as a whole, so a long run of exact zeros would garble the speech near it.
_MUTE_SECONDS, _MARGIN_SECONDS, _SURE = 3.0, 0.5, 20.0


class AcousticModel:
    def __init__(self, name: str, device: torch.device) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        no_code = {"trust_remote_code": False}
        try:
            with safe_torch_load():
                model = transformers.AutoModelForCTC.from_pretrained(name, **no_code)
            self._model = model.to(device).eval()
            self._extractor = transformers.AutoFeatureExtractor.from_pretrained(name, **no_code)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **no_code)
        except (OSError, ValueError, TypeError, pickle.UnpicklingError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(f"cannot load {name!r} as a CTC model: {cause}") from None
        self._rate = self._extractor.sampling_rate

        # Not every configuration says how long a frame is, so measure it.
        step = round(0.8 * self._rate)
        short, long = (self._run(np.zeros(n * step, np.float32)) for n in (1, 2))
        self._hop = round(step / (len(long) - len(short)))
        self.frame_shift: float = self._hop / self._rate
        names = {i: symbol for symbol, i in tokenizer.get_vocab().items()}
        self.symbols = [names.get(i, f"<unused{i}>") for i in range(short.shape[1])]
        self.tokenizer: Tokenizer = tokenizer.tokenize
        self.blank: int | None = getattr(model.config, "blank_token_id", None)
        pad: int | None = getattr(model.config, "pad_token_id", None)
        is_in_doubt = is_fairseq(self.symbols) and pad and names.get(pad) == "<pad>"
        if self.blank is None and not is_in_doubt:
            self.blank = pad
        delimiter = str(getattr(tokenizer, "word_delimiter_token", None))
        is_marked = any(symbol.startswith(WORD_START) for symbol in self.symbols)
        self.boundary = delimiter if delimiter in self.symbols and not is_marked else None

    @torch.no_grad()
    def _run(self, samples: NDArray[np.float32]) -> Tensor:
        padded = np.pad(samples, (0, max(round(SHORTEST_SECONDS * self._rate) - len(samples), 0)))
        inputs = self._extractor(padded, sampling_rate=self._rate, return_tensors="pt")
        logits: Tensor = self._model(**inputs.to(self._model.device, self._model.dtype)).logits
        return logits[0].cpu()

    def logits(self, audio: Audio) -> Tensor:
        """(frames, classes), where frame i starts at i * frame_shift."""
        samples, hop = audio.mono_at(self._rate), self._hop
        total, margin = len(samples) // hop, round(_MARGIN_SECONDS / self.frame_shift)
        sounding = np.flatnonzero(samples[: total * hop].reshape(total, hop).any(1))
        breaks = np.diff(sounding, prepend=-1, append=total) * self.frame_shift > _MUTE_SECONDS
        if self.blank is None or not breaks.any():
            return self._in_pieces(samples)
        logits = torch.zeros(total, len(self.symbols))
        logits[:, self.blank] = _SURE
        for run in filter(len, np.split(sounding, np.flatnonzero(breaks))):
            first = max(run[0] - margin, 0)
            part = self._in_pieces(samples[first * hop : (run[-1] + margin) * hop])
            logits[first : first + len(part)] = part
        return logits

    def _in_pieces(self, samples: NDArray[np.float32]) -> Tensor:
        hop, total = self._hop, len(samples) // self._hop
        size, context = (round(x / self.frame_shift) for x in (PIECE_SECONDS, CONTEXT_SECONDS))
        if total <= size:
            return self._run(samples)[:total]
        pieces, kept = [], size - 2 * context
        for first in range(0, total, kept):
            start = max(first - context, 0)
            piece = self._run(samples[start * hop : (first + kept + context) * hop])
            pieces.append(piece[first - start :][:kept])
        return torch.cat(pieces)
