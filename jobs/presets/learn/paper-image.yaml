# The TNF paper's prior for images (A.1). It needs GPUs. The paper gives no batch size or budget.
prior: {objective: ddpm, depth: 28, width: 1152, heads: 16, group: 1, rate: 1.0e-4}
train: {minutes: 1440}
