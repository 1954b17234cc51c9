"""Sums gradients over the ranks, overlapping communication with the backward pass.

DistributedDataParallel needs every rank to run a backward pass through one module's `forward`.
Here a rank's batch may be empty, and a loss may call any method of the model.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tnf_core.ops.cuda import copy_to_device
from tnf_core.training import distributed

# Each all-reduce has a fixed latency, so small models use a single one.
_MIN_BUCKET_ELEMENTS = 1 << 19
_MAX_BUCKET_COUNT = 16


class _Bucket(NamedTuple):
    parameters: list[nn.Parameter]
    values: Tensor
    """The slice of the flat buffer that holds the gradients of `parameters`."""


class GradientReducer:
    """All-reduces gradients in buckets, last layers first, in the same order on every rank.

    After `finish_reduction`, `gradient` holds the flattened gradients of `parameters`, summed over
    the ranks. `scalar_count` further values are sent with the last bucket, which saves a
    collective in each step.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], scalar_count: int) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        # The scalars come first, next to the gradients that the backward pass completes last.
        # They are padded, so that each gradient keeps the alignment of vectorized kernels.
        offset = -(-scalar_count // 16) * 16
        self._buffer = parameters[0].new_zeros(offset + sum(sizes))
        self._scalars, self.gradient = self._buffer[:scalar_count], self._buffer[offset:]
        self._parameters, self._views = parameters, self.gradient.split(sizes)
        self._buckets: list[_Bucket] = []
        min_bucket_size = max(sum(sizes) // _MAX_BUCKET_COUNT, _MIN_BUCKET_ELEMENTS)
        start = end = len(self.gradient)
        bucket_parameters: list[nn.Parameter] = []
        for parameter in reversed(parameters):
            bucket_parameters.insert(0, parameter)
            start -= parameter.numel()
            can_split = min(end - start, start) >= min_bucket_size
            if not start or (distributed.get_world_size() > 1 and can_split):
                self._buckets.append(_Bucket(bucket_parameters, self.gradient[start:end]))
                bucket_parameters, end = [], start
        self._last_bucket_with_scalars = self._buffer[: offset + len(self._buckets[-1].values)]
        self._pending_gradient_counts: list[int] = []
        self._requests: list[Any] = []

    @contextmanager
    def overlap_backward(self) -> Iterator[None]:
        """Within this context, send each bucket but the last as soon as its gradients exist."""
        self._pending_gradient_counts = [len(bucket.parameters) for bucket in self._buckets]
        hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            for index, bucket in enumerate(self._buckets[:-1])
            for parameter in bucket.parameters
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def finish_reduction(self, scalars: Sequence[float]) -> Tensor:
        """Send the remaining buckets, wait for all, and return the sum of `scalars` over ranks."""
        for bucket in self._buckets[len(self._requests) : -1]:
            self._send_bucket(bucket)
        self._fill_bucket(self._buckets[-1])
        self._scalars.copy_(copy_to_device(torch.tensor(scalars), self._scalars.device))
        distributed.all_reduce_sum(self._last_bucket_with_scalars)
        while self._requests:
            self._requests.pop().wait()
        return self._scalars

    def assign_gradients(self) -> None:
        """Set each parameter's `grad` to its view of `gradient`."""
        for parameter, view in zip(self._parameters, self._views, strict=True):
            parameter.grad = view.view_as(parameter)

    def _on_gradient(self, bucket_index: int, _: Tensor) -> None:
        self._pending_gradient_counts[bucket_index] -= 1
        while not self._pending_gradient_counts[len(self._requests)]:
            self._send_bucket(self._buckets[len(self._requests)])

    def _send_bucket(self, bucket: _Bucket) -> None:
        self._fill_bucket(bucket)
        self._requests.append(dist.all_reduce(bucket.values, async_op=True))

    @staticmethod
    def _fill_bucket(bucket: _Bucket) -> None:
        gradients = (
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for parameter in bucket.parameters
        )
        torch.cat([gradient.flatten() for gradient in gradients], out=bucket.values)
