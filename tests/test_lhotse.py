import copy
import dataclasses

import numpy as np
import pytest
import torch

import k2grad
from k2grad.lhotse import (
    aligned_items,
    decoded_items,
    recording_supervisions,
    supervision_segments,
    with_alignments,
)
from support import close, ints, k2, log_probs, pad, run_python, speech


@pytest.fixture(scope="module")
def lhotse():
    pytest.importorskip("lhotse.dataset", reason="needs the lhotse extra")
    return pytest.importorskip("lhotse")


@pytest.fixture(scope="module")
def cuts(lhotse, tmp_path_factory):
    """Windows of two recordings: 5 to 8 s with two supervisions, and 2 to 3.5 s with one."""
    import soundfile

    folder, made = tmp_path_factory.mktemp("audio"), []
    for name, window, spans in (
        ("a", (5.0, 3.0), [(5.25, 0.5), (6.0, 2.0)]),
        ("b", (2.0, 1.5), [(2.1, 1.4)]),
    ):
        noise = np.random.default_rng(0).uniform(-0.5, 0.5, 160000)
        soundfile.write(folder / f"{name}.wav", noise, 16000)
        cut = lhotse.Recording.from_file(folder / f"{name}.wav").to_cut()
        cut.supervisions = [
            lhotse.SupervisionSegment(f"{name}{i}", name, *span, text=f"text {name}{i}")
            for i, span in enumerate(spans)
        ]
        made.append(cut.truncate(offset=window[0], duration=window[1], preserve_id=True))
    return made


def batch_of(cuts, features=True, **options):
    from lhotse import CutSet, Fbank
    from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset, OnTheFlyFeatures

    strategy = OnTheFlyFeatures(Fbank()) if features else AudioSamples()
    dataset = K2SpeechRecognitionDataset(
        input_strategy=strategy, **{"return_cuts": True, **options}
    )
    return dataset[CutSet.from_cuts(cuts)]


def plain_batch(*rows):
    keys = ("sequence_idx", "start_frame", "num_frames")
    return {"supervisions": dict(zip(keys, ints(rows).view(-1, 3).T, strict=True))}


def spans(items):
    return [(item.symbol, item.start, item.end) for item in items]


def test_features_and_samples_give_the_same_segments(cuts):
    expected = [[0, 6, 12], [0, 25, 49], [1, 2, 34]]  # the last two are clipped by a frame
    for features, factor in ((True, 4), (False, 640)):
        batch = batch_of(cuts[::-1], features)
        segments = supervision_segments(batch, factor, torch.tensor([74, 36]))
        assert batch["supervisions"]["text"] == ["text a0", "text a1", "text b0"]
        assert segments.dtype == torch.int32 and segments.tolist() == expected


def test_padding_is_never_scored(cuts):
    values, lengths = log_probs(2, 74, 4).detach(), [74, 35]
    values[1, 35:] = torch.nan
    segments = supervision_segments(batch_of(cuts), 4, lengths)
    totals = k2grad.intersect_tot_scores(
        k2.ctc_graph([[1], [2, 3], [3]]), values, segments=segments
    )
    last = torch.nn.functional.ctc_loss(values[1, 2:35], ints([3]), [33], [1], reduction="sum")
    close(totals[2], -last)


@pytest.mark.parametrize("features", [True, False])
def test_an_overrun_names_the_supervision_and_the_factor(cuts, features):
    wrong, right, lengths = (2, 4, [74, 36]) if features else (160, 320, [149, 74])
    with pytest.raises(ValueError, match=rf"'a1', of cut 'a'.*be {right}, not {wrong}"):
        supervision_segments(batch_of(cuts, features), wrong, lengths)
    with pytest.raises(ValueError, match="'text a1'"):
        supervision_segments(batch_of(cuts, features, return_cuts=False), wrong, lengths)
    with pytest.raises(ValueError, match=f"be {right}, not {2 * right}"):
        supervision_segments(batch_of(cuts, features), 2 * right, lengths)
    supervision_segments(batch_of(cuts, features), right, [n + 8 for n in lengths])  # with a tail
    with pytest.raises(ValueError, match=r"'a1'.*looks right.*order"):
        supervision_segments(batch_of(cuts, features), right, lengths[::-1])


@pytest.mark.parametrize(
    ("factor", "expected"), [(4.0, [8, 16]), (2.5, [13, 26]), (1.1, [30, 60]), (11 / 3, [9, 18])]
)
def test_a_factor_need_not_be_whole(factor, expected):
    assert supervision_segments(plain_batch([0, 33, 66]), factor, [99]).tolist() == [[0, *expected]]


@pytest.mark.parametrize(
    ("inputs", "outputs", "factor"),
    [(60, 13, 4), (196, 22, 8), (196, 30, 6), (12, 4, 3), (1000, 400, 2.5), (31364, 194, 160)],
)
def test_the_suggestion_allows_for_frames_lost_at_the_edges(inputs, outputs, factor):
    with pytest.raises(ValueError, match=f"be {factor}, not 1"):
        supervision_segments(plain_batch([0, 0, inputs]), 1, [outputs])


