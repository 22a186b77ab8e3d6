"""The workflow: survey, write, test and mend, then apply after approval."""

import hashlib
import os
import shutil
from pathlib import Path

from tightrein import Budget, HandOff, NoOutput, StepRefused, ToolError, Workflow, step, this_call, tool, workflow

from . import review, sandboxed, trial
from .config import Config
from .patch import Patch
from .words import say, summary
from .writing import Writer


def make(config: Config) -> Workflow[str, str]:
    writer, timeout = Writer(config.model_at(0.1)), config.seconds + 180

    def root() -> Path:
        folder = config.copy_to if config.copy_to and config.copy_to.exists() else config.project
        if not (folder / "manage.py").is_file():
            raise ToolError(f"project: there is no manage.py in {folder}.")
        return folder.resolve()

    @tool(effect="read", timeout=timeout)
    def locate() -> tuple[str, list[str]]:
        """Where the change will go, and the names that are taken there."""
        taken = {each.stem for each in root().iterdir()}
        if not config.name:  # a project that cannot load is refused before a model is paid for a name
            taken.update(trial.checked(config, root(), "scaffold_probe", test=False).labels)
        return str((config.copy_to or config.project).resolve()), sorted(taken)

    @tool(effect="read", timeout=timeout)
    def survey(app: str) -> trial.Survey:
        """Check and test the project as it stands."""
        return trial.survey(config, root(), app)

    @tool(effect="idempotent")
    def keep(name: str, text: str) -> str:
        """Save a draft for the user to read."""
        config.out.mkdir(parents=True, exist_ok=True)
        (file := config.out / f"{name}.diff").write_text(text, encoding="utf-8")
        return str(file)

    @tool(effect="idempotent", approve=True)
    def apply(project: str, saved: str, summary: str, diff: str, digests: dict[str, str]) -> None:
        """Write the diff into the project. No migration is run."""
        import fcntl  # Unix only, as the sandbox is

        if config.copy_to and not (target := Path(project)).exists():
            shutil.rmtree(draft := target.with_name(f".{target.name}.draft"), ignore_errors=True)
            sandboxed.copy(config, root(), draft)
            draft.rename(target)
        folder = os.open(project, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # or two runs could both find the settings unchanged
            Patch(diff=diff, digests=digests).apply(Path(project))
        finally:
            os.close(folder)

    @workflow(budget=config.budget.over(Budget(tokens=200_000)))
    async def scaffold(requirement: str = config.requirement) -> str:
        """Write a Django app from a requirement, and apply it after approval."""
        if not requirement.strip():
            raise HandOff("Say what to build: give it as the input, or as requirement: in the config.")
        language, call = config.language_of(requirement), this_call()
        project, taken = await step(locate)
        app = config.name or await writer.name(requirement, taken)
        before = await step(survey, app)
        files, refused, text = dict(before.files), "", ""
        label = f"{app}-{hashlib.sha256(repr((call.scope, call.run_id)).encode()).hexdigest()[:8]}"

        @tool(effect="read", timeout=timeout)
        def test(files: dict[str, str]) -> trial.Trial:
            """Run check, makemigrations and the tests on a copy that has these files."""
            return trial.trial(config, root(), before, files)

        try:
            for name in files:
                files[name] = await writer.write(requirement, app, files, name)
            for left in range(config.mends, -1, -1):
                tried = await step(test, files)
                text = summary(language, before, tried)
                saved = await step(keep, label, f"{text}\n\n{tried.patch.diff}")
                kept = f"{text}\n{say(language, 'kept', saved)}"
                if not tried.problems:
                    break
                if not left:
                    raise HandOff(kept)
                problem, refused = "\n\n".join(tried.problems) + refused, ""
                for name in [tried.blamed] if tried.blamed else await writer.blame(requirement, files, problem):
                    new = await writer.write(requirement, app, files, name, problem)
                    has, had = review.assertions(new), review.assertions(files[name])
                    if lost := [each for each, count in had.items() if has.get(each, 0) < count]:
                        refused = f"\n\nYour last {name} was refused. Keep every assertion of {', '.join(lost)}."
                    else:
                        files[name] = new
        except NoOutput as cut:
            if not text:
                raise
            if cut.run and cut.run.reason in ("cost", "tokens"):
                return kept  # the run ends as stopped, and a resume with more budget mends on
            raise HandOff(f"{cut}\n{kept}") from None
        try:
            await step(apply, project, saved, text, tried.patch.diff, tried.patch.digests)
        except StepRefused as refusal:
            raise HandOff(f"{say(language, 'rejected') if refusal.rejected else refusal}\n{kept}") from None
        return f"{say(language, 'applied', project)}\n{kept}"

    return scaffold
