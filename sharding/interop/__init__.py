"""Working with other libraries. Importing this package imports none of them."""

from sharding.adapters.plans import from_torchrec_plan, to_torchrec_plan
from sharding.interop.checkpoints import load_torchrec_checkpoint

__all__ = ["from_torchrec_plan", "load_torchrec_checkpoint", "to_torchrec_plan"]
