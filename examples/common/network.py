"""A small convolutional acoustic model, in which padding has no effect."""

from torch import Tensor, nn

import k2grad

SUBSAMPLING, WIDTH, DILATIONS = 3, 128, (1, 2, 4, 1)


class Network(nn.Module):
    def __init__(self, num_features: int, num_tokens: int) -> None:
        super().__init__()
        self.front = nn.Conv1d(num_features, WIDTH, 5, stride=SUBSAMPLING, padding=2)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in DILATIONS)
        self.layers = nn.ModuleList(
            nn.Conv1d(WIDTH, WIDTH, 3, padding=step, dilation=step) for step in DILATIONS
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, num_tokens))

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(N, T, F) and (N,) -> log-probabilities (N, T', C) and their lengths."""
        hidden, lengths = self.states(features, lengths)
        return self.head(hidden).log_softmax(-1), lengths

    def states(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """What the head takes, (N, T', WIDTH), and the lengths."""
        mask = k2grad.make_non_pad_mask(lengths, features.shape[1])[:, :, None]
        mean = (features * mask).sum(1, keepdim=True) / lengths.clamp(min=1)[:, None, None]
        hidden = self.front(((features - mean) * mask).mT).mT.relu()
        lengths = (lengths + SUBSAMPLING - 1) // SUBSAMPLING
        mask = k2grad.make_non_pad_mask(lengths, hidden.shape[1])[:, :, None]
        for norm, layer in zip(self.norms, self.layers, strict=True):
            hidden = hidden + layer((norm(hidden) * mask).mT).mT.relu()
        return hidden, lengths
