"""The training modules of the decoder of a shared grid, with and without a local decoder."""

from collections.abc import Iterator, Sequence
from itertools import chain

from torch import Tensor

from tnf_core.covariance.ensemble import compute_max_signal_count
from tnf_core.decoders.batch_encoder import BatchEncoder
from tnf_core.decoders.local.training import UnrolledTraining
from tnf_core.decoders.shared_grid.model import SharedGridModel
from tnf_core.decoders.training.base import DecoderTraining
from tnf_core.forward.base import Signal
from tnf_core.forward.batching import stack_signals
from tnf_core.training import distributed
from tnf_core.training.module import TrainingDataset


def _stack_grids(decoder: SharedGridModel, signals: Sequence[Signal]) -> Tensor:
    return stack_signals(signals, decoder.device)  # type: ignore[arg-type]


def _read_training_signals(decoder: SharedGridModel, dataset: TrainingDataset) -> list[Signal]:
    return [*dataset.sample_subset(compute_max_signal_count(len(decoder.basis.mean))).values()]


def _record_residuals(decoder: SharedGridModel, signals: Sequence[Signal]) -> None:
    """Fill `decoder.residuals` from `signals`. If they are too few, the last row is repeated."""
    for index, signal in enumerate(signals[: len(decoder.residuals)]):
        decoder.record_residual(index, _stack_grids(decoder, [signal]))
    for buffer in (decoder.residuals, decoder.residual_keys):
        buffer[index + 1 :] = buffer[index]


class ClosedFormTraining(DecoderTraining):
    """Fits a `decoder` that has only global components. Rank 0 does all of the work."""

    is_closed_form = True
    optimizers = ()

    def __init__(self, decoder: SharedGridModel, dataset: TrainingDataset) -> None:
        super().__init__(decoder, dataset)
        self._decoder = decoder
        self._signals: list[Signal] = []

    def setup_training(self, step: int) -> None:
        if not distributed.get_rank():
            self._signals = _read_training_signals(self._decoder, self.dataset)
            grids = _stack_grids(self._decoder, self._signals)
            self._decoder.basis.fit_covariance(grids, self.config.train.steps)
            self._decoder.basis.fit_components(grids)

    def finish_training(self) -> None:
        """Fit the components again with the held-out signals, whose score has been recorded."""
        held_out = [*chain(*distributed.gather_object(self.dataset.get_held_out()))]
        if not distributed.get_rank():
            signals = held_out + self._signals
            self._decoder.basis.fit_components(_stack_grids(self._decoder, signals))
            _record_residuals(self._decoder, signals)


class ResidualTraining(UnrolledTraining):
    """Fits the global components of `decoder`, and trains its local decoder on their residuals."""

    def __init__(self, decoder: SharedGridModel, dataset: TrainingDataset) -> None:
        assert decoder.local
        super().__init__(decoder.local, dataset)
        self.model = self._shared_decoder = decoder
        self._encoder = BatchEncoder(decoder, self.config.store.dtype, refine_pixels=False)

    def setup_training(self, step: int) -> None:
        decoder = self._shared_decoder
        if not step:
            decoder.basis.fit_components(
                _stack_grids(decoder, _read_training_signals(decoder, self.dataset))
            )
        super().setup_training(step)

    def finish_training(self) -> None:
        if not distributed.get_rank():
            signals = self.dataset.sample_subset(len(self._shared_decoder.residuals))
            _record_residuals(self._shared_decoder, [*signals.values()])

    def _iter_dense_batches(self, signals: Sequence[Signal]) -> Iterator[Tensor]:
        for batch in super()._iter_dense_batches(signals):
            yield self._shared_decoder.basis.split_signals(batch)[1]
