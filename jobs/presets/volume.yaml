# Volumes, such as MRI and CT scans, in tiles of three axes.
signal: {kind: field, axes: 3}
decoder: {kind: local, width: 64, blocks: 2, cell: 512}
train: {minutes: 3}
