import gzip

import dlrm
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click_splits import SPLITS, ClickSplits
from generated_clicks import generate_clicks
from job import gather
from ratings import DataError

from tests.support.ranks import on_ranks


def write_clicks(path, count):
    (clicks,) = generate_clicks(count, count, lambda numbers: numbers >= 0)
    with gzip.open(path, "wt", compresslevel=1) as file:
        for label, counts, categories in zip(*(each.tolist() for each in clicks), strict=True):
            cells = ["" if np.isnan(each) else int(each) for each in counts]
            cells += [f"{each:08x}" * (each >= 0) for each in categories]
            print(label, *cells, sep="\t", file=file)
    return clicks


def splits(*arguments):
    return ClickSplits(dlrm.parse_options(list(map(str, arguments))), torch.device("cpu"))


@on_ranks(2)
def test_each_record_is_in_one_split_on_one_rank_whether_read_or_generated(rank, tmp_path):
    clicks = write_clicks(path := tmp_path / str(rank), 105)
    read, generated = (
        splits(*o, "--batch-size", 16) for o in (("--data", path), ("--records", 105))
    )
    for split, places in SPLITS.items():
        ids = []
        for ours, theirs in zip(read.batches(split), generated.batches(split), strict=True):
            assert torch.equal(ours[0], theirs[0]) and ours[0].isfinite().all()
            ids += ours[1]["C26"].values().tolist()
        expected = clicks.categories[np.isin(np.arange(105) % 10, places), -1]
        assert sorted(np.concatenate(gather(ids))) == sorted(expected)


def test_auc_is_the_share_of_pairs_in_order():
    data = splits("--records", 2000)
    ((numbers, _, labels),) = data.batches("held-out")
    clicked, others = (numbers[labels == label, 1] for label in (1, 0))
    auc = ((clicked[:, None] > others) + (clicked[:, None] == others) / 2).mean()
    loss = F.binary_cross_entropy_with_logits(numbers[:, 1], labels)
    count, found = data.score(lambda numbers, _: numbers[:, 1], "held-out")
    assert (count, found) == (200, pytest.approx({"auc": auc.item(), "log_loss": loss.item()}))


@on_ranks(2)
@pytest.mark.parametrize("good", [12, 19])
def test_a_bad_line_on_one_rank_is_named_on_all(rank, good, tmp_path):
    write_clicks(path := tmp_path / str(rank), good)
    with gzip.open(path, "at") as file:
        file.write("1\t2\n")
    with pytest.raises(DataError, match=rf"1, line {good + 1}: .* it has 2 fields"):
        list(splits("--data", path, "--batch-size", 4).batches("held-out"))
