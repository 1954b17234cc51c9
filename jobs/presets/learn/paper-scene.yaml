# The TNF paper's prior for scenes (A.2). It needs a GPU. The paper gives no batch size or budget.
prior: {objective: ddpm, depth: 12, width: 768, heads: 12, group: 1, rate: 1.0e-4}
train: {minutes: 600}
