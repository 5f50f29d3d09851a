"""A pipeline's plan as text."""

from lightning_app.parallel.plan import Plan


def idle_fraction(schedule: str, ranks: int, stages: int, microbatches: int) -> float:
    """The part of a step that a rank waits, if all stages take equally long."""
    # Zero bubble fills two thirds of the wait with the gradients of the weights.
    waiting = (ranks - 1) / (3 if schedule == "zero_bubble" else 1)
    return waiting / (microbatches * stages / ranks + waiting)


def describe_stages(plan: Plan, schedule: str, microbatches: int) -> str:
    total = sum(stage.seconds or 0 for stage in plan.costs)
    rows = [("Stage", "Rank", "Layers", "Parameters", "Time" if total else "")]
    for number, stage in enumerate(plan.costs):
        names = stage.blocks
        layers = ", ".join(names) if len(names) <= 3 else f"{names[0]} ... {names[-1]} ({len(names)})"
        time = f"{(stage.seconds or 0) / total:.0%}" if total else ""
        rows.append((str(number), str(plan.rank_of(number)), layers, f"{stage.parameters:,}", time))
    width = max(len(row[2]) for row in rows)
    lines = [f"{a:>5}  {b:>4}  {c:<{width}}  {d:>13}  {e:>4}".rstrip() for a, b, c, d, e in rows]
    if plan.is_guessed or not microbatches:
        return "\n".join(lines)
    idle = idle_fraction(schedule, plan.ranks, plan.stages, microbatches)
    return "\n".join([*lines, f"{schedule} with {microbatches} microbatches: idle {idle:.0%} of a step"])
