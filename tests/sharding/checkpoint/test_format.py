import json
import random
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch

from sharding.checkpoint.format import decode_value, encode_value


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**200, -0.0, 0.1, float("inf"), float("nan"), "naïve \ud800", b"\xff"],
        {1: (2, [3]), "tuple": {4}, (5, 6): frozenset(), None: OrderedDict(a=Counter([7, 7]))},
        random.Random(0).getstate(),
        np.random.RandomState(0).get_state(),
        [np.float32(1.5), np.zeros((0, 2)), np.arange(6).reshape(2, 3).T.copy(), np.str_("a")],
        [torch.get_rng_state(), torch.zeros(0, 3), torch.tensor(1.5).bfloat16(), torch.eye(2)[0]],
    ],
)
def test_values_come_back_with_their_types(value):
    text = json.dumps(encode_value(value, "extras"), allow_nan=False)
    assert repr(decode_value(json.loads(text))) == repr(value)


def test_anything_else_is_refused_by_its_place():
    with pytest.raises(TypeError, match=r"extras\['a'\]\[1\] is a Linear.*give its state_dict"):
        encode_value({"a": [0, torch.nn.Linear(1, 1)]}, "extras")
