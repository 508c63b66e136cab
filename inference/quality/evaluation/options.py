"""Defines and parses the options that a user chooses for an evaluation or a data set."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from batchline.core.config.options import Options, parse_options
from batchline.core.data.signature import Signature
from batchline.core.errors import BadRequest
from inference.jobs.options import JobOptions, Names, read_options
from inference.jobs.readers.keeping import EVERY_COLUMN
from inference.quality.metrics.tasks import Task, TaskKind, find_task

Name = Annotated[str, Meta(max_length=256)]

# The options that an evaluation shares with any job.
JOB_OPTIONS = (
    "input_format", "columns", "decimal", "date_order", "sheet", "encoding", "parameters",
)  # fmt: skip
# Those of one evaluation, which a data set does not remember.
PASSING_OPTIONS = ("by", "save_as")
# A version that ranks its classes is asked for all their scores, unless it has more than these.
MAX_RANKED_CLASSES = 100


class EvaluationOptions(Options, frozen=True):
    """The options that say which column holds the labels, and how the answers are judged."""

    label: Name = ""
    # The column by whose values the metrics are split.
    by: Name = ""
    task: TaskKind | None = None
    output: Name = ""
    positive: Name = ""
    # The labels that stand for the model's classes, in the model's order.
    classes: Names = ()
    # The name by which the file is kept, if its evaluation succeeds.
    save_as: Name = ""
    job: JobOptions = JobOptions()

    def task_of(self, signature: Signature) -> Task:
        return find_task(
            signature,
            kind=self.task,
            output=self.output,
            positive=self.positive,
            classes=self.classes,
        )

    def for_job(self, signature: Signature) -> JobOptions:
        """Return the options of the job that runs the rows. Raise BadRequest if none can."""
        if not self.label:
            return replace(self.job, format="parquet")
        task, parameters = self.task_of(signature), self.job.parameters
        takes_top_k = any(spec.name == "top_k" for spec in signature.parameters)
        if task.ranked and takes_top_k and len(task.classes) <= MAX_RANKED_CLASSES:
            parameters = {"top_k": len(task.classes) or MAX_RANKED_CLASSES} | parameters
        keep = (self.label, self.by) if self.by else (self.label,)
        if EVERY_COLUMN in keep:
            place = "label" if self.label == EVERY_COLUMN else "by"
            raise BadRequest(f"expected the name of one column, not {EVERY_COLUMN}", place)
        return replace(
            self.job, format="parquet", keep=keep, outputs=task.outputs, parameters=parameters
        )


def given_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a form or a command line that are not empty, as they are stored."""
    given = {name: value for name, value in sorted(fields.items()) if value}
    parse(given)
    return {name: list(v) if isinstance(v, tuple) else v for name, v in given.items()}


def parse(given: Mapping[str, Any]) -> EvaluationOptions:
    own = {name: value for name, value in given.items() if name not in JOB_OPTIONS}
    if "job" in own:
        raise BadRequest("unknown key `job`")
    job = read_options({name: given.get(name) for name in JOB_OPTIONS})
    return replace(parse_options(own, EvaluationOptions), job=job)
