"""Draws a chain: lines of Python that hand on a graph in `fsa`, and show other results in `out`.

In a template, `<a|b>` is a choice, `$NAME` is one of `PARTS`, and `~name=` marks an argument that
may go by position. The other names come from `inputs.Inputs`.
"""

import random
import re
from typing import NamedTuple

from support.chains.inputs import random_text

PARTS = {
    "BOOL": "<False|True>",
    "COUNT": "<0|1|1|1|2|2|2|3|3>",
    "GRAPH": "<graph($TEXT)|learned(graph($TEXT))>",
    "GRAPHS": "<graphs($COUNT)|learned(graphs($COUNT))>",
    "OTHER": "<$GRAPH|$GRAPH|graphs(1)|learned(graphs(size(fsa)))>",
    "VEC": "<vec(fsa)|vec(fsa)|vec(fsa)|vec(fsa)|fsa>",
    "ONE": "<single(fsa)|single(fsa)|single(fsa)|fsa>",
    "TOKENS": "<[]|[]|[1]|[2, 2]|[3, 1, 2]>",
    "TEXTS": "<[]|[$TOKENS]|[$TOKENS]|[$TOKENS, $TOKENS]|[$TOKENS, $TOKENS, $TOKENS]>",
    "FRAMES": "<[0]|[1]|[1]|[2, 1]|[2]|[3, 1, 0]|[3, 2, 1]|[4]|[4, 2]|[1, 3]>",
    "HOLES": "<|||||, impossible=0.3|, impossible=1>",
    "DENSE": "dense(<size(fsa)|size(fsa)|size(fsa)|$COUNT>, $FRAMES$HOLES)",
    "BEAMS": "~search_beam=<1.5|20.0|20.0>, ~output_beam=<0.5|8.0|100.0>, <$FEW|$MANY|$MANY>",
    "FEW": "~min_active_states=<0|1>, ~max_active_states=<2|3|7>",
    "MANY": "~min_active_states=30, ~max_active_states=<10001|10001|10001|10001|10**9>",
    "FRAME_NAMES": "<|, seqframe_idx_name='seqframe'><|, frame_idx_name='frame'>",
    "SEMIRING": "~use_double_scores=$BOOL, ~log_semiring=$BOOL",
    "REDUCTION": "<'none'|'sum'|'mean'>",
    "NEW_SCORES": "<leaf|floats>(fsa.num_arcs$HOLES)",
    "RESCORE": "<|g.scores = floats(g.num_arcs); >",
    "BY_STATE": "k2.RaggedTensor(fsa.arcs.shape(), fsa.scores.clone())",
    # A look at a graph brings its arcs up to date, or builds a lazy lattice, which hides faults.
    "UNSEEN": "<|  # unseen>",
}


def _templates(text):
    """Each entry is `name: template`, and goes on over indented lines."""
    entries = re.sub(r"\n +", " ", text).split("\n")
    return dict(entry.split(": ", 1) for entry in entries if entry)


SOURCES = _templates("""
from_str: fsa = $GRAPH
graph_batch: fsa = $GRAPHS
create_fsa_vec: fsa = k2.create_fsa_vec([<|$GRAPH|$GRAPH|$GRAPH, $GRAPH|$GRAPH, $GRAPH, $GRAPH>])
from_fsas: fsa = k2.Fsa.from_fsas([$GRAPH<|, $GRAPH>])
from_openfst: fsa = k2.Fsa.from_openfst(<''|'0'|'0 1 1 2 0.5'|'0 1 1 2 0.5\\n1 0.25\\n0'>,
    acceptor=False)
linear_fsa: fsa = <learned|>(k2.linear_fsa(~labels=<$TOKENS|$TEXTS|ragged($TEXTS)>))
linear_fst: t = <$TOKENS|$TEXTS>; fsa = <learned|>(k2.linear_fst(~labels=t, ~aux_labels=t))
ctc_graph: fsa = <learned|>(k2.ctc_graph(~symbols=$TEXTS, ~modified=$BOOL))
ctc_topo: fsa = <learned|>(k2.ctc_topo(~max_token=<0|1|3>, ~modified=$BOOL))
trivial_graph: fsa = <learned|>(k2.trivial_graph(~max_token=<0|1|3>))
levenshtein_graph: fsa = <learned|>(k2.levenshtein_graph(~symbols=$TEXTS, ~ins_del_score=-0.6))
convert_dense: fsa = k2.convert_dense_to_fsa_vec(~dense_fsa_vec=dense($COUNT, $FRAMES$HOLES))
ctc_lattice: g = <learned|>(k2.ctc_graph([$TOKENS<|, $TOKENS>]));
    fsa = k2.intersect_dense(g, dense(size(g), $FRAMES$HOLES), 100.0)$UNSEEN
decoded_lattice: fsa = k2.intersect_dense_pruned(vec(<k2.ctc_topo(3)|$GRAPH>),
    dense(<1|2>, $FRAMES$HOLES), 20.0, 8.0, 30, 10000)
""")

