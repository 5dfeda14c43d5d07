import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from k2grad import fallback as k2
from support import INF, close, ints, log_probs


def arcs(fsa):
    return fsa.arcs.values()[:, :3].tolist()


def test_builders():
    assert arcs(k2.linear_fsa([4])) == [[0, 1, 4], [1, 2, -1]]
    graph = k2.ctc_graph([[3]])
    assert arcs(graph) == [
        [0, 0, 0],
        [0, 1, 3],
        [1, 2, 0],
        [1, 1, 3],
        [1, 3, -1],
        [2, 2, 0],
        [2, 3, -1],
    ]
    assert graph.aux_labels.tolist() == [0, 3, 0, 0, -1, 0, -1]
    assert k2.ctc_topo(1).aux_labels.tolist() == [0, 1, -1, 0, 0, -1]
    with pytest.raises(ValueError, match="modified=True"):
        k2.ctc_topo(10**5)


@pytest.mark.parametrize("modified", [False, True])
def test_a_composed_topology_is_the_ctc_graph(modified):
    composed = k2.connect(k2.compose(k2.ctc_topo(2, modified), k2.linear_fsa([[1, 1, 2]])))
    dense = k2.DenseFsaVec(log_probs(1, 7, 3), ints([[0, 0, 7]]))
    best = [
        k2.intersect_dense(g, dense, 50.0).get_tot_scores(True, False)
        for g in (composed, k2.ctc_graph([[1, 1, 2]], modified))
    ]
    close(*best)


def test_sort_connect_and_best_path():
    graph = k2.Fsa.from_str("0 3 -1 -9\n0 2 7 1\n0 1 5 2\n2 3 -1 0.5\n3").requires_grad_(True)
    assert k2.arc_sort(graph, ret_arc_map=True)[1].tolist() == [2, 1, 0, 3]
    assert arcs(k2.connect(graph)) == [[0, 2, -1], [0, 1, 7], [1, 2, -1]]
    path = k2.shortest_path(k2.connect(k2.arc_sort(graph)), True)
    path.scores.sum().backward()
    assert (path.labels.tolist(), graph.grad.tolist()) == ([7, -1], [0, 1, 0, 1])
    with pytest.raises(ValueError, match="b_fsa is not arc-sorted"):
        k2.compose(k2.ctc_topo(1), graph)


def test_attributes_are_checked():
    fsa = k2.linear_fsa([1])
    with pytest.raises(ValueError, match="has 2 arcs"):
        fsa.weights = torch.zeros(3)
    with pytest.raises(TypeError, match="float32"):
        fsa.scores = torch.zeros(2).double()
    with pytest.raises(
        ValueError, match="only one of graphs 0 and 1 has the attribute 'aux_labels'"
    ):
        k2.create_fsa_vec([fsa, k2.ctc_topo(1)])
    fsa.labels = ints([-1, 4])
    assert fsa.labels.tolist() == [0, -1]


def test_a_missing_name_says_so():
    for owner in (k2, k2.ragged, k2.RaggedTensor([[1]]), k2.linear_fsa([1])):
        with pytest.raises(AttributeError, match="fallback"):
            owner.no_such_name  # noqa: B018


def test_dicts():
    graphs = k2.create_fsa_vec([k2.ctc_topo(2), k2.ctc_topo(1)])
    graphs.scores = torch.randn(graphs.num_arcs)
    for fsa in (graphs, graphs[1]):
        assert str(k2.Fsa.from_dict(fsa.as_dict())) == str(fsa)
    with pytest.raises(ValueError, match="whole FsaVec"):
        k2.Fsa(graphs.as_dict()["arcs"][:-4])
    with pytest.raises(ValueError, match="too many"):
        k2.Fsa(ints([[0, 2**30, -1, 0]]))


