# The TNF paper's published settings for scenes (sections 4.3 and A.2). It needs a GPU.
signal: {kind: lightfield, size: 128}
tokens: 512x32
decoder:
  kind: lightfield
  width: 512
  heads: 8
  blocks: 8
  mlp_width: 512
  mlp_layers: 7
  frequency: 0
  points: 4096
  table_size: 3000
  token_rate: 1.0e-3
  decay: 0.999
  learned_start: false
  float32: true
# The paper gives no batch size or training budget.
train: {rate: 1.0e-3, batch: 1, gpu_batch: 8, minutes: 600, held_out: 8}
store: {piece_size: 4}
