"""Selects the executor that `run.executor` names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

from pipeline.executors.base import Executor
from pipeline.executors.child_process import call_in_child_process
from pipeline.executors.cluster import find_cluster_address, is_ray_initialized
from pipeline.executors.host_process import has_process_group, is_process_owned
from pipeline.executors.inline import InlineExecutor
from pipeline.executors.ray_executor import RayExecutor
from tnf_core.config import RunSettings
from tnf_core.errors import TnfError


@contextmanager
def open_executor(settings: RunSettings) -> Iterator[Executor]:
    """Yield the executor for `settings`: by default Ray where it is installed, otherwise inline.

    Raises `TnfError` if `run.executor` is `ray` and Ray is not installed.
    """
    if settings.executor == "inline":
        yield InlineExecutor(settings)
    elif find_spec("ray"):
        with RayExecutor(settings) as executor:
            yield executor
    elif settings.executor == "ray":
        raise TnfError(
            "run.executor is ray, but Ray is not installed; install tnf on Python 3.14, which "
            "includes Ray, or set run.executor=inline"
        )
    else:
        yield InlineExecutor(settings, is_ray_missing=True)


def run_job[T](
    job: Callable[[Executor], T],
    settings: RunSettings,
    is_short: Callable[[], bool] = lambda: False,
) -> T:
    """Call the picklable `job` with the executor for `settings`, and return its result.

    A job that `is_short` would gain less from a local cluster than starting one costs. It runs
    inline, unless `settings` name an executor or workers, or a cluster already exists.

    In a Python caller's process it never calls `ray.init`, which changes the environment, logging
    and signal handlers, and never trains beside the caller's process group. A child process does.
    """
    is_optional = find_spec("ray") and not (settings.executor or settings.workers)
    if is_optional and not is_ray_initialized() and is_short() and not find_cluster_address():
        settings = settings.model_copy(update={"executor": "inline"})
    if not is_process_owned():
        if settings.executor == "inline" or not find_spec("ray"):
            needs_child_process = has_process_group()
        else:
            needs_child_process = not is_ray_initialized()
        if needs_child_process:
            return call_in_child_process(partial(run_job, job, settings))
    with open_executor(settings) as executor:
        return job(executor)
