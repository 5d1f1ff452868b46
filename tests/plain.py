"""The oracle: the papers' heads in ordinary PyTorch, trained by an ordinary loop.

It shares no code with perdure, and takes only the initial weights from it.
"""

import torch
from torch import nn
from torch.nn import functional as F


class PlainHead(nn.Module):
    def __init__(self, name, n_in, n_out, hidden, depth=2, gate_source="input", lwn="hidden"):
        super().__init__()
        first, *self.options = name.split("+")
        self.body, _, share = first.partition(":")
        self.keep = round(float(share or 1) * hidden)
        self.gate_source, self.lwn = gate_source, lwn if "lwn" in self.options else ""
        later = range(depth - 1)
        self.first = nn.Linear(n_in, hidden)
        self.layers = nn.ModuleList(nn.Linear(hidden, hidden) for _ in later)
        if self.body in ("hcn", "mhc"):
            width = n_in if gate_source == "input" else hidden
            self.gates = nn.ModuleList(nn.Linear(width, hidden) for _ in later)
        if "bn" in self.options:
            self.norms = nn.ModuleList(nn.BatchNorm1d(hidden) for _ in later)
        if "ebm" in self.options:
            self.labels = nn.Embedding(n_out, hidden)
            self.energy = nn.Linear(hidden, 1, bias=False)
        else:
            self.last = nn.Linear(hidden, n_out)

    def forward(self, x, masks=()):
        if self.lwn in ("input", "both"):
            x = F.layer_norm(x, x.shape[-1:])
        h = F.relu(self.first(x))
        if len(masks) > 0:
            h = h * masks[0]
        for n, layer in enumerate(self.layers):
            if "bn" in self.options:
                h = self.norms[n](h)
            if self.lwn in ("hidden", "both"):
                h = F.layer_norm(h, h.shape[-1:])
            u = F.relu(layer(h))
            if len(masks) > n + 1:
                u = u * masks[n + 1]
            if self.body in ("mlp", "res"):
                h = u if self.body == "mlp" else h + u
                continue
            logits = self.gates[n](x if self.gate_source == "input" else h)
            gate = torch.sigmoid(logits)
            if self.body == "mhc":
                gate = gate * torch.zeros_like(gate).scatter(1, logits.topk(self.keep).indices, 1)
            h = (1 - gate) * h + gate * u
        if "ebm" not in self.options:
            return self.last(h)
        e = self.labels.weight / self.labels.weight.norm(dim=1, keepdim=True)
        return -self.energy(F.relu(h[:, None] + h[:, None] * e)).squeeze(-1)

    def pairs(self, head):
        """Each tensor of this module with the one that a perdure head holds for it."""
        theirs, hidden = head.state_dict(), self.first.out_features
        for name, own in self.state_dict().items():
            part, *place, kind = name.split(".")
            n = int(place[0]) if place else 0
            if part == "first" or (part == "gates" and self.gate_source == "input"):
                start = 0 if part == "first" else (n + 1) * hidden
                yield own, theirs[f"entry.{kind}"][start : start + hidden]
            elif part == "norms" and kind != "num_batches_tracked":
                kind = {"running_mean": "mean", "running_var": "variance"}.get(kind, kind)
                inner = "0." if self.lwn in ("hidden", "both") else ""
                yield own, theirs[f"norms.{n}.{inner}{kind}"]
            elif part != "norms":
                yield (
                    own,
                    theirs[
                        {
                            "layers": f"layers.{n}.transform.{kind}",
                            "gates": f"layers.{n}.gate.{kind}",
                            "last": f"readout.{kind}",
                            "energy": "readout.weight",
                            "labels": "readout.embedding",
                        }[part]
                    ],
                )

    def copy_of(self, head):
        self.to(head.entry.weight.dtype)
        for own, theirs in self.pairs(head):
            own.copy_(theirs)
        return self


def train(module, batches, lr, loss=F.cross_entropy):
    optimiser = torch.optim.SGD(module.parameters(), lr)
    for x, y in batches:
        optimiser.zero_grad()
        loss(module(x), y).backward()
        optimiser.step()
