"""A response table as an Avalanche benchmark, with one experience per school."""

from collections.abc import Sequence

import numpy as np
import torch
from avalanche.benchmarks import CLScenario, DatasetExperience, EagerCLStream
from avalanche.benchmarks.utils import DataAttribute, TaskAwareClassificationDataset, TaskLabels
from torch import Tensor
from torch.utils.data import TensorDataset

from ktbench.data.folds import SPLITS, TEST, school_order, shuffled_rank, split_students
from ktbench.data.table import UNANSWERED, ResponseTable
from ktbench.data.vocabulary import Vocabulary
from ktbench.data.windows import IGNORED, school_steps
from ktbench.errors import KtbenchError
from ktbench.experiment.record import Predictions
from ktbench.recipe import Recipe, get_recipe


def window_dataset(x: Tensor, y: Tensor) -> TaskAwareClassificationDataset:
    """Windows as an Avalanche dataset of `(x, y, task label)`."""
    # Stock plugins want one class per window; alternating ones bias no balanced buffer.
    placeholder = DataAttribute([index % 2 for index in range(len(x))], "targets")
    return TaskAwareClassificationDataset(
        [TensorDataset(x, y)], data_attributes=[placeholder, TaskLabels([0] * len(x))]
    )


class SchoolExperience(DatasetExperience):
    """Some students of a school: `dataset`, and the same windows as the tensors `x` and `y`."""

    def __init__(self, school: str, x: Tensor, y: Tensor) -> None:
        super().__init__(dataset=window_dataset(x, y))
        self.school, self.x, self.y = school, x, y
        self.responses = int((y != IGNORED).sum())


class SchoolBenchmark(CLScenario):
    """`train_stream`, `validation_stream` and `test_stream`, each in the order of `schools`."""

    train_stream: EagerCLStream
    validation_stream: EagerCLStream
    test_stream: EagerCLStream

    def __init__(
        self,
        streams: dict[str, list[SchoolExperience]],
        vocabulary: Vocabulary,
        test_responses: dict[str, Predictions],
    ) -> None:
        super().__init__([EagerCLStream(name, schools) for name, schools in streams.items()])
        self.schools = [experience.school for experience in streams["train"]]
        self.vocabulary = vocabulary
        self._test_responses = test_responses


def make_benchmark(
    table: ResponseTable,
    schools: Sequence[str | int] | None = None,
    *,
    recipe: str | Recipe = "standard",
    fold: int = 0,
    folds: int = 5,
    split_seed: int = 0,
    vocabulary: Vocabulary | None = None,
) -> SchoolBenchmark:
    """One fold of `schools`, in that order; by default every school of the table.

    The paper recipe holds no validation students out, so its validation experiences are empty.
    """
    recipe = get_recipe(recipe)
    order = table.schools if schools is None else school_order(schools)
    table = table.select(order)
    if (table.frame["correct"] == UNANSWERED).any():
        raise KtbenchError(f"{table.name} has rows without an answer, which cannot be learned.")
    vocabulary = vocabulary or Vocabulary().including(table)
    experiences, test_responses = {}, {}
    for steps in school_steps(table, vocabulary):
        school = steps.school
        split = split_students(
            school,
            steps.students,
            fold=fold,
            folds=folds,
            split_seed=split_seed,
            validation_share=recipe.validation_share,
        )[steps.student]
        for code, name in enumerate(SPLITS):
            x, y = map(torch.from_numpy, steps.windows(split == code, recipe.window))
            experiences[name, school] = SchoolExperience(school, x, y)
        tested = split == TEST
        numbers = shuffled_rank(steps.students, school, split_seed).astype(np.int32)
        test_responses[school] = Predictions(
            numbers[steps.student[tested]], steps.correct[tested], steps.running_average[tested], {}
        )
    streams = {name: [experiences[name, school] for school in order] for name in SPLITS}
    return SchoolBenchmark(streams, vocabulary, test_responses)


def alone(experiences: Sequence[SchoolExperience], position: int) -> SchoolExperience:
    """These experiences as one, whose `origin_stream` leads to no other school or student."""
    first = experiences[0]
    if len(experiences) == 1:
        # Copies: other runs use the same windows, and a method may change these in place.
        single = SchoolExperience(first.school, first.x.clone(), first.y.clone())
    else:
        # Sorted, so that pooled training is the same for every order.
        parts = sorted(experiences, key=lambda experience: experience.school)
        x, y = torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts])
        single = SchoolExperience("+".join(part.school for part in parts), x, y)
    EagerCLStream(first.origin_stream.name, [single])
    single.current_experience = position
    return single
