"""The unsharded quantized collections: beside TorchRec's, exported, copied and changed."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.ao.quantization import PlaceholderObserver, QConfig
from torch.export import Dim, ShapesCollection

import sharding
from quant import QuantEmbeddingBagCollection, QuantEmbeddingCollection, quantize_inference_model
from sharding import InputError, KeyedJaggedTensor, optim
from tests.support.models import ROOT, T, U, assert_equal, batch, collection, outputs, shard
from tests.support.peer import needs_torchrec
from tests.support.quantized import Case

KINDS = ["sequence", "sum", "mean", "weighted"]


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint4x2, torch.quint2x4, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_results_match_torchrecs_quantized_modules(kind, dtype):
    torchrec = pytest.importorskip("torchrec")
    from torchrec.inference.modules import quantize_inference_model as their_quantizer

    def run(library, quantizer):
        names = ("Embedding", "EmbeddingBag")[kind != "sequence"]
        options = {"pooling": library.PoolingType.MEAN} if kind == "mean" else {}
        configs = [
            getattr(library, f"{names}Config")(50, 32, name, feature_names=[name], **options)
            for name in "TU"
        ]
        options = {"is_weighted": True} if kind == "weighted" else {}
        model = nn.Sequential(getattr(library, f"{names}Collection")(configs, **options))
        model.load_state_dict(dict(zip(model.state_dict(), values, strict=True)))
        features = library.KeyedJaggedTensor(["T", "U"], ids, weights, lengths)
        result = quantizer(model, quantization_dtype=dtype)(features)
        return {n: result[n].values() if kind == "sequence" else result[n] for n in "TU"}

    values, lengths = torch.randn(2, 50, 32), torch.tensor([3, 0, 1, 5, 2, 2])
    ids, weights = torch.randint(50, (13,)), torch.rand(13) if kind == "weighted" else None
    compare = assert_equal if kind == "sequence" else torch.testing.assert_close
    compare(run(sharding, quantize_inference_model), run(torchrec, their_quantizer))


def observers(activation, weight):
    return [PlaceholderObserver.with_args(dtype=dtype) for dtype in (activation, weight)]


@needs_torchrec
@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_from_float_reads_a_qconfig_as_torchrec_does(name):
    import torchrec
    from torchrec.modules.embedding_configs import QuantConfig

    configs = [getattr(torchrec, f"{name}Config")(8, 16, key) for key in "TU"]
    source = getattr(torchrec, f"{name}Collection")(configs)
    widths = {"U": torch.quint4x2, "of another collection": torch.float16}
    source.qconfig = QuantConfig(*observers(torch.float32, torch.qint8), widths)
    ours = QuantEmbeddingCollection if name == "Embedding" else QuantEmbeddingBagCollection
    theirs = getattr(torchrec.quant.embedding_modules, f"{name}Collection")
    lengths = torch.ones(4, dtype=torch.int64)
    features = torchrec.KeyedJaggedTensor(["T", "U"], torch.arange(4), lengths=lengths)
    found, expected = (kind.from_float(source)(features) for kind in (ours, theirs))
    assert type(found) is type(expected)
    for key in "TU":
        pair = [
            each[key].values() if name == "Embedding" else each[key] for each in (found, expected)
        ]
        torch.testing.assert_close(*pair)


def test_from_float_copies_a_float_collection_of_its_kind_and_refuses_the_rest():
    source, features = collection(T=T, weighted=True), batch([2, 3], T=[[1, 4]])
    with pytest.raises(ValueError, match=r"needs module\.qconfig"):
        QuantEmbeddingBagCollection.from_float(source)
    source.qconfig = QConfig(*observers(torch.float16, torch.quint4x2))
    found = QuantEmbeddingBagCollection.from_float(source)
    assert_equal(source.embedding_bags["T"].weight.detach(), T)
    options = {"quantization_dtype": "int4", "output_dtype": torch.float16}
    expected = quantize_inference_model(copy.deepcopy(source), **options)
    assert_equal(outputs(found(features)), outputs(expected(features)))
    for other in (found, collection(False, T=T), shard(source, "table_wise").module):
        with pytest.raises(TypeError, match="takes an unsharded float EmbeddingBagCollection"):
            QuantEmbeddingBagCollection.from_float(other)


def test_torchrecs_other_arguments_are_ignored_or_refused_by_name():
    given = [sharding.EmbeddingConfig(8, 4, "T", sharding.DataType.INT8)], "cpu", False, torch.half
    assert (
        QuantEmbeddingCollection(*given, None, True, row_alignment=8).output_dtype() == torch.half
    )
    with pytest.raises(ValueError, match="does not support quant_state_dict_split_scale_bias"):
        QuantEmbeddingCollection(*given, quant_state_dict_split_scale_bias=True)


def exported(model, features, **options):
    shapes = ShapesCollection()
    for tensor in (features.values(), features.lengths(), features.weights_or_none()):
        if tensor is not None:
            shapes[tensor] = (Dim.DYNAMIC,)
    return torch.export.export(model, (features,), dynamic_shapes=shapes, **options)


@pytest.mark.parametrize(
    "kind", [KINDS[0], *(pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS[1:])]
)
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_exported_collection_takes_other_batches_and_gives_the_same_bits(kind, strict):
    case = Case(kind, None)
    keys = case.features.keys()

    def in_order(size):
        parts = [case.batch(size, size)[key] for key in keys]
        fields = ([getattr(p, name)() for p in parts] for name in ("values", "weights", "lengths"))
        values, weights, lengths = map(torch.cat, fields)
        return KeyedJaggedTensor(keys, values.long(), weights, lengths.long())

    program = exported(case.unsharded, in_order(5), strict=strict).module()
    for features in map(in_order, (2, 3, 33)):
        assert_equal(outputs(program(features)), outputs(case.unsharded(features)))


class Scorer(nn.Module):
    """Takes and returns tensors alone, so that its program needs nothing but torch."""

    def __init__(self):
        super().__init__()
        self.bags = collection(T=T, config={"padding_idx": 1, "pooling": sharding.PoolingType.MEAN})
        self.rows, self.head = collection(False, U=U, config={"hash_ids": True}), nn.Linear(5, 1)

    def forward(self, ids, lengths):
        features = KeyedJaggedTensor(["T", "U"], ids, lengths=lengths.flatten())
        rows = self.rows(features)["U"].to_padded_dense(2).sum(dim=1)
        return self.head(torch.cat([self.bags(features)["T"], rows], dim=1))


@pytest.mark.slow
def test_saved_programs_give_the_same_output_in_a_fresh_process(tmp_path):
    model = quantize_inference_model(Scorer(), per_table_weight_dtype={"U": "int4"})
    example = torch.tensor([0, 7, 3, 99]), torch.tensor([[2, 1], [0, 1]])
    shapes = ({0: Dim("ids")}, {1: Dim("batch")})
    torch.export.save(
        torch.export.export(model, example, dynamic_shapes=shapes), tmp_path / "a.pt2"
    )
    torch.export.save(exported(model.bags, batch(T=[[0], [1, 2]])), tmp_path / "b.pt2")
    inputs = torch.tensor([1, 2, 3, 4, -5, 6, 7]), torch.tensor([[2, 0, 2], [1, 2, 0]])
    torch.save(inputs, tmp_path / "in")
    script = """if True:
        import sys, torch
        folder = sys.argv[1]
        ids, lengths = torch.load(f"{folder}/in")
        program = torch.export.load(f"{folder}/a.pt2").module()
        scores = torch.cat([program(ids, lengths), program(ids[:0], 0 * lengths[:, :1])])
        assert "sharding" not in sys.modules
        from sharding import KeyedJaggedTensor
        features = KeyedJaggedTensor(["T"], ids[:4], lengths=lengths[0])
        bags = torch.export.load(f"{folder}/b.pt2").module()(features)
        torch.save({"scores": scores, "bags": bags["T"]}, f"{folder}/out")
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, check=True, timeout=200)
    bags = model.bags(batch(T=[[1, 2], [], [3, 4]]))["T"]
    scores = torch.cat([model(*inputs), model(inputs[0][:0], 0 * inputs[1][:, :1])])
    assert_equal(torch.load(tmp_path / "out"), {"scores": scores, "bags": bags})


