"""A small stateless transducer, with icefall's pruned loss and its fast beam search."""

import math

import torch
from torch import Tensor, nn

import k2grad
from common.network import WIDTH, Network

BLANK, CONTEXT, KEPT_POSITIONS = 0, 2, 5
# At most one token a frame, as in the search. "modified" has that too, but learns more slowly here.
RNNT_TYPE = "constrained"
BEAM, MAX_STATES, MAX_CONTEXTS = 8.0, 16, 4
k2 = k2grad.get_backend()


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
        classes, sizes = self.embedding.num_embeddings, segments[:, 2].to(states.device)
        graph = k2.trivial_graph(classes - 1)
        streams = k2.RnntDecodingStreams(
            [k2.RnntDecodingStream(graph) for _ in sizes],
            k2.RnntDecodingConfig(classes, CONTEXT, BEAM, MAX_STATES, MAX_CONTEXTS),
        )
        # The search spends its last frame on the final arc, so each row gets a blank one more.
        frames = nn.functional.pad(_by_segment(states, segments), (0, 0, 0, 1))
        silence = states.new_full((classes,), -math.inf)
        silence[BLANK] = 0
        for time, frame in enumerate(frames.unbind(1)):
            shape, contexts = streams.get_contexts()
            rows, contexts = (x.to(states.device).long() for x in (shape.row_ids(1), contexts))
            log_probs = self.joiner(frame[rows] + self.predict(contexts)).log_softmax(1)
            streams.advance(log_probs.where(time < sizes[rows, None], silence).detach().cpu())
        streams.terminate_and_flush_to_streams()
        paths = k2.shortest_path(streams.format_output((sizes + 1).tolist(), True), True)
        # A blank after each label, or a double letter would be merged as in CTC.
        labels = (paths[i].labels[:-1, None] for i in range(len(sizes)))
        return [nn.functional.pad(each, (0, 1), value=BLANK).flatten() for each in labels]


def _by_segment(states: Tensor, segments: Tensor) -> Tensor:
    """A row for each segment, from its first frame, with anything as padding."""
    rows, starts, sizes = segments.long().T
    frames = starts[:, None] + torch.arange(max(int(sizes.max()), 1))
    return states[rows[:, None], frames.clamp(max=states.shape[1] - 1)]
