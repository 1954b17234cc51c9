"""The `tnf` command line, its Python API, and the configuration presets."""
