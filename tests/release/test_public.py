"""What is public stays: names, signatures, settings and the flags of commands."""

import pytest

from tests.support import public

surface = pytest.fixture(scope="module")(public.surface)


def test_nothing_public_is_removed_or_changed_incompatibly(surface):
    assert public.breaks(public.stored(), surface) == []


def test_additions_are_made_on_purpose(surface):
    added = [name + call for name, call in sorted(surface.items() - public.stored().items())]
    assert added == [], "if these are to be kept forever, run: python -m tests.support.public"


@pytest.mark.parametrize(
    ("old", "new", "is_compatible"),
    [
        ("(a)", "(a, b=1, *, c=2)", True),
        ("(a, *, b=1)", "(a=0, b=1, **more)", True),
        ("(*, a=1, b=2)", "(*, b=2, a=1)", True),
        ("(a, b)", "(b, a)", False),
        ("(a)", "(b)", False),
        ("(a)", "(a, /)", False),
        ("(a)", "(*, a)", False),
        ("(a)", "(a, *, b)", False),
        ("(a=1)", "(a=2)", False),
        ("(a=1)", "(a)", False),
        ("(a, *rest)", "(a, b=1, *rest)", False),
        ("(a, **more)", "(a)", False),
        ("()", "", False),
    ],
)
def test_what_counts_as_compatible(old, new, is_compatible):
    assert bool(public.breaks({"f": old}, {"f": new})) != is_compatible
    assert public.breaks({"f": old}, {}) == [f"f{old} is gone"]
