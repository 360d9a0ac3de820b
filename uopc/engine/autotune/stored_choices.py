"""Finds the choices that a search has stored for a graph. Unless it has some, it loads nothing."""

import hashlib

from uopc import settings
from uopc.engine.autotune import location
from uopc.engine.signature import GraphSignature, PlanForm
from uopc.ir.choices import Choice
from uopc.target import Target


def plan_key(signature: GraphSignature, form: PlanForm, frozen_slots: object = None) -> str:
    """Names a graph in the tuning database, as its digest names a kernel."""
    described = form.description or signature.portable_key(), tuple(form.hints), frozen_slots
    return hashlib.blake2b(repr(described).encode(), digest_size=16).hexdigest()


def stored_choices(key: str, target: Target) -> tuple[Choice, ...]:
    if settings.current().noopt or not any(location.stamps([key], target)):
        return ()
    from uopc.engine.autotune import database

    entry = database.read_plan(key, target)
    return entry.choices if entry else ()


def with_stored_choices(form: PlanForm, signature: GraphSignature, target: Target) -> PlanForm:
    if not location.has_entries(target):
        return form
    return form._replace(choices=stored_choices(plan_key(signature, form), target))
