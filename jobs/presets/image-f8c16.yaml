# Images of any size, with one token of 16 channels for each 8x8 pixels.
signal: {size: 256}
tokens: f8c16
decoder: {kind: local, width: 128, blocks: 4, steps: 1}
run: {enlarge_on_gpu: true}
