"""Puts a backfill's checkpointed files into the table, all columns in one new version."""

from dataclasses import replace

from quintain.engine.plan import Plan
from quintain.engine.recipes import Recipe, require_free_names
from quintain.table.revision import Revision, storage_version


def commit(plan: Plan, recipes: list[Recipe]) -> int | None:
    """The version that has all of `plan.done`, or None if another writer came first."""
    table = plan.table
    require_free_names(table, [recipe.udf for recipe in recipes])
    revision = Revision(table.uri, table, storage_version(table))
    changed = []
    for recipe, done in zip(recipes, plan.done, strict=True):
        kept = [step.prior for work in plan.work for step in work.steps if recipes[step.recipe] is recipe]
        priors = [*done.values(), *(prior for prior in kept if prior and not prior.result)]
        made = replace(recipe.made, failed={each.nonce: each.failed for each in priors if each.failed})
        fresh = {id: each.result for id, each in done.items() if each.result}
        for place, output in enumerate(recipe.udf.outputs):
            previous = recipe.previous(table, output.name)
            if previous and not fresh and (previous.where, previous.details) == (made.where, made.details):
                continue
            changed.append(output.name)
            if previous:
                revision.restamp(made.stamp(output))
            else:
                revision.new_column(made.stamp(output))
            for id, result in fresh.items():
                revision.attach(revision.fragment(id), result.files[place], result.sizes[place], [output.name])
    return revision.commit(f"quintain: compute {', '.join(changed)}") if changed else table.version
