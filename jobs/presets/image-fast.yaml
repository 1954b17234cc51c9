# The fastest `local` decoder: encoding an image takes about as long as reading it.
decoder: {kind: local, width: 80, blocks: 2, steps: 1}
