"""Each of FBGEMM's options is honoured, changes no result, or is refused by name."""

import inspect

import pytest
import torch

from planner import DataType
from sharding import DistributedModelParallel, EmbeddingBagCollectionSharder, optim
from tests.support.models import T, assert_equal, batch, collection, tables, total
from tests.support.peer import needs_torchrec

HARMLESS = {
    "cache_load_factor": 0.1,
    "prefetch_pipeline": True,
    "bounds_check_mode": 3,
    "output_dtype": "fp32",
    "optimizer_state_dtypes": {"momentum1": torch.float32},
    "max_norm": 0.0,
    "eta": 0.5,
    "global_weight_decay": None,
}


def by_sharder(options, **config):
    sharder = EmbeddingBagCollectionSharder({"optimizer": "exact_adagrad"} | options)
    return DistributedModelParallel(collection(T=T, config=config), sharders=[sharder])


def in_backward(options, **config):
    module = collection(T=T, config=config)
    optim.apply_optimizer_in_backward(optim.Adagrad, module.parameters(), options)
    return DistributedModelParallel(module)


WAYS = pytest.mark.parametrize("wrap", [by_sharder, in_backward])


@WAYS
def test_options_that_change_no_result_are_accepted(wrap):
    others = {"stochastic_rounding": False, "beta1": 0.5, "momentum": 0.0}
    model = wrap(HARMLESS | others | {"learning_rate": 0.5})
    total(model(batch(T=[[0]]))).backward()
    assert_equal(tables(model)["T"][0], [0.5, 9.5])


@WAYS
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stochastic_rounding": False}, "'T' is BF16, .* stochastic_rounding=False; .* use FP32"),
        ({"bounds_check_mode": 2}, "bounds_check_mode=2; .*hash_ids"),
        ({"output_dtype": torch.bfloat16}, "output_dtype=torch.bfloat16; .*wire_dtype"),
        ({"optimizer_state_dtypes": {"momentum1": "bf16"}}, "optimizer_state_dtypes=.*is FP32"),
        ({"max_norm": 2.0}, "max_norm=2.0; .*weight_decay"),
        ({"momentum": 0.9}, "no option 'momentum'.*leave it out"),
        ({"cowclip_regularization": 1}, "cowclip_regularization=1; use weight_decay"),
        ({"gradient_clipping": 0.5}, "must be True or False, got 0.5; .*max_gradient"),
        ({"gradient_clipping": True, "max_gradient": -1}, "at least 0, got -1"),
        ({"gradient_clipping": True, "max_gradient": float("nan")}, "at least 0, got nan"),
        ({"max_gradeint": 1}, "no option 'max_gradeint'"),
    ],
)
def test_the_others_are_refused_with_the_way_out(wrap, options, message):
    with pytest.raises(ValueError, match=message):
        wrap(options, data_type=DataType.BF16)


def test_a_bound_without_the_switch_warns_and_clips_nothing():
    with pytest.warns(UserWarning, match="add gradient_clipping=True"):
        model = by_sharder({"optimizer": "sgd", "lr": 1, "max_gradient": 0.5})
    total(model(batch(T=[[0]]))).backward()
    assert_equal(tables(model)["T"][0], [0, 9])


def test_options_of_no_optimizer_do_not_ask_for_one():
    def wrap(options):
        sharders = [EmbeddingBagCollectionSharder(options)]
        return DistributedModelParallel(collection(T=T), sharders=sharders)

    total((model := wrap(HARMLESS))(batch(T=[[0]]))).backward()
    assert_equal(tables(model)["T"], T)
    for name in ("gradient_clipping", "rate"):
        with pytest.raises(ValueError, match=f"have '{name}', but table 'T' has no optimizer"):
            wrap({name: True})


def test_a_tables_beta_and_a_sharders_are_merged():
    module = collection(T=T)
    optim.apply_optimizer_in_backward(optim.Adam, module.parameters(), {"beta2": 0.25})
    sharders = [EmbeddingBagCollectionSharder({"beta1": 0.5, "beta2": 0.75})]
    model = DistributedModelParallel(module, sharders=sharders)
    assert model.fused_optimizer.param_groups[0]["betas"] == (0.5, 0.25)


@needs_torchrec
def test_every_option_of_fbgemm_is_known_and_its_default_is_accepted():
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        SplitTableBatchedEmbeddingBagsCodegen,
    )

    parameters = inspect.signature(SplitTableBatchedEmbeddingBagsCodegen.__init__).parameters
    defaults = {name: each.default for name, each in parameters.items()}
    # TorchRec sets these itself, and tables take no momentum.
    for name in ("self", "embedding_specs", "weights_precision", "pooling_mode", "momentum"):
        del defaults[name]
    total((model := by_sharder(defaults))(batch(T=[[0]]))).backward()
    assert_equal(tables(model)["T"][0], T[0] - 0.01)


@needs_torchrec
@pytest.mark.parametrize("name", ["LAMB", "LarsSGD", "PartialRowWiseLAMB"])
def test_torchrecs_other_optimizers_are_refused_by_name(name):
    import torchrec

    with pytest.raises(ValueError, match=f"{name}.* cannot run in backward; use one of"):
        optim.apply_optimizer_in_backward(
            getattr(torchrec.optim, name), collection(T=T).parameters(), {}
        )
