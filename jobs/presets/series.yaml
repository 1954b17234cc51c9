# Time series and audio, with the `local` decoder. Length, channels and range come from the data.
signal: {kind: series}
tokens: auto
decoder: {kind: local, width: 64, blocks: 2}
train: {minutes: 2, rate: 2.0e-3}
