"""TorchRec's collections, options, plans and checkpoints.

They are recognised by duck typing. Only `to_torchrec_plan` imports TorchRec.
"""

from sharding.interop.checkpoints import load_torchrec_checkpoint
from sharding.interop.plans import from_torchrec_plan, to_torchrec_plan

__all__ = ["from_torchrec_plan", "load_torchrec_checkpoint", "to_torchrec_plan"]