def test_bad_input_raises_in_the_collection_and_in_its_program():
    model = quantize_inference_model(collection(T=T, U=U), quantization_dtype="int4")
    program = exported(model, batch(T=[[0], [1]], U=[[2], [3, 4]])).module()
    for bad in (8, -1):
        with pytest.raises(InputError, match=rf"id {bad} in sample 1, outside \[0, 8\)"):
            model(batch(T=[[0], [bad]], U=[[], []]))
        with pytest.raises(RuntimeError, match=r"feature 'T' has an id outside \[0, 8\)"):
            program(batch(T=[[0], [bad]], U=[[], []]))
    with pytest.raises(RuntimeError, match="add up to the number of values"):
        program(KeyedJaggedTensor(["T", "U"], torch.arange(3), lengths=torch.ones(4).long()))


def test_a_collection_that_has_served_can_be_copied_and_given_other_weights(tmp_path):
    case = Case("sum", None)
    for model in (copy.deepcopy(case.unsharded), pickle.loads(pickle.dumps(case.unsharded))):
        case.check(model)
    torch.save(case.unsharded.state_dict(), tmp_path / "state")
    state, used = torch.load(tmp_path / "state", mmap=True), case.blank()
    used(case.features)
    for model in (used, case.blank().to("meta")):
        model.load_state_dict(state, assign=True)
        case.check(model)
        assert [p.data_ptr() for p in model.parameters()] == [t.data_ptr() for t in state.values()]
    case.check_output(used.float()(case.features), case.features)


def test_rows_of_another_width_are_refused_even_where_they_are_as_long():
    narrow, wide = (
        quantize_inference_model(collection(T=T[:, :1]), quantization_dtype=width)
        for width in ("int4", "int8")
    )
    for state in (narrow.state_dict(), sharding.full_state_dict(narrow)):
        with pytest.raises(RuntimeError, match="is INT4, but the table is stored as INT8"):
            shard(copy.deepcopy(wide), "row_wise").load_state_dict(state)


def test_per_id_weights_get_gradients_but_tables_never_train():
    model = quantize_inference_model(collection(T=T, weighted=True), quantization_dtype="fp16")
    features = batch(T=[[0, 5]], weights=torch.ones(2, requires_grad=True))
    model(features).values().sum().backward()
    assert_equal(features.weights().grad, [11, 66])
    with pytest.raises(ValueError, match="cannot be trained"):
        optim.apply_optimizer_in_backward(optim.SGD, model.parameters(), {"lr": 1})


def test_a_collection_that_has_moved_gets_kernels_for_its_new_device():
    model = quantize_inference_model(collection(T=T))
    expected = model(batch(T=[[1]]))["T"]
    (old := model._state).context.device = torch.device("meta")
    assert_equal(model(batch(T=[[1]]))["T"], expected)
    assert model._state is not old
