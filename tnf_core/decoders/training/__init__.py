"""Training code that several decoders share."""
