"""A self-contained HTML report on a token store and the models trained on it."""
