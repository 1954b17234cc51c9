# Images of any size, with one token of 32 channels for each 16x16 pixels.
signal: {size: 256}
tokens: f16c32
decoder: {kind: local, width: 128, blocks: 4, steps: 1}
run: {enlarge_on_gpu: true}