def test_text_as_people_save_it():
    fsa = k2.Fsa.from_str(
        "\ufeff\r\n0\t1  2 [3 4] -Infinity\r\n\r\n0 1 5 [ ]\r\n1 2 -1 [] 1E-2 \r\n2",
        ragged_label_names=["words"],
    )
    assert (arcs(fsa), fsa.words.tolist()) == ([[0, 1, 2], [0, 1, 5], [1, 2, -1]], [[3, 4], [], []])
    close(fsa.scores, [-INF, 0, 0.01])
    fsa = k2.Fsa.from_openfst("1 0 7 0.5\n0 2\n1\n")
    assert (arcs(fsa), fsa.scores.tolist()) == ([[0, 1, 7], [0, 2, -1], [1, 2, -1]], [-0.5, 0, -2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1 1.5 0\n1 2 -1 0\n2", "line 1 .*label must be an integer"),
        ("\n1 2 -1 0\n2", "line 2 .*start state"),
        ("0 1 1 0\n1 2 -1 x\n2", "line 2 .*'x' is not a number"),
        ("0 1 1 0,5\n1 2 -1 0\n2", "line 1 .*not a number"),
        ("0 1 1 1 0\n1 2 -1 0\n2", "line 1 .*check acceptor"),
        ("0 1 1 0\n1 2 -1 0", "line 2 .*final state"),
        ("0 1 1 0\n1 2 1 0\n2", "line 2 .*label -1"),
        ("0 1 1 0\n1 2 -1 0\n0 2 -1 0\n2", "line 3 .*ordered"),
        ("0 2000000000 -1 0\n2000000000", "line 1 .*states must be below"),
    ],
)
def test_bad_text_names_its_line(text, message):
    with pytest.raises(ValueError, match=message):
        k2.Fsa.from_str(text)


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=5))
@example([-INF])
@example([-INF, INF])
@example([INF, -INF])
def test_scores_read_back_to_the_same_bits(scores):
    fsa = k2.linear_fsa([1] * (len(scores) - 1))
    fsa.scores = torch.tensor(scores)
    for openfst in (False, True):
        read = k2.Fsa.from_str(k2.to_str(fsa, openfst), openfst=openfst)
        has_no_final_state = openfst and scores[-1] == -INF
        assert torch.equal(
            read.arcs.values(), fsa.arcs.values()[: len(scores) - has_no_final_state]
        )


@given(
    st.lists(
        st.sampled_from(["0", "1", "2", "-1", "\n", "\n", "[", "]", "1.5", "inf", "é", "-"]),
        max_size=14,
    ),
    st.booleans(),
)
def test_any_text_is_read_or_refused_by_line(tokens, openfst):
    try:
        fsa = k2.Fsa.from_str(" ".join(tokens), openfst=openfst)
    except ValueError as error:
        assert str(error).startswith("line ")
    else:
        assert fsa.properties & k2.fsa_properties.VALID


def test_symbol_table(tmp_path):
    table = k2.SymbolTable.from_str("\ufeff<blk> 0\r\n\r\n猫\t5\r\n\u3000 2\n")
    assert (table["猫"], table[0], table.add("new"), table.ids) == (5, "<blk>", 6, [0, 2, 5, 6])
    table.to_file(tmp_path / "words")
    assert k2.SymbolTable.from_file(tmp_path / "words") == table
    for text in ("a 1\nb 1", "a 1\na 2", "a 1\nb", "a 0\nb 0"):
        with pytest.raises(ValueError, match="line 2"):
            k2.SymbolTable.from_str(text)


