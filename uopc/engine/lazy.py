"""The entry points of the compiler, which import it on first use.

With LLVM it takes longer to import than the rest of uopc, and building graphs does not need it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from uopc.engine.signature import GraphSignature
from uopc.engine.storage import Storage
from uopc.ir.uop import UOp

if TYPE_CHECKING:
    from uopc.engine.explain import Explanation
    from uopc.engine.plan import Plan
    from uopc.ir.kernel import Kernel
    from uopc.target import Target


def plan_for(signature: GraphSignature, device: str, may_share: bool = True) -> Plan:
    from uopc.engine import plan_cache

    return plan_cache.plan_for(signature, device, may_share)


def kernels_of(value: UOp, target: Target | None, device: str) -> list[Kernel]:
    from uopc.engine import plan

    return plan.kernels_of(value, target, device)


def explain(storage: Storage) -> Explanation:
    from uopc.engine import explain

    return explain.explain(storage)
