# The default: the `local` decoder, balanced between quality and speed.
decoder: {kind: local, width: 128, blocks: 4, steps: 1}
run: {enlarge_on_gpu: true}
