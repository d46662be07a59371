"""A small transformer from `nn` layers that learns to reverse a list of digits.

python examples/nn_model.py [BACKEND]
"""

import sys

import tensorlab as tl
from tensorlab import nn

LENGTH, DIM = 6, 32


class Reverser(nn.Module):
    def __init__(self):
        self.digits = nn.Embedding(10, DIM)
        self.positions = nn.Parameter(tl.randn((LENGTH, DIM)))
        self.attention = nn.MultiHeadAttention(DIM, heads=2)
        self.head = nn.Sequential(
            nn.LayerNorm(DIM), nn.Linear(DIM, DIM), nn.GELU(), nn.Linear(DIM, 10)
        )

    def forward(self, digits):
        x = self.digits(digits) + self.positions
        return self.head(x + self.attention(x))


def main(steps=100):
    tl.manual_seed(0)
    model = Reverser()
    optimizer = tl.optim.AdamW(model.parameters(), lr=0.01, max_grad_norm=1.0)
    schedule = tl.optim.WarmupCosine(optimizer, warmup_steps=10, total_steps=steps)

    @tl.compile
    def train_step():
        digits = tl.randint(0, 10, (32, LENGTH))  # drawn on the device, anew at each replay
        loss = tl.cross_entropy(model(digits), digits[:, ::-1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss.detach()

    backend = tl.get_backend()
    before = backend.stats()
    for step in range(1, steps + 1):
        loss = train_step()
        if step % 25 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    print(f"{(backend.stats() - before).transfers} transfers in {steps} steps on {backend.name}")
    with tl.no_grad():
        question = [3, 1, 4, 1, 5, 9]
        print(question, "->", model(tl.tensor([question])).argmax(-1).tolist()[0])


if __name__ == "__main__":
    with tl.use_backend(sys.argv[1] if len(sys.argv) > 1 else "auto"):
        main()
