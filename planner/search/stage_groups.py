"""The groups of stages in which a piece's size is measured.

A piece's loads rise together within a group, but not between groups: long bags load the ids'
exchange, large tables the update, and wide ones the results. Ranks must be balanced in each.
"""

import numpy as np

from planner.cost import work as w
from planner.cost.model import CostModel
from planner.cost.workload import Floats

IDS, OWN_WORK, RESULTS = range(3)
GROUPS = 3


def group_sizes(model: CostModel) -> Floats:
    """Return `model.size` in parts, `[GROUPS, KINDS]`: ids, the owner's own work, and results."""
    group = np.full(w.KINDS, OWN_WORK)
    group[w.ID_BYTES], group[[w.RESULT_BYTES, w.GRADIENT_BYTES]] = IDS, RESULTS
    return model.size * (group == np.arange(GROUPS)[:, None])
