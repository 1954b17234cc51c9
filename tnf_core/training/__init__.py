"""A data-parallel trainer, and the `TrainingModule` interface that it runs."""
