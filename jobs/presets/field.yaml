# Climate grids, satellite bands and simulations. Variables, grid and range come from the data.
signal: {kind: field}
decoder: {kind: local, width: 64, blocks: 2, cell: 256}
train: {minutes: 3}
