# The TNF paper's decoder for 1D functions (section 4.1): 8 heads, width 64 and 5 output layers.
signal: {kind: series}
tokens: 8x8
decoder:
  kind: attention
  width: 64
  heads: 8
  index_width: 16
  mlp_width: 64
  mlp_layers: 5
  frequency: 10
  points: 128
  table_size: 1000
  solve_steps: 150
  solve_rate: 3.0e-2
train: {minutes: 2, rate: 2.0e-3, gpu_batch: 128, held_out: 32}
store: {piece_size: 128}