def test_the_allowance_is_three_frames():
    batch = plain_batch([0, 0, 43])
    assert supervision_segments(batch, 4, [7]).tolist() == [[0, 0, 7]]
    assert supervision_segments(batch, 4, [6], allow_truncate=4).tolist() == [[0, 0, 6]]
    for length, options in ((6, {}), (9, {"allow_truncate": 0})):
        with pytest.raises(ValueError, match="supervision 0 ends at output frame 10"):
            supervision_segments(batch, 4, [length], **options)


def test_edges():
    batch = plain_batch([0, -8, 20], [0, -40, 8], [0, 9, 3], [0, 44, 4], [1, 0, 2])
    before = copy.deepcopy(batch)
    segments = supervision_segments(batch, 4, [10, 0])
    assert segments.tolist() == [[0, 0, 3], [0, 0, 0], [0, 2, 0], [0, 9, 0], [1, 0, 0]]
    torch.testing.assert_close(batch, before)
    totals = k2grad.intersect_tot_scores(k2.ctc_topo(2), log_probs(2, 10, 3), segments=segments)
    close(totals, [0.0] * 5)
    assert supervision_segments(plain_batch(), 4, []).shape == (0, 3)


def test_a_start_just_before_the_cut(cuts):
    early = dataclasses.replace(cuts[1].supervisions[0], start=-0.001, duration=1.0)
    batch = batch_of([dataclasses.replace(cuts[1], supervisions=[early])], features=False)
    assert batch["supervisions"]["start_sample"].item() < 0
    assert supervision_segments(batch, 320, [74]).tolist() == [[0, 0, 49]]


@pytest.mark.parametrize(
    ("batch", "factor", "lengths", "error", "message"),
    [
        (plain_batch([0, 0, 8]), 0, [2], ValueError, "at least 1"),
        (plain_batch([0, 0, 8]), "4", [2], TypeError, "a number"),
        (plain_batch([0, 0, 8]), float("nan"), [2], ValueError, "finite"),
        (plain_batch([0, 0, 8]), 4, [2.0], TypeError, "integers"),
        (plain_batch([0, 0, 8]), 4, [-2], ValueError, "negative"),
        (plain_batch([1, 0, 8]), 4, [2], IndexError, "row 1"),
        (plain_batch([0, 0, 80]), 4, [0], ValueError, "output_lengths must be"),
        (plain_batch([0, 0, 8])["supervisions"], 4, [2], TypeError, "whole dict"),
        ({"supervisions": {"sequence_idx": ints([0])}}, 4, [2], ValueError, "start_sample"),
        ({**plain_batch([0, 0, 8]), "inputs": torch.ones(1, 8, 2)}, 4, [2, 2], ValueError, "a row"),
    ],
)
def test_bad_arguments(batch, factor, lengths, error, message):
    with pytest.raises(error, match=message):
        supervision_segments(batch, factor, lengths)


def test_segments_need_no_lhotse():
    code = "import sys, k2grad; k2grad.lhotse.supervision_segments; print('lhotse' in sys.modules)"
    assert run_python("-c", code).strip() == "False"


def test_tokens_and_words(lhotse):
    labels = torch.tensor([[0, 2, 2, 0, 2, 1, 1, 0, 3, -1], [-1] * 10])
    scores = torch.tensor([[1, 0.5, 0.7, 1, 0.3, 1, 1, 1, 0.25, 1]] * 2).log()
    tokens, nothing = aligned_items(labels, "_|ab", 0.1)
    assert spans(tokens) == [("a", 0.1, 0.3), ("a", 0.4, 0.5), ("|", 0.5, 0.7), ("b", 0.8, 0.9)]
    assert nothing == [] and tokens[0].score is None
    words = aligned_items(labels, "_|ab", 0.1, log_probs=scores, word_boundary="|")[0]
    assert spans(words) == [("aa", 0.1, 0.5), ("b", 0.8, 0.9)]
    assert [word.score for word in words] == pytest.approx([0.5, 0.25])
    pieces = aligned_items(labels, ["▁x", "y", "_", "▁z"], 0.1, blank=2, word_boundary="▁")[0]
    assert spans(pieces) == [("x", 0.0, 0.1), ("xy", 0.3, 0.7), ("x", 0.7, 0.8), ("z", 0.8, 0.9)]


def test_bad_items(lhotse):
    labels = torch.tensor([[1, 2]])
    with pytest.raises(IndexError, match="label 2"):
        aligned_items(labels, "_a", 0.1)
    with pytest.raises(ValueError, match="break a CTM"):
        aligned_items(labels, ["_", "a b", "c"], 0.1)
    with pytest.raises(ValueError, match="shape of labels"):
        aligned_items(labels, "_ab", 0.1, log_probs=torch.zeros(1, 2, 3))
    with pytest.raises(ValueError, match="frame_shift"):
        aligned_items(labels, "_ab", 0)
    with pytest.raises(ValueError, match="shortest_path"):
        decoded_items(k2.ctc_topo(2), "_ab", 0.1)
    with pytest.raises(ValueError, match="aux_labels"):
        decoded_items(k2.linear_fsa([1]), "_ab", 0.1)


