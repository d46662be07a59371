"""Train a byte-level language model on documents of any length, packed without padding.

The documents are the paragraphs of Python's built-in help. Each step lays some end to end in one
row of tokens; `cu_seqlens` keeps attention inside each, and RoPE positions restart with each.

    python examples/packed_documents.py --steps 300
"""

import argparse
from pydoc_data.topics import topics

import numpy as np

import tensorlab as tl
from tensorlab import nn

DIM, HEADS, KV_HEADS, LAYERS = 96, 4, 2, 2
START = 256  # the token before a document's first byte


class Block(nn.Module):
    def __init__(self):
        self.norm1, self.norm2 = nn.RMSNorm(DIM), nn.RMSNorm(DIM)
        self.qkv = nn.Linear(DIM, (HEADS + 2 * KV_HEADS) * (DIM // HEADS), bias=False)
        self.out = nn.Linear(DIM, DIM, bias=False)
        self.mlp = nn.Sequential(nn.Linear(DIM, 4 * DIM), nn.SiLU(), nn.Linear(4 * DIM, DIM))

    def forward(self, x, positions, cu_seqlens):
        heads = self.qkv(self.norm1(x)).reshape(len(x), -1, DIM // HEADS)
        q, k, v = tl.split(heads, [HEADS, HEADS + KV_HEADS], axis=1)
        q, k = tl.rope(q, positions, style="half"), tl.rope(k, positions, style="half")
        mixed = tl.attention(q, k, v, mask="padding_causal", cu_seqlens=cu_seqlens)
        x = x + self.out(mixed.reshape(x.shape))
        return x + self.mlp(self.norm2(x))


class Model(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(START + 1, DIM)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(DIM), nn.Linear(DIM, 256))

    def forward(self, ids, positions, cu_seqlens):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, positions, cu_seqlens)
        return self.head(x)


def load_documents():
    paragraphs = (" ".join(text.split()) for page in topics.values() for text in page.split("\n\n"))
    return sorted({text.encode() for text in paragraphs if len(text) > 20})


def draw(documents, tokens, rng):
    """Random documents that hold exactly `tokens` bytes; the last one is cut to fit."""
    drawn = []
    while tokens:
        drawn.append(documents[rng.integers(len(documents))][:tokens])
        tokens -= len(drawn[-1])
    return drawn


def pack(documents):
    """The model's three arguments, and the targets."""
    ids = [token for document in documents for token in (START, *document[:-1])]
    positions = [position for document in documents for position in range(len(document))]
    cu_seqlens = np.cumsum([0, *map(len, documents)])
    return [tl.tensor(x) for x in (ids, positions, cu_seqlens, list(b"".join(documents)))]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--tokens", type=int, default=2048, help="tokens in each packed row")
    parser.add_argument("--device", default=None)
    args = parser.parse_args()
    if min(args.steps, args.tokens) < 1:
        parser.error("--steps and --tokens must be at least 1")
    tl.set_default_backend(tl.get_backend(args.device))
    tl.manual_seed(0)

    documents, rng, model = load_documents(), np.random.default_rng(0), Model()
    optimizer = tl.optim.AdamW(model.parameters(), lr=5e-3, max_grad_norm=1.0)
    padded = 0
    for step in range(1, args.steps + 1):
        batch = draw(documents, args.tokens, rng)
        padded += len(batch) * max(map(len, batch))
        *inputs, targets = pack(batch)
        loss = tl.cross_entropy(model(*inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, args.steps) or step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f} over {len(batch)} documents")
    print(f"padded batches would hold {padded / (args.steps * args.tokens):.1f} times the tokens")

    with tl.no_grad():
        together = model(*pack(documents[:3])[:3])[-len(documents[2]) :]
        alone = model(*pack(documents[2:3])[:3])
    print(f"a document's logits, packed and alone, differ by {abs(together - alone).max():.1e}")


if __name__ == "__main__":
    main()
