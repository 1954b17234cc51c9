"""Encodes every sample of the input into a token store."""
