"""The target that the stored campaign judged."""

from dataclasses import replace

import torch

from moecheck import reference


def layer(p):
    """Right, but for down's adapter in float16."""
    if p.x.dtype == torch.float16:
        p = replace(p, down=p.down.without_adapters())
    return reference.layer(p).to(p.x.dtype)
