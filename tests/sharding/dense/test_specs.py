import copy
import pickle

import pytest
from torch import nn

from sharding.dense import MeshRule, PartitionSpec, Specs, shard_dense, transformer_specs
from sharding.dense.mesh import mesh_sizes
from sharding.dense.specs import check_splits, find_paths, first_rule, resolve_params
from tests.support.dense import Block, preset, recommender

P = PartitionSpec


def test_the_first_rule_that_matches_the_whole_name_wins():
    rules = [MeshRule("gpu-.*", {"fsdp": -1, "model": 2}), MeshRule("gpu-big", {"model": 8})]
    assert mesh_sizes(first_rule(rules, "gpu-big").mesh, 8) == {"fsdp": 4, "model": 2}
    assert first_rule(rules, "my-gpu-big") is None


def test_a_star_stays_within_a_name_and_two_cross_any_number():
    paths = ["", "a", "a.0", "a.0.ffn", "a.10.ffn", "b.ffn"]
    assert find_paths("*.ffn", paths, "module") == ["b.ffn"]
    assert find_paths("a.*.ffn", paths, "module") == ["a.0.ffn", "a.10.ffn"]
    assert find_paths("**.ffn", paths, "module") == paths[3:]
    assert find_paths("", paths, "module") == [""]


def test_later_patterns_override_earlier_ones_and_a_bias_follows_its_weight():
    specs = Specs({"ffn.linear1": P(None, None), "ffn.*": P("model", "fsdp")})
    specs |= Specs({"ffn.linear1": P("fsdp", None), "norm.bias": P(("seq", "model"))})
    found = resolve_params(Block(), specs, {"fsdp": 2, "model": 2})
    assert {name: spec for name, spec in found.items() if any(spec)} == {
        "norm.bias": P("model"),
        "ffn.linear1.weight": P("fsdp", None),
        "ffn.linear1.bias": P("fsdp"),
        "ffn.linear2.weight": P("model", "fsdp"),
        "ffn.linear2.bias": P("model"),
    }
    assert pickle.loads(pickle.dumps(specs)) == copy.deepcopy(specs) == specs


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (Specs({"head": P("model")}), r"'head.weight' has 2 dimensions, \[3, 8\], but .* has 1"),
        (Specs({"head": P("modle", None)}), "axis 'modle', which the mesh lacks; did you mean"),
        (Specs({"haed": P(None, None)}), "pattern 'haed' matches no .* did you mean 'head'"),
        (Specs({"**.item": P(None, None)}), "matches no dense parameter"),
        (Specs(outputs={"*.linear1": P(None)}), r"pattern '\*.linear1' matches no module"),
        (Specs(outputs={"head": P("expert")}), "output of 'head' names the axis 'expert'"),
    ],
)
@pytest.mark.parametrize("is_in_rule", [False, True])
def test_a_bad_spec_is_named_even_in_a_rule_for_other_hardware(specs, message, is_in_rule):
    options = {"rules": [MeshRule("tpu", specs=specs)]} if is_in_rule else {"specs": specs}
    with pytest.raises(ValueError, match=message):
        shard_dense(recommender(1), {"data": -1}, **options)


def test_a_spec_takes_each_axis_once_and_only_names():
    with pytest.raises(ValueError, match="'model' twice"):
        P("model", ("fsdp", "model"))
    with pytest.raises(TypeError, match="got 0"):
        P(0, None)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"0": P("model", None)}, "splits 3 values 2 ways in dimension 0"),
        ({"1.in_proj_weight": P("model", None)}, "fused attention"),
        ({"0": P("data", "fsdp")}, "in two entries"),
        ({"0": P("data", None), "1.out_proj": P("fsdp", None)}, "name the same batch axes"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(params, message):
    model = nn.Sequential(nn.Linear(4, 3), nn.MultiheadAttention(4, 2))
    sizes = {"data": 2, "fsdp": 2, "model": 2}
    with pytest.raises(ValueError, match=message):
        check_splits(model, resolve_params(model, Specs(params), sizes), sizes)


def test_the_preset_takes_axis_names_and_needs_linear_layers():
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    specs = transformer_specs(
        layer, feed_forward="", batch_axes="data", seq_axes=None, tp_axes="tp"
    )
    assert specs.params == {"linear1": P("tp", "fsdp"), "linear2": P("fsdp", "tp")}
    assert set(specs.outputs.values()) == {P("data", None, "tp")}
    assert preset(Block()).params["attention.key"] == P("model", "fsdp")
    with pytest.raises(ValueError, match=r"MultiheadAttention at 'self_attn' has 1 nn.Linear"):
        transformer_specs(layer, attention="self_attn")


def test_a_backend_that_no_rule_knows_gives_a_warning():
    with pytest.warns(UserWarning, match=r"none of the rules \['gpu-.\*'\] matches .* 'gpu'"):
        assert (
            shard_dense(Block(), {"data": 1}, rules=[MeshRule("gpu-.*")], backend="gpu").rule
            is None
        )
