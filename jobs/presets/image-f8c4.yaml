# Images of any size in the shape of Stable Diffusion's latents, with token noise for generation.
signal: {size: 256}
tokens: f8c4
decoder: {kind: local, width: 128, blocks: 4, steps: 2}
train: {token_noise: 0.35}
run: {enlarge_on_gpu: true}
