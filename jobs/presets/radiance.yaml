# Scenes as radiance fields: the `local` decoder in 3D, with volume rendering.
signal: {kind: radiance, size: 64, voxels: 48}
tokens: 512x16
decoder:
  kind: local
  width: 64
  blocks: 2
  cell: 216
  points: 1024
  table_size: 256
  token_rate: 0.1
  solve_steps: 100
  solve_rate: 0.15
train: {batch: 2, gpu_batch: 8, rate: 3.0e-3, held_out: 4}
store: {piece_size: 8}
