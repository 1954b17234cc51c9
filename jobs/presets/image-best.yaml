# The `local` decoder with the highest PSNR, from six learned steps.
decoder: {kind: local, width: 128, blocks: 6, cell: 40, steps: 2, exact_steps: 4}
train: {minutes: 30}
run: {enlarge_on_gpu: true}
