"""A picture of a model's posteriors, with the aligned words above them."""

import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from k2grad.decoding.results import Alignment
from k2grad.decoding.saved import replacing
from k2grad.decoding.tokens import Tokens

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".pdf", ".svg")
ROW_SECONDS, MOST_ROWS, MOST_TOKENS = 8.0, 16, 32


def draw(
    title: str, log_probs: Tensor, tokens: Tokens, alignment: Alignment, shift: float
) -> "Figure":
    import matplotlib
    from matplotlib.figure import Figure

    posteriors = log_probs.exp()
    shown = posteriors.sum(0).topk(min(MOST_TOKENS, len(tokens))).indices.sort().values
    num_rows = min(max(math.ceil(len(log_probs) * shift / ROW_SECONDS), 1), MOST_ROWS)
    width = max(math.ceil(len(log_probs) / num_rows), 1)
    table = torch.nn.functional.pad(posteriors[:, shown].T, (0, num_rows * width - len(log_probs)))

    # Words and tokens are text, and never a formula.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(14, 0.6 + 4.6 * num_rows), layout="constrained")
        figure.suptitle(title)
        for row, axes in enumerate(figure.subplots(num_rows, squeeze=False)[:, 0]):
            start, end = row * width * shift, (row + 1) * width * shift
            image = axes.imshow(
                table[:, row * width :][:, :width].numpy(),
                extent=(start, end, len(shown) - 0.5, -0.5),
                aspect="auto",
                interpolation="nearest",
                cmap="Blues",
                vmin=0,
                vmax=1,
            )
            axes.set_yticks(range(len(shown)), [tokens.symbols[i] for i in shown], fontsize=7)
            axes.set(xlabel="seconds into the utterance", xlim=(start, end))
            figure.colorbar(image, label="posterior", pad=0.01)
            for word in (x for x in alignment.words if max(x.start, start) < min(x.end, end)):
                axes.axvspan(word.start, word.end, color="orange", alpha=0.15, linewidth=0)
                label = f"{word.text} {word.confidence:.2f}"
                axes.text(max(word.start, start), -1, label, rotation=45, fontsize=8)
            for span in alignment.untranscribed:
                axes.axvspan(*span, color="grey", alpha=0.2, linewidth=0)
    return figure


def save(figure: "Figure", path: Path) -> None:
    with replacing(path) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the picture shows a box there
        figure.savefig(scratch, dpi=100)