STEPS = _templates("""
text_round_trip: o = $BOOL; fsa = k2.Fsa.from_str(k2.to_str_simple($ONE, o),
    acceptor=not torch.is_tensor(getattr(fsa, 'aux_labels', 0)), openfst=o)
to_text: out = <str(fsa)|k2.to_str(fsa, $BOOL)|fsa.to_str($BOOL)>
to_dot: k2.to_dot($ONE)
properties: out = fsa.properties_str, k2.properties_to_str(fsa.properties), fsa.get_filler('phones')
arcs: t = single(fsa).arcs_as_tensor(); out = t[:, :3], t.view(torch.float32)[:, 3], fsa.num_arcs
as_dict: fsa = k2.Fsa.from_dict(<fsa.as_dict()|pickle.loads(pickle.dumps(fsa.as_dict()))>)
pickle: fsa = <pickle.loads(pickle.dumps(fsa))|copy.deepcopy(fsa)|copy.copy(fsa)>
to_tensor: fsa = k2.Fsa(k2.to_tensor(fsa)<|.clone()>)
from_arcs: fsa = k2.Fsa(fsa.arcs<|, fsa.labels.clone()>)
wrap_in_vec: fsa = k2.create_fsa_vec(~fsas=[$ONE] * <1|2>)
cat: fsa = k2.cat(~srcs=[$VEC<|, vec(fsa)|, $GRAPHS>])
index_fsa: fsa = k2.index_fsa(~src=$VEC, ~indexes=indexes(size(fsa), $COUNT<|, -1>))
get_item: fsa = $VEC[<0|size(fsa) - 1>]
copy: fsa = fsa.<clone()|detach()|to('cpu')>
requires_grad: fsa = <learned(fsa.detach())|learned(fsa.detach())|fsa.requires_grad_(False)>
assign_scores: fsa.scores = <|fsa.scores * 0.5 + >$NEW_SCORES$UNSEEN
scale_scores: fsa.scores <*= 0.5|-= 0.25>$UNSEEN
update_scores: fsa.scores.<data|detach()>.mul_(0.5)$UNSEEN
stochastic_scores: fsa.set_scores_stochastic_(<leaf|floats>(fsa.num_arcs))$UNSEEN
assign_labels: t = fsa.labels<|.clone()>; t[t.ge(<1|3>)] = 0; fsa.labels = t$UNSEEN
edit_labels: fsa.labels[fsa.labels.ge(<1|3>)] = 0; fsa.__dict__['_properties'] = None$UNSEEN
edit_aux_labels: t = fsa.aux_labels; t = t if torch.is_tensor(t) else t.values; t[t.ge(2)] = 0
int_attribute: fsa.phones = indexes(4, fsa.num_arcs)<|; fsa.phones_filler = <-1|2>>
float_attribute: fsa.lm_scores = <leaf|floats>(fsa.num_arcs)<||; fsa.lm_scores_filler = -1.5>
ragged_attribute: fsa.<words|aux_labels> = ragged(texts(fsa.num_arcs))
other_attribute: fsa.<aux_labels = fsa.labels.clone()|pairs = floats(fsa.num_arcs, 2)|title = 'a'>
drop_aux_labels: <del fsa.aux_labels|fsa.rename_tensor_attribute_('aux_labels', 'tokens')>
rename_scores: fsa.rename_tensor_attribute_('scores', 'lm_scores');
    fsa.lm_scores = fsa.lm_scores.clone()
to_ragged: fsa.convert_attr_to_ragged_(~name='aux_labels', ~remove_eps=$BOOL)
connect: fsa = k2.connect(~fsa=fsa)
top_sort: fsa = k2.top_sort(~fsa=fsa)
reverse: fsa = k2.reverse(~fsa=fsa)
arc_sort: <fsa = k2.arc_sort(~fsa=fsa)|fsa, out = k2.arc_sort(~fsa=fsa, ~ret_arc_map=True)>
invert: <fsa = k2.invert(~fsa=fsa)|fsa, out = k2.invert(fsa, True)|fsa = fsa.invert()|fsa.invert_()>
closure: fsa = k2.closure(~fsa=$ONE)
union: fsa = k2.union(~fsas=$VEC)
remove_epsilon: fsa = k2.remove_epsilon(~fsa=fsa)
remove_self_loops: fsa = k2.remove_epsilon_self_loops(~fsa=fsa)
add_self_loops: fsa, out = k2.add_epsilon_self_loops(~fsa=fsa, ~ret_arc_map=True)
epsilons_to_loops: fsa = k2.remove_epsilon_and_add_self_loops(~fsa=fsa, ~remove_filler=$BOOL)
linear_with_loops: fsa = k2.<linear_fsa_with_self_loops|linear_fst_with_self_loops>(fsa)
expand_ragged: fsa, out = k2.expand_ragged_attributes(~fsas=fsa, ~ret_arc_map=True)
determinize: fsa = k2.determinize(~fsa=acyclic(<fsa|single(fsa)><|.detach()>),
    ~weight_pushing_type=k2.DeterminizeWeightPushingType.k<No|No|Tropical|Log>WeightPushing)
shortest_path: fsa = k2.shortest_path(~fsa=$VEC, ~use_double_scores=$BOOL)
one_best_decoding: fsa = k2.one_best_decoding(~lattice=$VEC, ~use_double_scores=$BOOL)
get_aux_labels: out = k2.get_aux_labels(~best_paths=$VEC)
random_paths: out = k2.random_paths(~fsas=$VEC, ~use_double_scores=$BOOL, ~num_paths=<1|3>)
prune_on_arc_post: fsa = k2.prune_on_arc_post(~fsas=$VEC, ~threshold_prob=<0.01|0.3>,
    ~use_double_scores=$BOOL)
equivalent: out = k2.is_rand_equivalent(acyclic(fsa), k2.connect(fsa), $BOOL, npath=3)
intersect: a, b = [k2.arc_sort(fsa), <k2.arc_sort|k2.arc_sort|>(acceptor($OTHER))]<|[::-1]>;
    fsa, *out = k2.intersect(~a_fsa=a, ~b_fsa=b, ~treat_epsilons_specially=$BOOL, ret_arc_maps=True)
compose: a, b = [k2.arc_sort(fsa), k2.arc_sort($OTHER)]<|[::-1]>;
    fsa = k2.compose(~a_fsa=a, ~b_fsa=b, ~treat_epsilons_specially=$BOOL<|, inner_labels='inner'>)
intersect_device: a, b = [k2.arc_sort($VEC), k2.arc_sort(acceptor($GRAPHS))]<|[::-1]>;
    fsa, *out = k2.intersect_device(~a_fsas=a, ~b_fsas=b, ~b_to_a_map=indexes(size(a), size(b)),
    ~sorted_match_a=$BOOL, ret_arc_maps=True)
replace_fsa: a, b = <$VEC, acceptor($GRAPH)|acceptor($GRAPHS), fsa>;
    fsa = k2.replace_fsa(~src=a, ~index=b, ~symbol_begin_range=<1|2>)
levenshtein: a, b = k2.levenshtein_graph([$TOKENS]), k2.levenshtein_graph($TEXTS);
    fsa = k2.levenshtein_alignment(~refs=a, ~hyps=b, ~hyp_to_ref_map=indexes(1, size(b)),
    ~sorted_match_ref=$BOOL)
intersect_dense: d = $DENSE; fsa = k2.intersect_dense(~a_fsas=$VEC, ~b_fsas=d,
    ~output_beam=<0.5|100.0>$FRAME_NAMES)$UNSEEN
intersect_mapped: d = dense(<1|2>, $FRAMES$HOLES); fsa = k2.intersect_dense($VEC, d, <0.5|100.0>,
    a_to_b_map=indexes(d.dim0(), size(fsa)).sort().values$FRAME_NAMES)$UNSEEN
intersect_pruned: d = $DENSE;
    fsa = k2.intersect_dense_pruned(~a_fsas=$VEC, ~b_fsas=d, $BEAMS$FRAME_NAMES)
dense: d = k2.DenseFsaVec(~log_probs=leaf(1, <0|1|3|3|4|4>, 4),
    ~supervision_segments=ints([[0, <0|0|1>, <0|1|1|3>]]), ~allow_truncate=<0|2>)<|.to('cpu')>;
    out = d.scores, d.duration, d.dim0(), str(d)
get_lattice: n = <size(fsa)|size(fsa)|$COUNT>; fsa = k2.get_lattice(~log_prob=leaf(n, 4, 4$HOLES),
    ~log_prob_len=ints(lengths(n, $FRAMES)), ~decoding_graph=fsa, $BEAMS)
tot_scores: out = $VEC.get_tot_scores($SEMIRING)
forward_scores: out = $VEC.get_forward_scores($SEMIRING)
backward_scores: out = $VEC.get_backward_scores($SEMIRING)
arc_post: out = $VEC.get_arc_post($SEMIRING)
backward: fsa = learned(vec(fsa).detach()); fsa.get_tot_scores($SEMIRING).sum().backward();
    out = fsa.grad
ctc_loss: d = $DENSE; n = indexes(4, size(fsa), <0|1>);
    out = k2.ctc_loss(~decoding_graph=$VEC, ~dense_fsa_vec=d, ~output_beam=<0.5|100.0>,
    ~delay_penalty=<0.0|0.0|0.1>, ~reduction=$REDUCTION, ~use_double_scores=$BOOL, target_lengths=n)
loss_modules: out = <k2.CtcLoss(100.0)(vec(fsa), dense(size(fsa), $FRAMES))|k2.MWERLoss()(vec(fsa),
    texts(size(fsa)), 0.5, 2)>
mwer_loss: out = k2.mwer_loss(~lattice=$VEC<|.clone()>, ~ref_texts=texts(size(fsa)),
    ~nbest_scale=<0.5|1.0>, ~num_paths=<1|3>, ~temperature=<1.0|2.0>,
    ~use_double_scores=$BOOL, ~reduction=$REDUCTION)
nbest: g = $VEC<|.clone()>;
    n = k2.Nbest.from_lattice(~lattice=g, ~num_paths=<1|3>)<||.top_k(1)|.intersect(g)>;
    fsa = n.fsa; out = n.shape, n.total_scores()
index_select: out = k2.index_select(~src=<fsa.scores|fsa.labels|leaf(fsa.num_arcs, 2)>,
    ~index=indexes(fsa.num_arcs, $COUNT, -1), ~default_value=<0|-1>)
index_add: out = floats($COUNT);
    k2.index_add(~index=indexes(len(out), fsa.num_arcs, -1), ~value=fsa.scores.detach(), in_out=out)
compose_arc_maps: t = indexes(5, $COUNT, -1);
    out = k2.compose_arc_maps(~step1_arc_map=t, ~step2_arc_map=indexes(len(t), $COUNT, -1))
index_and_sum: out = k2.ragged.index_and_sum(~src=fsa.scores.contiguous(),
    ~indexes=ragged(texts($COUNT, fsa.num_arcs, -1)))
ragged_select: out = k2.simple_ragged_index_select(fsa.labels.contiguous(),
    ragged([t[:1] for t in texts($COUNT, fsa.num_arcs, 0)]))
create_sparse: t = fsa.arcs.values(); out = k2.create_sparse(t[:, 0], t[:, 1], fsa.scores,
    (99, 99)).to_dense().sum(0)
ragged_sum: out = $BY_STATE.sum(<|~initial_value=1.5>)
ragged_logsumexp: out = $BY_STATE.logsumexp(<|~initial_value=-1.5>)
ragged_normalize: out = $BY_STATE.normalize(~use_log=$BOOL)
phantom: g = fsa.detach(); k2.autograd_utils.<phantom_set_scores_to(g,
    fsa.scores)|phantom_index_select_scores(g, fsa.scores, torch.arange(g.num_arcs).int())>; fsa = g
online: g = k2.arc_sort(vec($ONE.detach().clone())); n = <1|2>;
    d = k2.OnlineDenseIntersecter(~decoding_graph=g, ~num_streams=n, $BEAMS);
    $RESCOREfsa = decode_online(d, n, [$FRAMES<|, $FRAMES>])
rnnt: g = $ONE.detach().clone(); n = <1|2>; c = k2.RnntDecodingConfig(4, <1|2>, 8.0, <1|16>, 4);
    s = k2.RnntDecodingStreams([k2.RnntDecodingStream(g) for _ in range(n)], c);
    $RESCOREfsa = decode_rnnt(s, n, <0|1|2|3>, $BOOL)
""")


class Step(NamedTuple):
    name: str
    line: str
    seed: int  # for the inputs that the line draws, so that they outlast a cut in the chain


def _expand(template, rng):
    def part(match):
        return repr(random_text(rng)) if match[1] == "TEXT" else PARTS[match[1]]

    line = template
    while "$" in line:
        line = re.sub(r"\$([A-Z_]+)", part, line)
    while "<" in line:
        line = re.sub(r"<([^<>]*)>", lambda match: rng.choice(match[1].split("|")), line)
    if by_position := rng.randint(0, line.count("~")):
        line = re.sub(r"~\w+=", "", line, count=by_position)
    return line.replace("~", "")


def draw_chain(seed):
    rng, templates = random.Random(seed), {**SOURCES, **STEPS}
    names = [rng.choice(list(SOURCES)), *rng.choices(list(STEPS), k=rng.randint(3, 8))]
    return [Step(name, _expand(templates[name], rng), rng.randrange(1000)) for name in names]
