"""Train a small diffusion transformer on generated shapes, and save a picture of what it draws.

The model sees a blend of an image and noise, and predicts the image. The picture's rows are new
images, the same with noise, the model's cleaned versions, and three rows drawn from pure noise.

    python examples/denoise_dit.py --steps 2000 --out samples.png
"""

import argparse
import struct
import zlib
from pathlib import Path

import numpy as np

import tensorlab as tl
from tensorlab import nn

SIZE, PATCH, DIM, HEADS, LAYERS = 16, 4, 96, 4, 3
SIDE = SIZE // PATCH  # patches along each edge
COLOURS = np.array([[1, -0.6, -0.6], [-0.6, 0.9, -0.4], [-0.4, 0.1, 1], [1, 0.8, -0.8]])
COLUMNS = 12


def shapes(count, rng):
    """Images [count, SIZE, SIZE, 3] in -1...1, each a coloured disc or square on black."""
    centre = rng.uniform(4.5, SIZE - 5.5, (2, count, 1, 1))
    dy, dx = abs(np.mgrid[:SIZE, :SIZE][:, None] - centre)
    distance = np.where(rng.random((count, 1, 1)) < 0.5, np.hypot(dy, dx), np.maximum(dy, dx))
    cover = np.clip(rng.uniform(3, 5, (count, 1, 1)) - distance, 0, 1)[..., None]
    colour = COLOURS[rng.integers(len(COLOURS), size=count)][:, None, None]
    return tl.tensor(cover * (colour + 1) - 1)


class DiT(nn.Module):
    def __init__(self):
        self.embed = nn.Linear(PATCH * PATCH * 3, DIM)
        self.position = nn.Parameter(tl.randn((SIDE * SIDE, DIM)) * 0.5)
        self.level = nn.Sequential(nn.Linear(1, DIM), nn.SiLU(), nn.Linear(DIM, LAYERS * 6 * DIM))
        self.blocks = nn.ModuleList(nn.DiTBlock(DIM, HEADS, 4 * DIM) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(DIM), nn.Linear(DIM, PATCH * PATCH * 3))

    def forward(self, images, level):
        """The clean images behind `images`, of which the share `level` [B, 1, 1, 1] is noise."""
        count = len(images)
        patches = images.reshape(count, SIDE, PATCH, SIDE, PATCH * 3).swapaxes(2, 3)
        x = self.embed(patches.reshape(count, SIDE * SIDE, -1)) + self.position
        modulations = self.level(level.reshape(count, 1) * 2 - 1).reshape(count, LAYERS * 6, DIM)
        for block, modulation in zip(self.blocks, tl.split(modulations, LAYERS, 1), strict=True):
            x = block(x, modulation)
        patches = self.head(x).reshape(count, SIDE, SIDE, PATCH, PATCH * 3)
        return patches.swapaxes(2, 3).reshape(images.shape)


def noisy(images, level):
    return images * (1 - level) + tl.randn_like(images) * level


@tl.no_grad()
def denoise(model, images, level, steps=20):
    """Walk from noise `level` down to 0, each step straight towards the model's prediction."""
    for left in range(steps, 0, -1):
        clean = model(images, tl.full((len(images), 1, 1, 1), level * left / steps))
        images = images + (clean - images) / left
    return images


def save_png(path, images, zoom=4):
    """Write images [rows * COLUMNS, SIZE, SIZE, 3] as one grid."""
    tiles = np.round((np.clip(images, -1, 1) + 1) * 127.5).astype(np.uint8)
    tiles = np.pad(tiles, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=255)
    grid = tiles.reshape(-1, COLUMNS, SIZE + 2, SIZE + 2, 3).swapaxes(1, 2)
    pixels = grid.reshape(-1, COLUMNS * (SIZE + 2), 3).repeat(zoom, 0).repeat(zoom, 1)
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)  # 8-bit RGB
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for chunk in (b"IHDR" + header, b"IDAT" + data, b"IEND"):
            file.write(struct.pack(f">I{len(chunk)}sI", len(chunk) - 4, chunk, zlib.crc32(chunk)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--out", type=Path, default=Path("samples.png"))
    parser.add_argument("--device", default=None)
    args = parser.parse_args()
    if min(args.steps, args.batch) < 1:
        parser.error("--steps and --batch must be at least 1")
    if args.out.is_dir() or not args.out.parent.is_dir():
        parser.error("--out must name a file in a folder that exists")
    tl.set_default_backend(tl.get_backend(args.device))
    tl.manual_seed(0)

    rng, model = np.random.default_rng(0), DiT()
    optimizer = tl.optim.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0)
    rate = tl.optim.WarmupCosine(optimizer, warmup_steps=args.steps // 20, total_steps=args.steps)
    for step in range(1, args.steps + 1):
        images, level = shapes(args.batch, rng), tl.rand((args.batch, 1, 1, 1))
        loss = ((model(noisy(images, level), level) - images) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        rate.step()
        if step in (1, args.steps) or step % 200 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    images = shapes(COLUMNS, rng)
    spoiled = noisy(images, 0.6)
    cleaned = denoise(model, spoiled, 0.6)
    before, after = (((x - images) ** 2).mean().item() for x in (spoiled, cleaned))
    print(f"mean squared error: {before:.4f} with noise, {after:.4f} cleaned")
    samples = denoise(model, tl.randn((3 * COLUMNS, SIZE, SIZE, 3)), 1.0)
    save_png(args.out, tl.concat([images, spoiled, cleaned, samples]).numpy())
    print(f"saved {args.out}")


if __name__ == "__main__":
    main()
