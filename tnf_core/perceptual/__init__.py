"""The perceptual decoder, which adds plausible texture to the images that a decoder renders."""
