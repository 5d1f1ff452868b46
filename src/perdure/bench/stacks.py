"""Which seeds of which settings are trained together. It never changes a figure."""

from collections.abc import Iterable
from functools import cache

from perdure.bench.dataset import Dataset
from perdure.bench.runner import Setting
from perdure.bench.scenario import Scenario

Stack = list[tuple[Setting, int]]


def stacks(work: Iterable[tuple[Setting, int]], is_watched: bool = False) -> list[Stack]:
    """Pairs of a setting and a seed, in stacks. `is_watched` says that each step is reported.

    The stacks that remain when some are done come out the same again, so checkpoints are found.
    """
    sizes_of = cache(Scenario.sizes)
    alike: dict[tuple[Dataset, Scenario, int | None, tuple[int, ...]], list[Stack]] = {}
    for setting, seed in work:
        settings = setting.learner_settings
        sizes = sizes_of(setting.scenario, setting.dataset, seed)
        if not setting.scenario.has_boundaries:
            sizes = (sum(sizes),)
        if not (is_watched or setting.eval_rows) and settings.stacks_unevenly(min(sizes)):
            sizes = ()
        found = alike.setdefault((setting.dataset, setting.scenario, setting.eval_rows, sizes), [])
        room = settings.seeds_per_stack(setting.problem())
        for stack in found:
            if len(stack) < room and settings.stacks_with(stack[0][0].learner_settings):
                stack.append((setting, seed))
                break
        else:
            found.append([(setting, seed)])
    return [stack for found in alike.values() for stack in found]
