# Video, in tiles of time, height and width.
signal: {kind: field, axes: 3}
decoder: {kind: local, width: 128, blocks: 2, cell: 512}
train: {minutes: 3, batch: 8, rate: 3.0e-3}
