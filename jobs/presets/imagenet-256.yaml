# Photographs at 256x256, in few enough tokens for a DiT. Token noise adds robustness to its errors.
signal: {size: 256}
tokens: 256x16
decoder: {kind: local, width: 128, blocks: 6, steps: 1}
train: {minutes: 30, token_noise: 0.35}
run: {enlarge_on_gpu: true}
