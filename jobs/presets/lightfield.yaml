# Scenes as light fields (TNF paper, section 4.3), small enough for a CPU.
signal: {kind: lightfield, size: 64}
tokens: 16x16
decoder:
  kind: lightfield
  width: 64
  heads: 2
  blocks: 2
  index_width: 16
  mlp_width: 64
  mlp_layers: 3
  frequency: 8
  points: 512
  table_size: 256
  token_rate: 2.0e-2
  solve_steps: 100
  solve_rate: 3.0e-2
train: {batch: 8, gpu_batch: 64, rate: 5.0e-3, held_out: 8}
store: {piece_size: 16}
