"""Forward maps, which compute sensor measurements from a field (PONP, Table 1)."""

from tnf_core.forward.base import ForwardMap, Observed
from tnf_core.forward.points import Pixels, Points, observe_all_points, observe_masked_grid
from tnf_core.forward.projection import Projection
from tnf_core.forward.views import Views
from tnf_core.forward.volume import VolumeRendering

__all__ = [
    "ForwardMap",
    "Observed",
    "Pixels",
    "Points",
    "Projection",
    "Views",
    "VolumeRendering",
    "observe_all_points",
    "observe_masked_grid",
]
