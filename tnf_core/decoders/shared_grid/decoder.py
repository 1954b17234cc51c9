"""The decoder of a shared grid: `SharedGridModel`, with its choice of training module."""

from tnf_core.decoders.shared_grid.model import SharedGridModel
from tnf_core.decoders.shared_grid.training import ClosedFormTraining, ResidualTraining
from tnf_core.training.module import TrainingDataset, TrainingModule


class SharedGridDecoder(SharedGridModel):
    """What `decoder.kind=local` builds for `NxD` tokens if the signal type has a shared grid."""

    def recipe(self, dataset: TrainingDataset) -> TrainingModule:
        return (ResidualTraining if self.local else ClosedFormTraining)(self, dataset)
