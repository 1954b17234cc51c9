# The TNF paper's decoder and training procedure, small enough to train on two cores.
signal: {size: 32}
tokens: 32x16
decoder:
  kind: attention
  width: 64
  heads: 2
  index_width: 16
  mlp_width: 64
  mlp_layers: 3
  frequency: 20
  points: 512
  table_size: 512
  solve_steps: 300
  solve_rate: 3.0e-2
train: {rate: 5.0e-3, gpu_batch: 128, held_out: 32}
store: {piece_size: 64}
