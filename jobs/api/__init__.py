"""One function for each command. `tnf` exports them, and the command line calls them.

Each validates its arguments before it starts Ray. Modules that need torch are imported inside the
functions, so that a driver starts quickly.
"""

from jobs.api.evaluation import evaluate
from jobs.api.generation import LearnedModels, infer, learn, sample
from jobs.api.packing import pack
from jobs.api.perceptual import fit_perceptual
from jobs.api.stores import decode, explain, inspect, report, verify
from jobs.api.tokenization import fit, run, tokenize

__all__ = [
    "LearnedModels",
    "decode",
    "evaluate",
    "explain",
    "fit",
    "fit_perceptual",
    "infer",
    "inspect",
    "learn",
    "pack",
    "report",
    "run",
    "sample",
    "tokenize",
    "verify",
]
