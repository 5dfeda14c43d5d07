"""A small stateless transducer, with icefall's pruned loss and a greedy search."""

import torch
from torch import Tensor, nn

import k2grad
from common.network import WIDTH, Network

BLANK, CONTEXT, KEPT_POSITIONS = 0, 2, 5
# At most one token a frame, as in the search. "modified" has that too, but learns more slowly here.
RNNT_TYPE = "constrained"


class Transducer(nn.Module):
    """Both a model and its criterion, because the loss runs the decoder and the joiner."""

    def __init__(self, num_features: int, num_tokens: int) -> None:
        super().__init__()
        self.encoder = Network(num_features, num_tokens)
        self.embedding = nn.Embedding(num_tokens, WIDTH)
        self.decoder = nn.Linear(CONTEXT * WIDTH, WIDTH)
        self.decoder_head = nn.Linear(WIDTH, num_tokens)
        self.joiner = nn.Sequential(nn.Tanh(), nn.Linear(WIDTH, num_tokens))

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(N, T, F) and (N,) -> the encoder's states (N, T', WIDTH) and their lengths."""
        return self.encoder.states(features, lengths)

    def predict(self, contexts: Tensor) -> Tensor:
        """The last tokens (..., CONTEXT) -> the decoder's states (..., WIDTH)."""
        states: Tensor = self.decoder(self.embedding(contexts).flatten(-2))
        return states

    def losses(self, states: Tensor, segments: Tensor, targets: list[list[int]]) -> Tensor:
        """One for each segment, which is +inf where the target does not fit."""
        rows = [torch.tensor([BLANK] * CONTEXT + target) for target in targets]
        padded = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(states.device)
        symbols = padded[:, CONTEXT:]
        am, lm = _by_segment(states, segments), self.predict(padded.unfold(1, CONTEXT, 1))
        sizes = zip(targets, segments[:, 2].tolist(), strict=True)
        boundary = torch.tensor([[0, 0, len(target), frames] for target, frames in sizes])

        # A joiner that only adds is cheap on the whole lattice, and shows where the paths lie.
        simple, (px_grad, py_grad) = k2grad.rnnt_loss_smoothed(
            self.decoder_head(lm),
            self.encoder.head(am),
            symbols,
            BLANK,
            lm_only_scale=0.25,
            am_only_scale=0.0,
            boundary=boundary,
            rnnt_type=RNNT_TYPE,
            reduction="none",
            return_grad=True,
        )
        ranges = k2grad.get_rnnt_prune_ranges(px_grad, py_grad, boundary, KEPT_POSITIONS)
        am_kept, lm_kept = k2grad.do_rnnt_pruning(am, lm, ranges)
        logits = self.joiner(am_kept + lm_kept)
        pruned = k2grad.rnnt_loss_pruned(
            logits, symbols, ranges, BLANK, boundary, RNNT_TYPE, reduction="none"
        )
        return 0.5 * simple + pruned

    def best_labels(self, states: Tensor, segments: Tensor) -> list[Tensor]:
        contexts = torch.full((len(segments), CONTEXT), BLANK, device=states.device)
        found = []
        for frame in _by_segment(states, segments).unbind(1):
            best = self.joiner(frame + self.predict(contexts)).argmax(1, keepdim=True)
            contexts = torch.where(best == BLANK, contexts, torch.cat([contexts[:, 1:], best], 1))
            found.append(best)
        # A blank after each label, or a double letter would be merged as in CTC.
        labels = nn.functional.pad(torch.stack(found, 1), (0, 1), value=BLANK).cpu()
        return [labels[i, :size].flatten() for i, size in enumerate(segments[:, 2].tolist())]


def _by_segment(states: Tensor, segments: Tensor) -> Tensor:
    """A row for each segment, from its first frame, with anything as padding."""
    rows, starts, sizes = segments.long().T
    frames = starts[:, None] + torch.arange(max(int(sizes.max()), 1))
    return states[rows[:, None], frames.clamp(max=states.shape[1] - 1)]
