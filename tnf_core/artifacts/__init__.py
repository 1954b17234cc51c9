"""The files and metadata of a model directory."""
