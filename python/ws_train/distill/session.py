"""The distillation loop: steps, evaluations and checkpoints, from the last logged step on."""

from dataclasses import asdict

from tokenizers import Tokenizer

from ..events import Refusal, emit, progress, say
from ..files import write_json
from ..network import Folder
from ..world import World
from . import checkpoint, memory, models, samples, transplant
from .distiller import Distiller
from .export import Export
from .job import Job
from .log import Log, Losses, Scores, Stage

CHECKPOINT = "checkpoint.bin"
CONTROL_NOTICE = (
    "This is only a control: no token can read another. Compare a real student's scores with it, and do not serve it."
)


def run(job: Job, world: World) -> None:
    """Trains to the end, from the start or from the checkpoint in the output folder."""
    Session(job, world).run()


def _check_processes(job: Job, world: World) -> None:
    if job.shard and world.size == 1:
        raise Refusal("--shard: expected two or more --processes, found 1")
    for phase in job.settings.phases:
        if (batch := job.settings.batch_in(phase)) % world.size:
            flag = "--long-batch" if phase != "A" and job.settings.long_batch else "--batch"
            raise Refusal(f"{flag}: expected a multiple of the {world.size} processes, found {batch}")


def _describe_scores(scores: Scores) -> str:
    return (
        f"KL {scores['kl']:.3f}, perplexity {scores['perplexity']:.1f} (teacher {scores['teacher_perplexity']:.1f}), "
        f"top-1 agreement {scores['agreement']:.1%} on {scores['tokens']} held-out tokens"
    )


def _describe_losses(losses: Losses) -> str:
    if (terms := losses["terms"]) is None:
        return f"aligning layers: error {losses['loss']:.3f}"
    parts = f"cross-entropy {terms['cross_entropy']:.2f}, KL {terms['soft_kl']:.2f}, cosine {terms['cosine']:.3f}"
    return f"loss {losses['loss']:.3f}: {parts}"


class Session:
    """A distillation that is ready for its next step. Making one refuses what cannot work, and writes nothing."""

    def __init__(self, job: Job, world: World) -> None:
        self.job, self.world, self.writer, settings = job, world, world.rank == 0, job.settings
        _check_processes(job, world)
        path = job.out / CHECKPOINT
        saved = checkpoint.Checkpoint(path, job.identity) if path.exists() else None
        folders = Folder(job.teacher), Folder(job.student)
        common = models.common_tensors(*folders, world.device)
        self.plan = memory.plan(job, folders[0].spec, folders[1].spec, common, world)
        teacher, student = models.load(*folders, common, world, settings.cut_mixing)
        self.export, self.tokenizer = Export(student, folders[1]), Tokenizer.from_file(f"{job.student}/tokenizer.json")

        copied = settings.start == "teacher" or (settings.start is None and transplant.is_untrained(student))
        self.log = saved.log if saved else Log(from_teacher=copied, steps=[], curve=[], stages=[], training_seconds=0)
        self.distiller, self.resumed = Distiller(teacher, student, job, self.plan, world, self.log), saved is not None
        if self.log.get("from_teacher") and not self.log["steps"]:
            stream = self.distiller.data
            chosen = stream.spread(settings.context, transplant.CALIBRATION_TOKENS)
            transplant.transplant(teacher, student, stream.batch(settings.context, chosen, world.device).inputs, world)
            say("the student's layers start from the teacher's attention weights")
        if saved:
            saved.restore(self.distiller.optimiser)
            say(f"resuming after step {len(saved.log['steps'])}")
        world.wait()
        emit("loaded")

    def run(self) -> None:
        """Trains to the end."""
        settings, plan = self.job.settings, self.plan
        if not self.resumed:
            self._save_checkpoint()
        ways = [", sharded"] * plan.sharded + [", recomputing activations"] * plan.recompute
        say(
            f"{settings.steps} steps read {settings.tokens_in(settings.steps)} tokens from data that has "
            f"{len(self.distiller.data.tokens)}, in about {plan.total} MiB of memory on "
            f"{self.world.describe()['device']}{''.join(ways)}"
        )
        if settings.cut_mixing:
            say(CONTROL_NOTICE)
        self._evaluate_and_save(False)
        while len(self.log["steps"]) < settings.steps:
            losses = self.distiller.step()
            progress(f"phase {losses['phase']}", losses["step"], settings.steps, _describe_losses(losses))
            self._evaluate_and_save(losses["step"] % self.job.checkpoint_every == 0)
        self._report()

    def _evaluate_and_save(self, save: bool) -> None:
        """Runs the evaluations that are due and not yet logged.

        The checkpoint is saved last, so if it records a stage, that stage's folder is complete.
        """
        log, settings, step = self.log, self.job.settings, len(self.log["steps"])
        due = step % settings.curve_every == 0 or settings.is_stage(step)
        if due and not (log["curve"] and log["curve"][-1]["step"] == step):
            log["curve"].append(self.distiller.score(settings.curve_tokens))
            if step:
                last = log["steps"][-1]
                loss = f"{'loss' if last['terms'] else 'alignment error'} {last['loss']:.3f}"
                say(f"step {step}, {log['training_seconds']:.0f} s: {loss}; {_describe_scores(log['curve'][-1])}")
        staged = settings.is_stage(step) and not (log["stages"] and log["stages"][-1]["scores"]["step"] == step)
        if staged:
            self._stage(log["steps"][-1]["phase"] if step else None)
        if staged or save:
            self._save_checkpoint()
            self._report()

    def _stage(self, phase: str | None) -> None:
        """Writes the student after a phase, has it continue the prompts, and scores it."""
        when = "at the start"
        if phase is not None:
            folder = self.job.out / f"phase-{phase.lower()}"
            self.export.write(folder, self.writer)
            when = f"after phase {phase}, in {folder}"
        written = samples.generate(self.distiller.student, self.job, self.tokenizer, self.world)
        scores = self.distiller.score(self.job.settings.held_out_tokens)
        self.log["stages"].append(Stage(phase=phase, scores=scores, samples=written))
        say(f"{when}: {_describe_scores(scores)}")
        for sample in written:
            say(f"  {sample['prompt']!r} -> {sample['reply']!r}")

    def _save_checkpoint(self) -> None:
        self.job.out.mkdir(parents=True, exist_ok=True)
        checkpoint.save(self.job.out / CHECKPOINT, self.job.identity, self.log, self.distiller.optimiser, self.writer)

    def _report(self) -> None:
        settings, steps = self.job.settings, len(self.log["steps"])
        report = {
            "version": 1,
            "control": CONTROL_NOTICE if settings.cut_mixing else None,
            "teacher": self.job.teacher_name,
            "settings": asdict(settings),
            "hardware": self.world.describe() | {"sharded": self.plan.sharded, "recompute": self.plan.recompute},
            "finished": steps == settings.steps,
            "trained_tokens": settings.tokens_in(steps),
            **self.log,
        }
        if self.writer:
            write_json(self.job.out / "report.json", report)
        emit("reported")
