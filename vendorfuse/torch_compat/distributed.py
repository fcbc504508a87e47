"""torch.distributed's private names."""

from typing import Any

import torch.distributed as dist


def job_store() -> Any:
    """The key-value store that all ranks share. None outside a job, or if its other ranks are only pretended."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    return None if dist.get_backend() == "fake" else dist.distributed_c10d._get_default_store()