def test_decoded_words(lhotse):
    paths = k2.linear_fst([[0, 2, 3, 1, 0, 3, 0], [0]], [[0, 1, 0, 0, 0, 2, 0], [0]])
    words = k2.SymbolTable.from_str("<eps> 0\nab 1\nb 2")
    expected = [[("ab", 0.1, 0.3), ("b", 0.5, 0.6)], []]
    assert list(map(spans, decoded_items(paths, words, 0.1, silent=(0, 1)))) == expected
    assert spans(decoded_items(paths[0], words, 0.1)[0])[0] == ("ab", 0.1, 0.4)
    paths.convert_attr_to_ragged_("aux_labels")
    assert list(map(spans, decoded_items(paths, words, 0.1, silent=(0, 1)))) == expected


def test_a_decoded_path_agrees_with_forced_alignment(lhotse, patched):
    _, values, lengths, targets = speech()
    lengths[7] = 2  # too short for a path
    padded, sizes = pad(targets)
    labels, _ = k2grad.forced_align(values, padded, lengths, sizes)
    dense = k2.DenseFsaVec(values, ints([[row, 0, size] for row, size in enumerate(lengths)]))
    paths = k2.shortest_path(k2.intersect_dense(k2.ctc_graph(targets), dense, 5.0), True)
    decoded = decoded_items(paths, range(32), 0.02)
    assert decoded == aligned_items(labels, range(32), 0.02)
    assert [len(items) for items in decoded] == [*sizes[:7].tolist(), 0, *sizes[8:].tolist()]


@pytest.mark.parametrize("layout", ["apart", "concatenated", "padded"])
def test_times_are_the_recording_s(lhotse, cuts, tmp_path, layout):
    if layout == "concatenated":
        cuts = [cuts[0].pad(4.0).append(cuts[1])]
    elif layout == "padded":
        cuts = [cuts[0].pad(4.0, direction="left"), cuts[1]]
    batch = batch_of(cuts)
    before = copy.deepcopy(batch["supervisions"]["cut"])
    segments = supervision_segments(batch, 4, [round(cut.duration * 25) for cut in cuts])
    labels = torch.tensor([[1, 0, 0, 0, 0, 2, 2]] * 3)
    items = aligned_items(labels, "_xy", 0.04, log_probs=torch.full((3, 7), 0.5).log())
    supervisions = with_alignments(batch, segments, items, 0.04)

    assert [(x.id, x.start) for x in supervisions] == [("a0", 5.25), ("a1", 6.0), ("b0", 2.1)]
    supervisions.write_alignment_to_ctm(tmp_path / "words.ctm")
    assert (tmp_path / "words.ctm").read_text().splitlines() == [
        "a 0 5.25 0.03 x 0.50",  # its frame starts 0.01 s before the supervision
        "a 0 5.44 0.08 y 0.50",
        "a 0 6.00 0.04 x 0.50",
        "a 0 6.20 0.08 y 0.50",
        "b 0 2.10 0.02 x 0.50",
        "b 0 2.28 0.08 y 0.50",
    ]
    read = {x.id: x for x in supervisions.with_alignment_from_ctm(tmp_path / "words.ctm")}
    assert all(
        spans(read[x.id].alignment["word"]) == spans(x.alignment["word"]) for x in supervisions
    )
    supervisions.to_file(tmp_path / "aligned.jsonl")
    assert list(lhotse.load_manifest(tmp_path / "aligned.jsonl")) == list(supervisions)
    assert batch["supervisions"]["cut"] == before


def test_other_alignments_stay(lhotse, cuts):
    phones = {"phone": [lhotse.supervision.AlignmentItem("p", 2.2, 0.1)]}
    own = dataclasses.replace(cuts[1].supervisions[0], alignment=phones)
    batch = batch_of([dataclasses.replace(cuts[1], supervisions=[own])])
    (result,) = with_alignments(batch, ints([[0, 2, 35]]), [[]], 0.04, kind="token")
    assert result.alignment == {**phones, "token": []} and list(own.alignment) == ["phone"]
    assert recording_supervisions(batch["supervisions"]["cut"][0])[0].start == 2.1


def test_alignments_need_the_cuts_and_a_list_each(cuts):
    segments = ints([[0, 0, 1]] * 3)
    with pytest.raises(ValueError, match="return_cuts=True"):
        with_alignments(batch_of(cuts, return_cuts=False), segments, [[]] * 3, 0.04)
    with pytest.raises(ValueError, match="items has 2"):
        with_alignments(batch_of(cuts), segments, [[]] * 2, 0.04)
