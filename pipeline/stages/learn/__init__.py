"""Trains the prior and the encoder on a token store."""