def test_labels_may_be_written_as_floats():
    text = "0 1 1.0 2.000000000000000000e+00 [ 3.0 ] 0.5\n1 2 -1.0 -1 [ ] 0\n2"
    fsa = k2.Fsa.from_str(text, acceptor=False, ragged_label_names=["words"])
    assert (fsa.labels.tolist(), fsa.aux_labels.tolist()) == ([1, -1], [2, -1])
    assert fsa.words.tolist() == [[3], []]
    for arc in ("0 1 1 2.5", "0 1 inf 2", "0 1 1 nan", "0 1 1e10 2", "0 1 [ 1 ] 2", "0 1.0 1 2"):
        with pytest.raises(ValueError, match=r"line 1 .*must be an integer"):
            k2.Fsa.from_str(f"{arc} 0\n1 2 -1 -1 0\n2", acceptor=False)


@pytest.mark.parametrize("infinity", ["Inf", "Infinity", "inf"])
def test_an_infinite_final_cost_is_no_final_state(infinity):
    fsa = k2.Fsa.from_openfst(f"0 1 1\n0 2 2\n2 {infinity}\n1 0.5")
    assert arcs(fsa) == [[0, 1, 1], [0, 2, 2], [1, 3, -1]]
    assert k2.Fsa.from_openfst(f"0 1 1\n1 {infinity}").get_tot_scores(True, True) == -INF
    assert k2.Fsa.from_openfst(f"0 {infinity}").shape == (1, None)


def test_labels_version_is_read_but_never_shown():
    fsa = k2.Fsa.from_dict({**k2.linear_fsa([1]).as_dict(), "labels_version": 3})
    assert list(fsa.as_dict()) == ["arcs"] and not list(fsa.named_non_tensor_attr())
    assert "labels_version" not in str(fsa) and fsa.labels_version == 0


def test_padding_on_the_left():
    rows = k2.RaggedTensor([[1.0, 2.0], [], [3.0, 4.0, 5.0]]).requires_grad_()
    assert rows.pad("constant", -1, pad_left=True).tolist() == [[-1, 1, 2], [-1] * 3, [3, 4, 5]]
    padded = rows.pad("replicate", -1, True)
    assert padded.tolist() == [[1, 1, 2], [-1] * 3, [3, 4, 5]]
    padded.sum().backward()
    assert rows.grad.tolist() == [2, 1, 1, 1, 1]


def test_a_ragged_tensor_shares_only_a_contiguous_tensor():
    table = torch.ones(3, 4)
    views = table, table[:, ::2], table[:, :1], table.T
    made = [k2.RaggedTensor(tensor=view) for view in views]
    table.zero_()
    assert [bool(each.values.any()) for each in made] == [False, True, True, True]
    assert k2.ragged.create_ragged_tensor(s="[ [1] [] ]").tolist() == [[1], []]
    with pytest.raises(TypeError, match="only one"):
        k2.RaggedTensor([[1]], s="[ [1] ]")


def test_arcs_compare_by_value_and_the_pushing_type_is_an_integer():
    fsa, other = k2.linear_fsa([1]), k2.linear_fsa([1])
    other.scores = -other.scores
    assert fsa.arcs == other.arcs != k2.linear_fsa([[1]]).arcs
    other.scores = other.scores + 0.5
    assert fsa.arcs != other.arcs and fsa.arcs != k2.linear_fsa([2]).arcs
    assert str(other.arcs) == "[ [ 0 1 1 0.5 ] [ 1 2 -1 0.5 ] [ ] ]"
    pushing = k2.DeterminizeWeightPushingType.kNoWeightPushing
    assert (int(pushing), str(pushing)) == (2, "DeterminizeWeightPushingType.kNoWeightPushing")


def test_arcs_show_the_present_scores():
    fsa = k2.add_epsilon_self_loops(k2.Fsa.from_str("0 1 -1 0.5\n1"))
    assert repr(fsa.arcs) == "[ [ 0 0 0 0 0 1 -1 0.5 ] [ ] ]"
    fsa.scores[0] = 2
    assert k2.Fsa(fsa.arcs).scores.tolist() == [2, 0.5]
    fsa.scores = fsa.scores + 1
    assert k2.Fsa(fsa.arcs.to("cpu").values()).scores.tolist() == [3, 1.5]
