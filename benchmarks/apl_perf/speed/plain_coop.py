"""The baseline: CoOp as the published programs run it, on open_clip's own towers."""

from collections.abc import Sequence

import open_clip
import torch
from torch.nn.functional import cross_entropy, normalize

from apl_perf.speed.made_up import CLIP

CONTEXT, BATCH = 16, 32


class PlainCoOp:
    """Frozen fp32 weights, 77 tokens a prompt, and a batch of images encoded at every step.

    The images are ready tensors: reading and augmenting them would only slow it further.
    """

    def __init__(self, class_names: Sequence[str], device: torch.device, *, shared: bool) -> None:
        self.model = open_clip.CLIP(**open_clip.get_model_config(CLIP)).to(device).eval().requires_grad_(False)
        tokens = open_clip.get_tokenizer(CLIP)([f"{'X ' * CONTEXT}{name}." for name in class_names]).to(device)
        self.words, self.ends = self.model.token_embedding(tokens), tokens.argmax(dim=1)
        shape = (1 if shared else len(tokens), CONTEXT, self.words.shape[2])
        self.context = (0.02 * torch.randn(shape, device=device)).requires_grad_()
        self.optimiser = torch.optim.SGD([self.context], 0.002, momentum=0.9, weight_decay=5e-4)
        self.images = torch.randn(BATCH, 3, 224, 224, device=device)
        self.labels = torch.arange(BATCH, device=device) % len(tokens)

    def class_embeddings(self) -> torch.Tensor:
        model, context = self.model, self.context.expand(len(self.words), -1, -1)
        prompts = torch.cat([self.words[:, :1], context, self.words[:, 1 + CONTEXT :]], dim=1)
        states = model.ln_final(model.transformer(prompts + model.positional_embedding, attn_mask=model.attn_mask))
        return normalize(states[torch.arange(len(states)), self.ends] @ model.text_projection, dim=-1)

    def step(self) -> None:
        with torch.no_grad():
            features = self.model.encode_image(self.images, normalize=True)
        loss = cross_entropy(self.model.logit_scale.exp() * features @ self.class_embeddings().T, self.labels)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
