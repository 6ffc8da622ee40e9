"""Train a tiny MoE language model from nothing, on the bytes of a text, and watch its experts' load even out.

    python examples/train_from_scratch.py [--text FILE]

It takes the GPU if there is one. Without a text it learns its own source.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import moe_ops
from moe_ops.nn import RouterOutput

WIDTH = 64
CONTEXT = 32
BATCH = 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, num_heads=4, batch_first=True)
        self.moe_norm = nn.RMSNorm(WIDTH)
        self.moe = moe_ops.MoE.create(WIDTH, 64, num_experts=8, top_k=2, scoring="sigmoid", selection_bias=True)

    def forward(self, x: Tensor) -> tuple[Tensor, RouterOutput]:
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        normed = self.attention_norm(x)
        x = x + self.attention(normed, normed, normed, attn_mask=future, need_weights=False)[0]
        out, routing = self.moe(self.moe_norm(x), return_routing=True)
        return x + out, routing


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor) -> tuple[Tensor, list[RouterOutput]]:
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        routings = []
        for block in self.blocks:
            x, routing = block(x)
            routings.append(routing)
        return self.head(x), routings


def train(text: bytes, steps: int, device: str) -> list[tuple[float, float]]:
    """Every ten steps: the loss, and the busiest expert's tokens over the mean."""
    torch.manual_seed(0)
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device).unfold(0, CONTEXT + 1, 1)
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    history = []
    for step in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,), device=device)].long()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits, routings = model(batch[:, :-1])
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        auxiliary = sum(0.01 * routing.load_balancing_loss() + 0.001 * routing.z_loss() for routing in routings)
        (loss + auxiliary).backward()
        optimizer.step()
        optimizer.zero_grad()

        loads = torch.stack([routing.tokens_per_expert() for routing in routings])
        for block, load in zip(model.blocks, loads, strict=True):
            block.moe.update_bias(load, rate=0.005)
        if step % 10 == 0:  # only this waits for the GPU
            history.append((loss.item(), (loads.max() / loads.float().mean()).item()))
            print(f"step {step}: loss {history[-1][0]:.2f}, busiest expert {history[-1][1]:.2f} times the mean")
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, default=Path(__file__))
    parser.add_argument("--steps", type=int, default=301)
    options = parser.parse_args()
    if not options.text.is_file() or options.text.stat().st_size <= CONTEXT:
        parser.error(f"--text must be a file of more than {CONTEXT} bytes")
    train(options.text.read_bytes(), options.steps, "cuda" if torch.cuda.is_available() else "cpu")


if __name__ == "__main__":
    main()
