"""Tables of point observations of a field, whose columns are named after its coordinates."""
