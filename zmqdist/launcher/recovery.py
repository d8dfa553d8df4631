"""In a rank that stays: brings its groups back into step after a task has failed.

A failed task may leave a collective half done, or a message unread, which the next task would take
for its own. So every group gets fresh shared memory, while the objects that the user holds stay
valid. Groups that the failed task itself made are destroyed, since only some ranks may have them.
"""

from zmqdist.api.groups import default
from zmqdist.process_group import object_exchange
from zmqdist.process_group.bootstrap import JobContext
from zmqdist.process_group.member import Member
from zmqdist.rendezvous.init_method import resolve_init_method

_before_task: list[Member] = []
"""The default group, and then its subgroups in the order in which they were made."""


def remember_groups() -> None:
    _before_task[:] = _open_groups()


def note_idle(is_idle: bool) -> None:
    if default.member and default.member.job.stalls:
        default.member.job.stalls.note_idle(is_idle)


def abandon_groups() -> None:
    """Leave every group at once, so that the ranks which wait for this one raise too."""
    for member in _open_groups():
        member.abort()


def restore_groups() -> None:
    """The launcher has every rank call this, once all have finished the failed task."""
    abandon_groups()
    if default.member and default.owns_store:
        default.member.job.store._release()
    groups_made = default.groups_made
    default.set(None, owns_store=False)
    if not _before_task:
        return
    world, *subgroups = _before_task
    job = JobContext(resolve_init_method(None, None, -1, -1, world.options.seconds).store)
    world.form(job, job.store)
    default.set(world, owns_store=True)
    default.groups_made = groups_made
    everyones = object_exchange.all_gather(world, "recovery", [each.topic for each in subgroups])
    for subgroup in subgroups:  # unless an earlier task has destroyed it on some of its ranks
        if len({everyones[rank].count(subgroup.topic) for rank in subgroup.global_ranks}) == 1:
            subgroup.form(job, job.store)
            default.subgroups.append(subgroup)


def _open_groups() -> list[Member]:
    return [default.member, *default.subgroups] if default.member else []
