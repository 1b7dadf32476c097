"""Where the connectors' weights lie. Distilling changes them too, so those in a DiT's file come first."""

from dataclasses import replace

from vcore.checkpoint import Checkpoint
from vcore.parts import Weights
from vcore_ltx2.names import BUNDLED_CONNECTORS


def bundled(part: Weights, checkpoint: Checkpoint) -> Weights:
    """The part from the DiT's file if that holds all of it, or else as it is."""
    if not (file := checkpoint.single_files.get("transformer")):
        return part
    own = replace(part, names=BUNDLED_CONNECTORS, file=file)
    wanted = BUNDLED_CONNECTORS.by_stored(dict(part.module.named_parameters()))
    return own if wanted.keys() <= own.stored(checkpoint).keys() else part
