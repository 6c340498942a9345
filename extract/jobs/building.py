"""Turn the planner's tasks into jobs. That needs the tokenizer, but no weights."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from cogex.extract.execution.job import Job
from cogex.extract.jobs.ablation import AblationJob
from cogex.extract.jobs.activations import ActivationsJob, SharedPassJob
from cogex.extract.jobs.direct import DirectJob
from cogex.extract.jobs.generation import GenerationJob
from cogex.extract.jobs.importing import ImportJob
from cogex.extract.jobs.likelihood import LikelihoodJob
from cogex.extract.jobs.replies import RepliesJob, survey_key
from cogex.extract.jobs.states import StatesJob
from cogex.extract.jobs.transcribing import Survey
from cogex.extract.model.checkpoint import Checkpoint
from cogex.planning.remaining import PlannedWork
from cogex.questions.imported import ImportedRun
from cogex.schemas.work import Extraction
from cogex.store.steps import Step

#: The surveys that some jobs have made, for the next jobs to share.
Surveys = dict[Hashable, Survey]


def activations_job(
    checkpoint: Checkpoint,
    work: Extraction,
    step: Step | None = None,
    surveys: Surveys | None = None,
) -> ActivationsJob:
    """Build the job that stores one set of activations, or one step of it."""
    if not work.reads_transcripts:
        return StatesJob(checkpoint, work, step)
    if surveys is None:
        surveys = {}
    key = survey_key(work, step)
    if key not in surveys:
        surveys[key] = Survey(checkpoint, work, step.tokenised if step else work.data)
    return RepliesJob(surveys[key], work, step)


def make_job(checkpoint: Checkpoint, task: PlannedWork, surveys: Surveys | None = None) -> Job:
    """Build the job that fills one task's table."""
    work, step = task.work, task.step
    if isinstance(work, Extraction):
        return activations_job(checkpoint, work, step, surveys)
    if isinstance(work, ImportedRun):
        return ImportJob(checkpoint, work, step)
    if work.ablation:
        return AblationJob(checkpoint, work, step)
    if work.given.strategy == "direct":
        return DirectJob(checkpoint, work, step)
    if work.given.strategy == "likelihood":
        return LikelihoodJob(checkpoint, work, step)
    return GenerationJob(checkpoint, work, step)


def make_jobs(checkpoint: Checkpoint, tasks: Sequence[PlannedWork]) -> list[Job]:
    """Build the tasks' jobs. Activations that are read from the same prompts share one job."""
    same_prompts: defaultdict[Hashable, list[ActivationsJob]] = defaultdict(list)
    surveys: Surveys = {}
    runs = []
    for task in tasks:
        job = make_job(checkpoint, task, surveys)
        if isinstance(job, ActivationsJob):
            same_prompts[job.pass_key].append(job)
        else:
            runs.append(job)
    passes = [SharedPassJob(jobs) if len(jobs) > 1 else jobs[0] for jobs in same_prompts.values()]
    return [*passes, *runs]
