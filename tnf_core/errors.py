"""Errors with user-facing messages. They are permanent: retrying does not resolve them."""


class TnfError(Exception):
    """Base class of the user-facing errors. The command line prints it as one line."""


class ConflictError(TnfError):
    """The output already contains other files or another job's results. It was not modified."""


class StorageError(TnfError):
    """A storage request was rejected, or failed on every retry."""


class CorruptError(TnfError):
    """An object of a store or model is missing, truncated or modified."""


class ShardError(TnfError):
    """An input shard cannot be read completely."""


class SampleError(TnfError):
    """A sample is invalid. The failure is recorded, and the run continues."""


class TrainingPaused(Exception):
    """Not an error: all ranks stopped after a checkpoint, so that the executor can add workers."""
