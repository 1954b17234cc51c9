"""The encode stage of `tnf tokenize`, which is all that a process with a GPU runs."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.executors.worker_process import validate_shared_storage
from pipeline.utilization import GPU_SECONDS, StageTimer
from tnf_core.config import Config, RunSettings
from tnf_core.errors import SampleError
from tnf_core.io.storage import Storage
from tnf_core.kinds import Field
from tnf_core.store.manifest import MANIFEST_FILE, MODEL_DIRECTORY

if TYPE_CHECKING:
    import torch

    from tnf_core.decoders.batch_encoder import EncodedBatch

log = logging.getLogger("tnf")


class DeferredSignal(NamedTuple):
    """A signal that is still to be decoded, on the encoder's device."""

    item: Any
    """From `Kind.read_header`."""
    nbytes: int


class EncodeWorker:
    """Encodes batches of signals with the model of `store`. Several threads may call it."""

    def __init__(
        self, store: Storage, config: Config, run_settings: RunSettings, device: torch.device
    ) -> None:
        # Deferred, so that the driver can reference this class without importing torch.
        from tnf_core.decoders.batch_encoder import BatchEncoder
        from tnf_core.tokenizer import Tokenizer

        validate_shared_storage(store, MANIFEST_FILE)
        self._signal_type = config.signal
        tokenizer = Tokenizer.load((store / MODEL_DIRECTORY).url, device, config.signal.kind)
        if run_settings.compile:
            tokenizer.decoder.compile_kernels()
        self.encoder = BatchEncoder(
            tokenizer.decoder,
            config.store.dtype,
            run_settings.batch,
            measure_channels=isinstance(config.signal, Field),
        )
        self.timer = StageTimer(None if device.type == "cpu" else GPU_SECONDS)

    def __call__(self, signals: Sequence[Any]) -> tuple[EncodedBatch | None, dict[str, float]]:
        """Return the rows of `signals`, and the result of `StageTimer.drain_seconds`.

        The rows are None if a `DeferredSignal` could not be decoded.
        """
        with self.timer.measure_stage("encode"):
            try:
                signals = self._decode_deferred_signals(signals)
            except SampleError as error:
                log.warning("repeating a batch on a CPU, since run.gpu_decode failed: %s", error)
                return None, {}
            rows = self.encoder(signals)
        return rows, self.timer.drain_seconds()

    def _decode_deferred_signals(self, signals: Sequence[Any]) -> Sequence[Any]:
        if not (items := [signal.item for signal in signals if isinstance(signal, DeferredSignal)]):
            return signals
        tensors = iter(self._signal_type.decode_batch(items, self.encoder.decoder.device))
        return [
            next(tensors) if isinstance(signal, DeferredSignal) else signal for signal in signals
        ]
