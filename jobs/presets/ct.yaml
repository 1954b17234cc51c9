# CT slices at full bit depth, with the `local` decoder.
signal: {kind: ct}
tokens: 256x32
decoder: {kind: local, width: 96, blocks: 4, cell: 64}
