"""One stage for each command that processes data."""
