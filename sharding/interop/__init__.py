"""Plans and checkpoints to and from TorchRec. Only `to_torchrec_plan` imports it."""

from sharding.interop.checkpoints import load_torchrec_checkpoint
from sharding.interop.plans import from_torchrec_plan, to_torchrec_plan

__all__ = ["from_torchrec_plan", "load_torchrec_checkpoint", "to_torchrec_plan"]
