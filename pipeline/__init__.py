"""The stages of the pipeline, their input readers, and the executors that run them."""
