"""How far a student's pass is from its teacher's."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..head import in_blocks
from ..model.decoder import Pass
from ..network import Network
from .job import Settings

TEMPERATURE = 2.0
# Keeps the alignment error finite where the teacher's attention adds nothing.
LEAST_SQUARE = 1e-12
# The columns of `token_terms`. `soft_kl` is at the temperature, times its square, and `kl` is at temperature 1.
TOKEN_TERMS = ("cross_entropy", "soft_kl", "kl", "teacher_cross_entropy", "agreement")


def divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher || student) for each row of logprobs."""
    return (teacher.exp() * (teacher - student)).sum(-1)


def token_terms(logits: Tensor, teacher_logits: Tensor, targets: Tensor) -> Tensor:
    """`[tokens, TOKEN_TERMS]`. Only the first two are in the loss, and only they have gradients."""
    own, theirs = (part.log_softmax(-1, dtype=torch.float32) for part in (logits, teacher_logits))
    soft = [(part / TEMPERATURE).log_softmax(-1, dtype=torch.float32) for part in (teacher_logits, logits)]
    columns = [
        F.nll_loss(own, targets, reduction="none"),
        TEMPERATURE**2 * divergence(*soft),
        divergence(theirs, own.detach()),
        F.nll_loss(theirs, targets, reduction="none"),
        (logits.argmax(-1) == teacher_logits.argmax(-1)).float(),
    ]
    return torch.stack(columns, -1)


def cosine_distance(hidden: Tensor, teacher_hidden: Tensor) -> Tensor:
    """One less the cosine of two residuals, averaged over tokens."""
    lengths = hidden.norm(dim=-1).clamp(min=1e-8) * teacher_hidden.norm(dim=-1).clamp(min=1e-8)
    distance: Tensor = 1 - ((hidden * teacher_hidden).sum(-1) / lengths).mean()
    return distance


class Loss:
    """The mix of cross-entropy, KL, cosine distance and, in phase C, the routers' KL."""

    def __init__(self, student: Network, teacher: Network, settings: Settings, compiled: bool) -> None:
        self.student, self.teacher, self.settings = student, teacher, settings
        self._token_terms: Callable[[Tensor, Tensor, Tensor], Tensor] = token_terms
        self._cosine: Callable[[Tensor, Tensor], Tensor] = cosine_distance
        if compiled:
            self._token_terms = torch.compile(token_terms, dynamic=False)
            self._cosine = torch.compile(cosine_distance, dynamic=False)

    def of_logits(self, own: Pass, theirs: Pass, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The part that reads the logits, and the mean of each of `TOKEN_TERMS`."""
        settings, teacher_output, targets = self.settings, theirs.output.flatten(0, 1), targets.flatten()

        def judge(block: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            teacher_logits = F.linear(teacher_output[rows], self.teacher.head)
            terms = self._token_terms(F.linear(block, self.student.head), teacher_logits, targets[rows])
            loss = settings.cross_entropy_weight * terms[:, 0] + settings.kl_weight * terms[:, 1]
            return loss.sum() / len(targets), terms

        loss, terms = in_blocks(own.output.flatten(0, 1), self.student.spec.vocab_size, judge)
        return loss, dict(zip(TOKEN_TERMS, terms.mean(0), strict=True))

    def __call__(self, own: Pass, theirs: Pass, targets: Tensor, phase: str) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of two traced passes, and its terms before their weights."""
        loss, terms = self.of_logits(own, theirs, targets)
        cosine = torch.stack([self._cosine(*pair) for pair in zip(own.hidden, theirs.hidden, strict=True)]).mean()
        router_kl = torch.zeros_like(cosine)
        if phase == "C":
            routes = [torch.cat(side.routes).log_softmax(-1, dtype=torch.float32) for side in (theirs, own)]
            router_kl = divergence(*routes).mean()
        loss = loss + self.settings.cosine_weight * cosine + self.settings.router_weight * router_kl
        logged = {name: terms[name] for name in TOKEN_TERMS[:3]}
        return loss, logged | {"cosine": cosine.detach(), "router_kl": router_kl.detach()}
