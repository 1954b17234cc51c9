"""The file formats of the signal type `field`. Each format's library is imported on first use."""
