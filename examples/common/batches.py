"""Batches of features from lhotse cuts, without the cuts that cannot be read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from common import ranks
from common.command import Audio, Problems, cause_of, check_files_of, progress, read_cuts

RATE, SHIFT, NUM_FILTERS = 16000, 0.01, 80  # of lhotse's Fbank

# An old torch's Sampler needs an argument that new lhotse omits.
if getattr(torch.utils.data.Sampler.__init__, "__defaults__", ()) is None:
    torch.utils.data.Sampler.__init__.__defaults__ = (None,)


def read_transcribed(
    paths: list[Path], longest: float, problems: Problems, allow_commands: bool = False
) -> list[Any]:
    """The cuts that have text. One over `longest` seconds is split into its supervisions."""
    cuts, found = read_cuts(paths, problems, allow_commands), []
    for cut in cuts:
        with problems.of(cut.id):
            cut = cut.drop_alignments().filter_supervisions(lambda x: x.text is not None)
            if not cut.supervisions:
                raise ValueError("the cut has no supervision with text")
            # Channels can be different speakers, as on the telephone.
            is_whole = len({str(x.channel) for x in cut.supervisions}) == 1
            if cut.duration <= longest and (is_whole or hasattr(cut, "tracks")):
                found.append(cut)
            else:
                found += cut.trim_to_supervisions(keep_overlapping=False)
    if not found:
        raise ValueError(f"{', '.join(map(str, paths))}: there are no cuts with transcripts")
    return found


class _Filterbanks:
    """An input strategy like lhotse's OnTheFlyFeatures, for any rates and channel counts."""

    def __init__(self) -> None:
        from lhotse import Fbank

        self._extractor = Fbank()

    def __call__(self, cuts: Any) -> tuple[Tensor, None]:
        features = []
        for cut in cuts:
            check_files_of(cut)
            samples = Audio(cut.load_audio(), cut.sampling_rate).mono_at(RATE)
            features.append(torch.from_numpy(self._extractor.extract(samples, RATE)))
        return torch.nn.utils.rnn.pad_sequence(features, batch_first=True), None

    def supervision_intervals(self, cuts: Any) -> dict[str, Tensor]:
        rows = [
            (row, round(supervision.start / SHIFT), round(supervision.duration / SHIFT))
            for row, cut in enumerate(cuts)
            for supervision in cut.supervisions
        ]
        keys = ("sequence_idx", "start_frame", "num_frames")
        return dict(zip(keys, torch.tensor(rows).T, strict=True))


class Loader:
    """Gives K2SpeechRecognitionDataset's batches, with each row's number of frames in `lengths`.

    The features are the cuts' own if all have some, and otherwise filterbanks of their audio.
    """

    def __init__(self, cuts: list[Any], max_duration: float, workers: int) -> None:
        from lhotse.dataset import K2SpeechRecognitionDataset, PrecomputedFeatures

        self._max_duration, self._workers = max_duration, workers
        self._is_precomputed = all(cut.has_features for cut in cuts)
        sizes = {cut.num_features for cut in cuts} if self._is_precomputed else {NUM_FILTERS}
        if len(sizes) > 1:
            raise ValueError(f"the cuts' features have different sizes: {sorted(sizes)}")
        self.num_features: int = sizes.pop()
        strategy = PrecomputedFeatures() if self._is_precomputed else _Filterbanks()
        self._dataset = K2SpeechRecognitionDataset(return_cuts=True, input_strategy=strategy)

    def _load(self, cuts: list[Any]) -> dict[str, Any]:
        from lhotse import CutSet

        if not self._is_precomputed and not all(cut.has_recording for cut in cuts):
            raise ValueError("it has no audio, and not all of the cuts have features")
        batch: dict[str, Any] = self._dataset[CutSet.from_cuts(cuts)]
        if not batch["inputs"].isfinite().all():
            raise ValueError("its features are not all finite")
        rows = batch["supervisions"]["sequence_idx"].tolist()
        by_row = dict(zip(rows, batch["supervisions"]["cut"], strict=True)).values()
        sizes = [
            x.num_frames if self._is_precomputed else round(x.duration / SHIFT) for x in by_row
        ]
        return {**batch, "lengths": torch.tensor(sizes).clamp(max=batch["inputs"].shape[1])}

    def __getitem__(self, cuts: Any) -> tuple[dict[str, Any] | None, dict[str, str]]:
        """The batch, and what is wrong with the cuts that it leaves out. This runs in a worker."""
        with contextlib.suppress(Exception):
            return self._load(list(cuts)), {}
        faults = {}
        for cut in cuts:
            try:
                self._load([cut])
            except Exception as error:
                faults[cut.id] = cause_of(error)
        good = [cut for cut in cuts if cut.id not in faults]
        return (self._load(good) if good else None), faults

    def batches(
        self, cuts: list[Any], title: str, problems: Problems, **sampling: Any
    ) -> Iterator[dict[str, Any] | None]:
        """Under torchrun, this rank's share. None stands for a batch with no readable cut."""
        from lhotse import CutSet
        from lhotse.dataset import SimpleCutSampler

        sampler = SimpleCutSampler(CutSet.from_cuts(cuts), self._max_duration, **sampling)
        dataset: Any = self
        loader = DataLoader(dataset, None, sampler=[*iter(sampler)], num_workers=self._workers)
        for batch, faults in progress(loader, title, hidden=not ranks.is_first()):
            for name, cause in faults.items():
                problems.add(name, cause)
            yield batch
